"""What `topo show` and `topo bind` print."""

from collections.abc import Iterator, Sequence

from clusterctl.cli.output import Styled, Terminal
from clusterctl.model.binding import Binding
from clusterctl.model.units import format_cpulist, plural
from clusterctl.topology.links import UNLIMITED
from clusterctl.topology.outline import Branch, brief_cpulist, gpu_summary, outline
from clusterctl.topology.paths import Path
from clusterctl.topology.summary import Summary, assumptions, memory_words

_Text = tuple[str, str]  # text and style

_MOST_NICS = 18
_TYPES = {  # meaning, style
    "NVL": ("NVLink", "magenta"),
    "XGMI": ("a direct XGMI link", "magenta"),
    "HCCS": ("HCCS", "magenta"),
    "NVB": ("NVLink through another GPU", "magenta"),
    "PIX": ("one PCIe switch", "green"),
    "PXB": ("several PCIe switches", "green"),
    "P2C": ("C2C, then PCIe", "green"),
    "PXN": ("through the NVLink peer beside the NIC", "cyan"),
    "PHB": ("through a CPU", "yellow"),
    "SYS": ("between NUMA nodes", "red"),
    "DIS": ("no path", "red"),
}
_BRANCH_STYLES = {"cpu": "bold blue", "gpu": "bold green", "net": "bold yellow"}


def print_summary(summary: Summary, terminal: Terminal) -> None:
    machine = summary.machine
    counts = plural(len(summary.gpus), "GPU"), plural(len({nic.name for nic in machine.nics}), "NIC")
    terminal.line(
        (machine.source, "bold"), f": {', '.join(counts)}, {plural(len(machine.nodes), 'NUMA node')}"
    )
    terminal.line()
    for node in outline(machine, summary.paths.graph):
        for parts in _tree(summary, node, "", "", terminal.draws("├─└│")):
            terminal.line(*parts)
    if summary.gpus:
        _print_paths(summary, terminal)
        _print_ceilings(summary, terminal)
    elif not machine.state:
        terminal.line()
        terminal.line("No GPU can be told from this file alone; on its host, add --live.")
    _print_assumed(terminal, assumptions(machine))
    for warning in machine.state.warnings if machine.state else ():
        terminal.warn(warning)


def _tree(summary: Summary, branch: Branch, lead: str, indent: str, unicode: bool) -> Iterator[list[Styled]]:
    def named(each: Branch) -> list[Styled]:
        return [
            (each.title, "red" if each.faulty else _BRANCH_STYLES.get(each.kind, "")),
            " ",
            each.detail,
        ]

    parts: list[Styled] = [(lead, "dim"), *named(branch), (f"  {branch.link}" * bool(branch.link), "dim")]
    children = branch.children
    if branch.node in summary.gpus and (about := gpu_summary(summary.machine, summary.gpus[branch.node])):
        parts.append(f"  {about}")
    if branch.kind == "nic":
        for port in children[:4]:
            parts += ["  ", *named(port)]
        parts += [f"  and {len(children) - 4} more"] * (len(children) > 4)
        children = ()
    yield parts
    tee, corner, bar = ("├─ ", "└─ ", "│  ") if unicode else ("|- ", "`- ", "|  ")
    for child in children:
        last = child is children[-1]
        yield from _tree(
            summary, child, indent + (corner if last else tee), indent + ("   " if last else bar), unicode
        )


def _print_paths(summary: Summary, terminal: Terminal) -> None:
    paths, gpus, used = summary.paths, summary.gpus, set()

    def cell(path: Path) -> _Text:
        name = paths.type_name(path)
        used.add(name)
        bandwidth = (
            "?"
            if path.bandwidth >= UNLIMITED or summary.machine.from_matrix
            else f"{path.bandwidth:.{0 if path.bandwidth >= 9.5 else 1}f}"
        )
        return f"{name} {bandwidth}", _TYPES.get(name, ("", ""))[1]

    labels = {node: f"GPU{gpu.dev}" for node, gpu in gpus.items()}
    terminal.line()
    terminal.line(f"Paths and GB/s ({summary.view}, as {summary.machine.library} finds them)", style="bold")
    columns = list(labels.values())
    if len(gpus) > 1:
        rows = [(labels[a], [("X", "dim") if a == b else cell(paths[a, b]) for b in gpus]) for a in gpus]
        _print_matrix(terminal, columns, rows)
        terminal.line()
    local = {name for gpu in gpus for name in summary.local_nics(gpu)}
    names = [name for name in summary.nets if name in local or len(summary.nets) <= _MOST_NICS]
    if names:  # a NIC a row: their names are longer than a cell
        rows = [(name, [cell(summary.to_nic(gpu, name)) for gpu in gpus]) for name in names]
        _print_matrix(terminal, columns, rows)
    if hidden := len(summary.nets) - len(names):
        terminal.line(f"{plural(hidden, 'NIC')} that no GPU would use left out; --json has all")
    terminal.line(
        "; ".join(f"{name}: {words}" for name, (words, _) in _TYPES.items() if name in used), style="dim"
    )
    terminal.line()
    terminal.table(
        ["GPU", "bus id", "NUMA", "CPUs", "local NICs"],
        [
            [
                labels[node],
                gpu.busid,
                str(gpu.numa),
                brief_cpulist(summary.cpus(node)) or "-",
                _few(summary.local_nics(node)),
            ]
            for node, gpu in gpus.items()
        ],
    )


def _print_ceilings(summary: Summary, terminal: Terminal) -> None:
    terminal.line()
    terminal.line("Ring all-reduce ceiling (bus bandwidth)", style="bold")
    for name, found in summary.ceilings.items():
        label = "  inside a host  " if name == "inside_host" else "  between hosts  "
        if found.busbw is None:
            terminal.line(label, ("unknown", "yellow"), f": {found.limit}")
        else:
            terminal.line(label, (f"{found.busbw:g} GB/s", "bold"), f", limited by {found.limit}")
    for note in dict.fromkeys(note for found in summary.ceilings.values() for note in found.notes):
        terminal.line(f"  note: {note}", style="dim")


def _print_matrix(
    terminal: Terminal, columns: Sequence[str], rows: Sequence[tuple[str, list[_Text]]]
) -> None:
    """In blocks of columns, where a terminal would otherwise wrap its rows."""
    step = len(columns)
    if terminal.interactive:
        cell = 2 + max(len(text) for _, row in rows for text, _ in row)
        fit = max((terminal.columns - max(len(name) for name, _ in rows)) // cell, 1)
        step = step if step <= fit else 1 << fit.bit_length() - 1
    for first in range(0, len(columns), step):
        if first:
            terminal.line()
        block = slice(first, first + step)
        terminal.table(["", *columns[block]], [[name, *row[block]] for name, row in rows])


def _few(names: Sequence[str]) -> str:
    return ",".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "") or "-"


def _print_assumed(terminal: Terminal, assumed: Sequence[str]) -> None:
    if assumed:
        terminal.line()
        terminal.line("Assumed, or not known", style="bold yellow")
        for each in assumed:
            terminal.line(f"  {each}")


def print_bindings(terminal: Terminal, bindings: Sequence[Binding], assumed: Sequence[str]) -> None:
    rows = [
        [
            str(local),
            each.gpu or "-",
            "-" if each.numa is None else str(each.numa),
            format_cpulist(each.cpus) or "-",
            memory_words(each),
            _few(each.nics),
            each.reason,
        ]
        for local, each in enumerate(bindings)
    ]
    terminal.table([">rank", "GPU", ">NUMA", "CPUs", "memory", "NICs", "why"], rows)
    if bindings[0].env:
        terminal.line()
    for name in bindings[0].env:
        values = [each.env[name] for each in bindings]
        terminal.line(
            f"{name}={values[0]}" if len(set(values)) == 1 else f"{name}, by rank: {' '.join(values)}"
        )
    _print_assumed(terminal, assumed)
