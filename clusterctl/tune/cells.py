"""What "the defaults" are for a step with a matrix, and how each cell differs from them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

from clusterctl.model.errors import InputError, suggest
from clusterctl.model.launch import Rank
from clusterctl.plan.planner import Placed, Planner
from clusterctl.plan.verb import Cell
from clusterctl.playbook.nodes import Node
from clusterctl.playbook.templates import as_text
from clusterctl.tune.export import Setting

_BY_ENTRY = ("env", "limits")
_WHOLE = ("bind", "wrap", "source", "topology", "when")
_PROGRAM = ("args", "path", "python", "tool")
_ASPECTS: dict[str, Callable[[Rank], object]] = {
    "hosts": attrgetter("host"),
    "binding": attrgetter("binding.gpu", "binding.cpus", "binding.memory", "binding.memory_node"),
    **{key: attrgetter(key) for key in ("wrap", "source", "limits")},
}


def named_defaults(matrices: Sequence[dict[str, Any]], terms: Sequence[str]) -> dict[str, Any] | None:
    """The one cell that --default's KEY=VALUE terms select."""
    if not terms:
        return None
    chosen = list(matrices)
    for term in terms:
        key, equals, value = term.partition("=")
        where = f"--default {term}"
        if not equals or key not in matrices[0]:
            raise InputError(
                "expected KEY=VALUE with a key of the matrix", where=where, hint=suggest(key, matrices[0])
            )
        values = [as_text(each[key]) for each in chosen]
        chosen = [each for each in chosen if as_text(each[key]) == value]
        if not chosen:
            raise InputError("the matrix has no such value", where=where, hint=suggest(value, values))
    if open_keys := [key for key in chosen[0] if any(each[key] != chosen[0][key] for each in chosen)]:
        raise InputError(
            f"it fits {len(chosen)} cells", where="--default", hint=f"also give {', '.join(open_keys)}"
        )
    return chosen[0]


def plan_defaults(planner: Planner, placed: Placed, keys: Collection[str]) -> Cell:
    """The step without the settings that its matrix feeds. Whatever else reads the matrix, such as a
    condition in `sizes`, sees null."""

    def fed(node: Node) -> bool:
        templates = (each.template for each in node.walk() if each.template and "matrix" in each.uses)
        names = ({name for space, name in template.references if space == "matrix"} for template in templates)
        return any(not found or not found.isdisjoint(keys) for found in names)

    def without_fed(node: Node, names: Collection[str] | None = None) -> Node:
        return node.without(
            *(key for key, child in node.entries.items() if (not names or key in names) and fed(child))
        )

    def stripped(key: str, nodes: Sequence[Node]) -> tuple[Node, ...]:
        if key in _BY_ENTRY:
            nodes = [without_fed(node) for node in nodes]
        return tuple(node for node in nodes if key not in (*_BY_ENTRY, *_WHOLE) or not fed(node))

    step = without_fed(placed.step, _WHOLE)
    frame = placed.frame.entering(step.without("when"))
    frame = replace(frame, layers={key: stripped(key, nodes) for key, nodes in frame.layers.items()})
    step = step.without(*frame.layers).having(bench=without_fed(step["bench"], ["args"]))
    try:
        cell = planner.cell(Placed(step, frame), dict.fromkeys(keys))
    except InputError as error:
        hint = "the step cannot do without its matrix here, so name the cell to beat: --default KEY=VALUE"
        raise InputError(f"planning the defaults: {error.message}", where=error.where, hint=hint) from None
    return replace(cell, matrix=placed.frame.matrix)


def describe(placed: Placed, cell: Cell, defaults: Cell, keys: Collection[str]) -> Setting:
    """A cell's matrix values, and as much of its difference from the defaults as variables can carry."""
    matrix = {key: cell.matrix[key] for key in keys}
    name = " ".join(f"{key}={as_text(value)}" for key, value in matrix.items())
    ours, theirs = (each.action.ranks if each.action else () for each in (cell, defaults))
    if len(ours) != len(theirs) or not ours:
        return Setting(name, matrix, beyond_env=("ranks",))
    pairs = list(zip(ours, theirs, strict=True))
    # A command also differs by its sizes, which are no setting.
    tuned_command = any(
        "matrix" in node.uses for key, node in placed.step["bench"].entries.items() if key in _PROGRAM
    )
    aspects = _ASPECTS | ({"command": attrgetter("argv")} if tuned_command else {})
    beyond = [what for what, of in aspects.items() if any(of(one) != of(other) for one, other in pairs)]
    shared = {
        key: value
        for key, value in ours[0].env.items()
        if isinstance(value, str) and all(rank.env.get(key) == value for rank in ours)
    }
    env: dict[str, str | None] = {}
    for key in sorted({key for one, other in pairs for key in (*one.env, *other.env)}):
        if all(one.env.get(key, ()) == other.env.get(key, ()) for one, other in pairs):
            continue
        if key in shared or all(rank.env.get(key) is None for rank in ours):
            env[key] = shared.get(key)
        else:
            beyond.append(key)
    return Setting(name, matrix, env, shared, tuple(beyond))
