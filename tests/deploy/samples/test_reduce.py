"""The sample operator pack, through operator-rollout.yaml, on real hosts with a real compiler and torch."""

import shutil

import pytest
from elftools.elf.elffile import ELFFile

from tests.deploy.samples.applying import PLAYBOOKS, apply, named
from tests.support import need_program, torch_python

pytestmark = pytest.mark.slow

HOSTS = ("n1", "n2", "n3")
PLAYBOOK = "operator-rollout.yaml"
# The stable ABI is C, so the flag alone would do no harm. Most packs call torch's C++ too, as this does.
WRONG_ABI = {
    "CMakeLists.txt": (
        "PRIVATE TORCH_TARGET_VERSION=",
        "PRIVATE _GLIBCXX_USE_CXX11_ABI=0 TORCH_TARGET_VERSION=",
    ),
    "src/tiling.cpp": (
        "namespace sample {\n",
        "namespace c10::detail {\n"
        "void torchCheckFail(const char*, const char*, uint32_t, const std::string&);\n}\n"
        'void fail(const std::string& why) { c10::detail::torchCheckFail("", "", 0, why); }\n'
        "namespace sample {\n",
    ),
}
# Wrong only when the reduced axis of an RK tensor is split over cores.
WRONG_ANSWERS = {"src/cpu/kernels.cpp": (" + span.begin * row;", ";")}


def ship(bed, folder=PLAYBOOKS, hosts="n[1-3]", **options):
    need_program("cmake", "c++")
    return apply(bed, folder / PLAYBOOK, hosts, python=torch_python(), into=bed.private / "reduce", **options)


def live(bed):
    return {host: (bed.path(host, bed.private / "reduce") / "current").readlink().name for host in HOSTS}


def patched(folder, edits):
    shutil.copy(PLAYBOOKS / PLAYBOOK, folder)
    pack = shutil.copytree(PLAYBOOKS / "operators/reduce", folder / "operators/reduce")
    for name, (old, new) in edits.items():
        text = (pack / name).read_text()
        assert text.count(old) == 1
        (pack / name).write_text(text.replace(old, new))
    return folder


@pytest.fixture(scope="module")
def first(cluster):
    cluster.revive()
    cluster.wipe()
    return ship(cluster)


def test_it_is_built_once_and_matches_torch_on_three_hosts(cluster, first):
    run, printed = first
    (build,) = named(run, "compile")["builds"]
    assert (build["cached"], build["hosts"]) == (False, list(HOSTS))
    assert printed.count("Linking CXX shared library") == 1
    assert live(cluster) == dict.fromkeys(HOSTS, build["artifact"])
    gates = named(run, "ship")["steps"]
    assert [(step["hosts"], step["status"]) for step in gates] == [(["n1"], "ok"), (["n2", "n3"], "ok")]
    assert "checks on cpu match torch" in printed
    assert all(each["sent_bytes"] > 0 for each in named(run, "ship")["deployments"])


def test_a_second_apply_compiles_and_sends_nothing(cluster, first):
    run, _ = ship(cluster)
    assert [(step["status"], step["steps"]) for step in run["steps"]] == [("unchanged", [])] * 2
    assert [each["sent_bytes"] for each in named(run, "ship")["deployments"]] == [0, 0, 0]


def test_the_wrong_abi_links_and_is_never_switched_to(cluster, first, tmp_path):
    before = live(cluster)
    run, _ = ship(cluster, patched(tmp_path, WRONG_ABI), expect=1)
    assert named(run, "compile")["status"] == "ok"
    assert "wrong C++ ABI" in named(run, "ship")["error"]
    assert named(run, "ship")["steps"] == []
    assert live(cluster) == before


def test_wrong_answers_stop_at_the_canary(cluster, first, tmp_path):
    before = live(cluster)
    run, printed = ship(cluster, patched(tmp_path, WRONG_ANSWERS), expect=1)
    assert named(named(run, "ship"), "compare with torch")["hosts"] == ["n1"]
    assert "(RK 1x3) gave" in printed
    states = {each["host"]: each["state"] for each in named(run, "ship")["deployments"]}
    assert states == {"n1": "rolled_back", "n2": "pending", "n3": "pending"}
    assert live(cluster) == before


def test_the_cuda_variant_compiles_and_a_torch_without_cuda_refuses_it(cluster, first):
    need_program("nvcc")
    before = live(cluster)
    run, _ = ship(cluster, hosts="n1", device="cuda", cuda_architectures=80, expect=1)
    (build,) = named(run, "compile")["builds"]
    assert not build["cached"] and "aoti_torch_get_current_cuda_stream" in named(run, "ship")["error"]
    assert any(map(has_both_cuda_kernels, cluster.home.rglob("libsample_reduce.so")))
    assert live(cluster) == before


def has_both_cuda_kernels(path):
    with path.open("rb") as file:
        section = ELFFile(file).get_section_by_name(".nv_fatbin")
        code = section.data() if section else b""
    return b"block_per_output" in code and b"thread_per_output" in code
