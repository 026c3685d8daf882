from dataclasses import replace
from pathlib import Path

import pytest

from clusterctl.plan.hosts import OfflineInventory
from clusterctl.plan.planner import Planner
from clusterctl.run.run import load
from tests.plan.planning import plan, ranks, write
from tests.support import clusterctl, clusterctl_json

MACHINE = Path(__file__).with_name("two_sockets.xml")


def test_a_step_without_ranks_runs_once_a_host_unbound(tmp_path):
    (cell,) = plan(
        tmp_path, "steps: [{name: s, run: [echo, '{{ host.name }}-{{ host.index }}']}]", topology=MACHINE
    )
    assert [(r.host, r.argv, r.cpus, r.env) for r in ranks(cell)] == [
        ("a", ("echo", "a-0"), "", {}),
        ("b", ("echo", "b-1"), "", {}),
    ]
    assert cell.action.launch.launcher is None


def test_auto_gives_a_rank_for_each_gpu_beside_it(tmp_path):
    text = """
        steps:
          - name: s
            ranks: {per_host: auto}
            run: [x, "{{ rank.rank }}/{{ rank.world_size }}", "{{ rank.nics[0] }}", "{{ rank.cpus }}"]
    """
    last = ranks(plan(tmp_path, text, topology=MACHINE)[0])[-1]
    assert (last.rank, last.local_rank, last.host, last.gpu, last.numa) == (3, 1, "b", "0000:97:00.0", 1)
    assert last.argv == ("x", "3/4", "mlx5_1", "4-7")
    assert last.memory == "preferred:1"
    wanted = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "a"}
    wanted |= {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "NCCL_IB_HCA": "=mlx5_0,mlx5_1"}
    assert wanted.items() <= last.env.items()


def test_a_rule_beats_the_step_which_beats_automatic_values(tmp_path):
    text = """
        env: {A: file, B: file, C: file}
        steps:
          - name: s
            ranks: {per_host: 2}
            env: {B: step, C: step, NCCL_IB_HCA: mine, CUDA_DEVICE_ORDER: null}
            bind:
              - {local: 0, numa: 1, memory: bind, hca: "mlx5_0:1", env: {C: "rule on {{ rank.numa }}"}}
              - {local: 1, gpu: 0000:97:00.0, cpus: 6}
            run: [x]
    """
    (cell,) = plan(tmp_path, text, hosts="a", topology=MACHINE)
    first, second = ranks(cell)
    assert [first.env[name] for name in ("A", "B", "C", "NCCL_IB_HCA")] == [
        "file",
        "step",
        "rule on 1",
        "mlx5_0:1",
    ]
    assert (second.env["C"], second.env["NCCL_IB_HCA"], second.cpus) == ("step", "mine", "6")
    assert (first.numa, first.memory, first.unset) == (1, "bind:1", ("CUDA_DEVICE_ORDER",))
    assert any("NCCL_IB_HCA" in warning for warning in cell.warnings)


def test_rules_may_come_from_vars_or_compute_from_the_rank(tmp_path):
    text = """
        vars: {layout: [{local: 0-1, numa: 1, env: {E: "{{ kept }}"}}]}
        ranks: {per_host: 2}
        steps:
          - {name: data, bind: "{{ vars.layout }}", run: [x]}
          - {name: computed, bind: [{local: 0-1, numa: "{{ 1 - rank.local }}"}], run: [x]}
    """
    data, computed = plan(tmp_path, text, hosts="a", topology=MACHINE)
    assert [(r.numa, r.env["E"]) for r in ranks(data)] == [(1, "{{ kept }}")] * 2
    assert [r.numa for r in ranks(computed)] == [1, 0]


def test_the_sites_hca_list_is_kept(tmp_path):
    class Site(OfflineInventory):
        def select(self, selector):
            return tuple(
                replace(host, site_env={"NCCL_IB_HCA": "^mlx5_1"}) for host in super().select(selector)
            )

    playbook = load(write(tmp_path, "steps: [{name: s, ranks: {per_host: 2}, run: [x]}]"))
    (cell,) = Planner(playbook, Site(file=MACHINE), "id").plan().cells
    assert ["NCCL_IB_HCA" in rank.env for rank in ranks(cell)] == [False, False]
    assert "site's own NCCL_IB_HCA is kept" in cell.warnings[0]


def test_modifiers_are_inherited_merged_and_cancelled(tmp_path):
    text = """
        env: {PATH: {prepend: /outer}, LIB: /fixed}
        limits: {nofile: 100, core: 0}
        timeout: 1m
        wrap: [time]
        steps:
          - name: group
            cwd: "{{ run.dir }}/x"
            ranks: {per_host: 3}
            env: {PATH: {prepend: /inner, append: [/y, /z]}, LIB: {append: /more}}
            steps:
              - {name: heir, limits: {memlock: unlimited, core: null}, run: [x]}
              - {name: rebel, ranks: null, wrap: null, timeout: null, env: null, run: [x]}
    """
    heir, rebel = plan(tmp_path, text, hosts="a")
    rank = ranks(heir)[0]
    assert (rank.env["PATH"], rank.env["LIB"]) == ("/inner:/outer:$PATH:/y:/z", "/fixed:/more")
    assert (rank.limits, rank.wrap, rank.cwd) == (
        {"nofile": 100, "memlock": -1},
        ("time",),
        "<state>/runs/<run>/x",
    )
    assert (len(ranks(heir)), heir.action.launch.timeout_s, heir.groups) == (3, 60, ("group",))
    assert [(r.env, r.wrap) for r in ranks(rebel)] == [({}, ())]
    assert rebel.action.launch.timeout_s is None


def test_matrices_multiply_and_when_chooses_hosts(tmp_path):
    text = """
        vars: {protos: [LL, Simple]}
        steps:
          - name: group
            matrix: {proto: "{{ vars.protos }}"}
            steps:
              - name: s
                matrix: {n: [0, 2]}
                when: "{{ host.index == matrix.n }}"
                run: [x, "{{ matrix.proto }}"]
    """
    cells = plan(tmp_path, text, "protos=A,B")
    assert [(c.matrix, c.hosts) for c in cells] == [
        ({"proto": proto, "n": n}, hosts) for proto in "AB" for n, hosts in ((0, ("a",)), (2, ()))
    ]
    assert ranks(cells[2])[0].argv == ("x", "B")


def test_each_host_makes_a_job_of_each(tmp_path):
    cells = plan(tmp_path, "steps: [{name: s, each_host: true, ranks: {per_host: 2}, run: [x]}]")
    assert [(c.matrix, [r.env["WORLD_SIZE"] for r in ranks(c)]) for c in cells] == [
        ({"host": name}, ["2", "2"]) for name in "ab"
    ]


def test_no_step_reaches_past_the_hosts_flag(tmp_path):
    text = "hosts: x\nsteps: [{name: all, run: [x]}, {name: some, hosts: 'b,c', run: [x]}]"
    assert [cell.hosts for cell in plan(tmp_path, text)] == [("a", "b"), ("b",)]
    assert [cell.hosts for cell in plan(tmp_path, text, hosts=None)] == [("x",), ("b", "c")]


def test_slots_come_from_the_hostfile(tmp_path):
    (tmp_path / "hostfile").write_text("a slots=3\nb slots=1\n")
    (cell,) = plan(
        tmp_path, "hosts: '@hostfile'\nsteps: [{name: s, ranks: {per_host: slots}, run: [x]}]", hosts=None
    )
    assert [rank.host for rank in ranks(cell)] == ["a", "a", "a", "b"]


@pytest.mark.parametrize(
    ("template", "setting", "words"),
    [
        ("{{ vars.v }}", "v={{ 1 + 1 }}; $(x)", ["{{ 1 + 1 }}; $(x)"]),
        ("{{ vars.v }}", "v=010", ["010"]),
        ("{{ vars.v + 1 }}", "v=10", ["11"]),
        ("is {{ vars.v }}", "v=true", ["is true"]),
        ("{{ vars.items }}", "items=a, b c", ["a", "b c"]),
        ("{{ vars.items | map('upper') }}", "items=[a, 'b,c']", ["A", "B,C"]),
        ("${#a} {{ vars.nope | default('d') }}", "v=1", ["${#a} d"]),
    ],
)
def test_values_stay_data(tmp_path, template, setting, words):
    text = f'vars: {{v: 0, items: []}}\nsteps: [{{name: s, run: [x, "{template}"]}}]'
    assert ranks(plan(tmp_path, text, setting)[0])[0].argv == ("x", *words)


def test_shell_text_and_names_are_never_rendered(tmp_path):
    (cell,) = plan(tmp_path, "steps: [{name: '{{ odd', shell: 'echo {{ vars.x }} {% '}]")
    assert (cell.name, ranks(cell)[0].argv[-1]) == ("{{ odd", "echo {{ vars.x }} {% ")
    assert "never rendered" in cell.warnings[0]


def test_shell_text_in_a_gate_is_no_template_either(tmp_path):
    (tmp_path / "built").mkdir()
    (tmp_path / "built/file").touch()
    text = """
        steps:
          - name: s
            rollout: {from: built, into: "/opt/{{ host.name }}", gate: [{name: g, shell: "printf '{%s}' x"}]}
    """
    (cell,) = plan(tmp_path, text, hosts="a")
    assert ranks(cell.action.describe()["gate"][0])[0].argv[-1] == "printf '{%s}' x"


def test_a_template_inside_one_of_several_shapes(tmp_path):
    text = """
        vars: {least: 95}
        steps: [{name: s, bench: {tool: mpi, expect: {busbw: {min: "{{ vars.least }}% of the baseline"}}}}]
    """
    assert plan(tmp_path, text)[0].action.describe()["expect"] == ["busbw: at least 95% of the baseline"]


def test_the_plan_command(tmp_path):
    text = """
        vars: {word: null}
        env: {HF_TOKEN: "{{ vars.word }}"}
        steps:
          - {name: "[bold]s", ranks: {per_host: 2}, run: [x, "--with={{ vars.word }}", "{{ rank.local }}"]}
    """
    args = (
        "plan",
        write(tmp_path, text),
        "--offline",
        "--hosts",
        "n[1-3]",
        "--topology",
        MACHINE,
        "--set",
        "word=hunter22",
    )
    document = clusterctl_json(*args)
    assert [rank["host"] for rank in document["steps"][0]["ranks"]] == ["n1", "n1", "n2", "n2", "n3", "n3"]
    assert document["steps"][0]["ranks"][5]["nics"][0] == "mlx5_1"
    shown = clusterctl(*args).stdout
    assert "== [bold]s  run on n[1-3]" in shown
    assert "command: x '--with=<redacted>' 1  (rank 1,3,5)" in shown
    assert "hunter22" not in shown + str(document)


@pytest.mark.parametrize(("word", "wanted"), [("False", "off"), ("no", "off"), ("ON", "on"), ("0", "off")])
def test_a_switch_is_set_in_any_spelling(tmp_path, word, wanted):
    text = """
        vars: {fast: true, text: x}
        steps: [{name: s, run: ["{{ 'on' if vars.fast else 'off' }}", "{{ vars.text }}"]}]
    """
    assert ranks(plan(tmp_path, text, f"fast={word}", f"text={word}")[0])[0].argv == (wanted, word)


def test_a_group_may_read_the_matrix_of_its_steps(tmp_path):
    text = """
        steps:
          - name: g
            env: {P: "{{ matrix.p }}", Q: "{{ matrix.q if matrix.q is defined else 'none' }}"}
            steps: [{name: s, matrix: {p: [1, 2]}, run: ["{{ vars.x if vars.x is defined else 'x' }}"]}]
    """
    found = [(ranks(cell)[0].env, ranks(cell)[0].argv) for cell in plan(tmp_path, text)]
    assert found == [({"P": p, "Q": "none"}, ("x",)) for p in "12"]


def test_a_division_gives_a_count_and_a_null_bind_binds_nothing(tmp_path):
    text = 'steps: [{name: a, ranks: {per_host: "{{ 4 / 2 }}"}, run: [x]}, {name: b, bind: null, run: [x]}]'
    divided, unbound = plan(tmp_path, text, hosts="a", topology=MACHINE)
    assert len(ranks(divided)) == 2
    assert [(rank.numa, rank.cpus) for rank in ranks(unbound)] == [(None, "")]


def test_a_shell_variable_that_nothing_expands_is_warned_of(tmp_path):
    text = """
        env: {LD_LIBRARY_PATH: "/opt/lib:${LD_LIBRARY_PATH}", PRICE: $5, RPATH: $ORIGIN}
        steps: [{name: s, cwd: $HOME/work, run: [x]}]
    """
    env, cwd = plan(tmp_path, text)[0].warnings
    assert ":1: no shell reads `env`, so ${LD_LIBRARY_PATH} stays as written" in env
    assert ":2: no shell reads `cwd`, so $HOME stays as written" in cwd


def test_offline_hosts_go_by_their_short_names_and_the_given_topology(tmp_path):
    text = "topology: absent.xml\nsteps: [{name: s, ranks: {}, run: ['{{ host.name }}']}]"
    (cell,) = plan(tmp_path, text, hosts="a.example.org,192.0.2.1", topology=MACHINE)
    assert [rank.argv[0] for rank in ranks(cell)] == ["a", "a", "192.0.2.1", "192.0.2.1"]


def test_under_each_host_any_key_of_a_verb_sees_its_host(tmp_path):
    text = (
        """steps: [{name: s, each_host: true, bench: {sizes: "{{ '1M' if host.name == 'a' else '2M' }}"}}]"""
    )
    assert [cell.action.describe()["sizes"] for cell in plan(tmp_path, text)] == ["1M", "2M"]


@pytest.mark.parametrize("hosts", ["all!B", "!b.corp.example"])
def test_an_offline_plan_leaves_an_excluded_host_out_of_every_step(tmp_path, hosts):
    text = "steps: [{name: s, hosts: 'a,b', retries: {count: 1, spares: 'b,c'}, run: [x]}]"
    (cell,) = plan(tmp_path, text, hosts=hosts)
    assert (cell.hosts, cell.spares) == (("a",), ("c",))


def test_an_offline_plan_needs_no_fabric(tmp_path):
    (cell,) = plan(tmp_path, "steps: [{name: s, ranks: {order: fabric}, run: [x]}]")
    assert cell.hosts == ("a", "b")
    assert any("--fabric FILE" in each for each in cell.warnings)
