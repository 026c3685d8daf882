"""`tune`: what its defaults are, and the command on real MPICH and on a stand-in for nccl-tests."""

from pathlib import Path

import pytest

from clusterctl.model.errors import InputError
from clusterctl.plan.hosts import OfflineInventory
from clusterctl.plan.planner import Planner
from clusterctl.run.run import load
from clusterctl.store import Store
from clusterctl.tune.live import describe, named_defaults, plan_defaults
from tests.support import ROOT, clusterctl

ALGORITHM = "MPIR_CVAR_ALLREDUCE_INTRA_ALGORITHM"


def planned(path):
    """The defaults' first rank, and the first cell's difference from them."""
    planner = Planner(load(path), OfflineInventory(), "run")
    (placed,) = planner.steps()
    matrix = planner.matrix(placed)[0]
    defaults = plan_defaults(planner, placed, list(matrix))
    return defaults.action.ranks[0], describe(placed, planner.cell(placed, matrix), defaults, list(matrix))


def test_the_defaults_lack_what_the_matrix_feeds_and_keep_the_rest(tmp_path):
    path = tmp_path / "play.yaml"
    path.write_text("""version: 1
env: {OUTER: "{{ matrix.proto }}", NCCL_PROTO: Simple}
steps:
  - name: group
    matrix: {fixed: [7]}
    steps:
      - name: sweep
        matrix: {proto: [LL], flag: [-z]}
        env:
          NCCL_PROTO: "{{ matrix['proto'] }}"
          KEPT: "{{ matrix.fixed }}"
          OWN: "{{ matrix.proto }}{{ rank.rank }}"
        wrap: [nice, "{{ matrix.flag }}"]
        bench:
          tool: nccl-tests
          args: ["{{ matrix.flag }}", 1]
          sizes: {to: "{{ '512K' if matrix.proto == 'LL' else '1G' }}"}
""")
    rank, setting = planned(path)
    assert (rank.env["NCCL_PROTO"], rank.env["KEPT"], rank.wrap) == ("Simple", "7", ())
    assert not {"OUTER", "OWN"} & rank.env.keys()
    assert "1G" in rank.argv
    assert "-z" not in rank.argv
    assert (setting.name, setting.env) == ("proto=LL flag=-z", {"NCCL_PROTO": "LL", "OUTER": "LL"})
    assert setting.beyond_env == ("wrap", "command", "OWN")


def test_the_defaults_of_a_search_over_bindings_are_automatic(standin):
    rank, setting = planned(standin("matrix: {cpus: [none]}", "bind: {cpus: '{{ matrix.cpus }}'}"))
    assert rank.binding.cpus
    assert setting.beyond_env == ("binding",)


def test_a_step_that_needs_its_matrix_asks_for_a_named_default(standin):
    with pytest.raises(InputError, match="--default KEY=VALUE"):
        planned(standin("matrix: {n: [1, 2]}", per_host="'{{ matrix.n }}'"))


def test_the_nccl_example_sets_what_the_tuner_file_can_carry():
    rank, setting = planned(ROOT / "playbooks/tune-nccl.yaml")
    assert setting.env.keys() == {"NCCL_ALGO", "NCCL_PROTO", "NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS"}
    assert not setting.env.keys() & rank.env.keys()


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        (["a=1"], "also give b"),
        (["c=1"], "a key of the matrix"),
        (["a=3"], "no such value"),
        (["a"], "KEY=VALUE"),
    ],
)
def test_naming_the_default_cell(terms, message):
    cells = [{"a": a, "b": b} for a in (1, 2) for b in (True, "x")]
    assert named_defaults(cells, ["a=2", "b=true"]) is cells[2]
    with pytest.raises(InputError, match=message):
        named_defaults(cells, terms)


@pytest.mark.slow
@pytest.mark.alone
def test_mpichs_algorithms(cluster):
    flags = "--hosts", "n1", "--repeats", 3, "--set", "max_size=256K"
    found = cluster.clusterctl_json("tune", ROOT / "playbooks/tune-mpich.yaml", *flags)
    assert (found["ranges"][0]["from_bytes"], found["ranges"][-1]["to_bytes"]) == (64, 256 << 10)
    assert found["rejected"] == []
    with Store(cluster.home) as store:
        run = store.get(found["run"])
    assert (run.kind, len(run.steps)) == ("tune", found["runs"])
    assert {step.result.verdict for step in run.steps} == {"valid"}
    tried = {step.ranks[1].env.get(ALGORITHM) for step in run.steps}
    assert tried == {None, "recursive_doubling", "reduce_scatter_allgather", "recexch", "ring", "tree"}


@pytest.mark.slow
@pytest.mark.alone
def test_identical_settings_give_no_gain_and_a_refused_one_is_rejected(cluster, tmp_path):
    (tmp_path / "same.yaml").write_text(f"""version: 1
steps:
  - name: same
    matrix: {{algorithm: [auto, auto, nonsense]}}
    env: {{{ALGORITHM}: "{{{{ matrix.algorithm }}}}"}}
    bench: {{tool: mpi, sizes: {{from: 1K, to: 64K, factor: 8}}}}
""")
    for _ in range(2):  # by design, noise may pass for a gain in one search of a hundred
        found = cluster.clusterctl_json("tune", tmp_path / "same.yaml", "--hosts", "n1", "--repeats", 4)
        if not found["beats_defaults"]:
            break
    assert (found["beats_defaults"], [each["gain"] for each in found["ranges"]]) == (False, [None])
    assert [each["matrix"] for each in found["rejected"]] == [{"algorithm": "nonsense"}]
    assert "export" not in Path(found["env_file"]).read_text()


@pytest.mark.slow
def test_a_failed_search_leaves_an_earlier_export_alone(tmp_path):
    (tmp_path / "bad.yaml").write_text(f"""version: 1
steps:
  - name: bad
    matrix: {{algorithm: [nonsense]}}
    env: {{{ALGORITHM}: "{{{{ matrix.algorithm }}}}"}}
    bench: {{tool: mpi, sizes: 1K}}
""")
    (tmp_path / "env").write_text("export A=1\n")
    done = clusterctl("tune", "bad.yaml", "--env-file", "env", cwd=tmp_path, expect=1)
    assert "no setting gave a valid result" in done.stdout
    assert (tmp_path / "env").read_text() == "export A=1\n"


@pytest.mark.slow
def test_winners_by_range_and_their_exports(cluster, standin, tmp_path):
    playbook = standin(
        "matrix: {algo: [Ring, Tree], proto: [LL, Simple]}",
        "env: {NCCL_ALGO: '{{ matrix.algo }}', NCCL_PROTO: '{{ matrix.proto }}'}",
    )
    flags = "--env-file", tmp_path / "env", "--tuner-csv", tmp_path / "csv", "--repeats", 3, "--hosts", "n1"
    found = cluster.clusterctl_json("tune", playbook, *flags)
    assert [(each["matrix"], each["gain"]) for each in found["ranges"]] == [
        ({"algo": "Tree", "proto": "LL"}, pytest.approx(0.5, abs=0.02)),
        ({"algo": "Ring", "proto": "Simple"}, pytest.approx(0.25, abs=0.02)),
    ]
    (fastest,) = found["rejected"]
    assert (fastest["matrix"], "wrong data" in fastest["reason"]) == ({"algo": "Ring", "proto": "LL"}, True)

    def lines(name):
        return [line for line in (tmp_path / name).read_text().splitlines() if not line.startswith("#")]

    assert lines("env") == ["export NCCL_ALGO=allreduce:Ring", "export NCCL_PROTO=allreduce:Simple"]
    assert lines("csv") == [
        "allreduce,1048576,4194303,tree,ll,0,-1,2,-1,-1",
        "allreduce,4194304,8388608,ring,simple,0,-1,2,-1,-1",
    ]
