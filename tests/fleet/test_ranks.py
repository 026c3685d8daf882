"""What a rank starts with, and what is reported of one that cannot start."""

import os
import resource
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from clusterctl.model.binding import Binding
from clusterctl.model.launch import FREE_PORT, PathEdit
from clusterctl.node import enforce
from tests.fleet.local import run, signal_masks
from tests.support import need, need_program

CPU = max(os.sched_getaffinity(0))
# Unbound ranks come from vfork and bound ones from fork.
BOTH_WAYS = pytest.mark.parametrize("binding", [Binding(), Binding(cpus=(CPU,))], ids=["unbound", "bound"])


def test_binding_and_limits_are_applied_and_read_back(fleet):
    need(enforce.memory_policy() != "unknown", "needs a kernel that allows memory policies")
    ran = run(
        fleet,
        "grep Cpus_allowed_list /proc/self/status; ulimit -n; head -1 /proc/self/numa_maps",
        binding=Binding(cpus=(CPU,), memory="bind", numa=0),
        limits={"nofile": 333},
    )
    cpus, nofile, numa = ran.text().splitlines()
    assert (cpus.split()[1], nofile, numa.split()[1]) == (str(CPU), "333", "bind:0")
    (ended,) = ran.outcome.exits
    assert (ended.cpus, ended.memory, ended.limits) == ((CPU,), "bind:0", {"nofile": 333})


def test_an_unbound_rank_reports_what_it_inherited(fleet):
    assert run(fleet, ["true"]).outcome.exits[0].cpus == tuple(sorted(os.sched_getaffinity(0)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"binding": Binding(cpus=(CPU, 1000))}, f"the kernel granted only {CPU}"),
        ({"binding": Binding(cpus=(1000,))}, "refused CPUs 1000"),
        ({"binding": Binding(memory="bind", memory_node=63)}, "refused memory policy bind:63"),
        ({"limits": {"nofile": 1 << 40}}, "refused limit nofile=1099511627776: the hard limit is"),
        ({"limits": {"files": 1}}, "no limit called files"),
        ({"cwd": "/no/such folder"}, "cannot enter the folder /no/such folder"),
        ({"wrap": ("no-such-program",)}, "cannot run no-such-program: not found on PATH"),
        ({"wrap": ("/etc/passwd",)}, "cannot run /etc/passwd: Permission denied"),
        ({"env": {"A": "a\0b"}}, "embedded null byte"),
        ({"source": ("/no/such.sh",)}, "/no/such.sh: No such file"),
    ],
)
def test_a_rank_that_cannot_have_what_it_asked_never_runs(fleet, settings, message):
    ran = run(fleet, "echo ran", **settings)
    assert message in ran.outcome.cause.error
    assert (ran.outcome.cause.code, ran.outputs, ran.outcome.ok) == (None, [], False)


@pytest.mark.parametrize(("text", "message"), [("#!/bin/sh\r\n", "CRLF"), ("echo\n", "no #! line")])
def test_a_script_that_the_kernel_will_not_run_is_explained(fleet, tmp_path, text, message):
    (tmp_path / "script").write_bytes(text.encode())
    (tmp_path / "script").chmod(0o755)
    assert message in run(fleet, [tmp_path / "script"]).outcome.cause.error


@BOTH_WAYS
def test_a_rank_inherits_no_signal_state_descriptor_or_secret(agents, monkeypatch, binding):
    for name in ("RAY_ADDRESS", "CLUSTERCTL_TOKEN", "PMI_RANK", "KEPT"):
        monkeypatch.setenv(name, "inherited")
    before = signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    try:
        fleet = agents.fleet("a")
        status = run(fleet, ["grep", "^Sig[BI]", "/proc/self/status"], binding=binding).text()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert signal_masks(status) == [0, 0]
    ran = run(fleet, "ls /proc/$$/fd; readlink /proc/$$/fd/0; env | grep =inherited", binding=binding)
    assert ran.text().split() == ["0", "1", "2", "/dev/null", "KEPT=inherited"]


def test_the_environment_is_the_hosts_then_the_scripts_then_the_playbooks(agents, monkeypatch, tmp_path):
    monkeypatch.setenv("GONE", "host")
    monkeypatch.setenv("LIST", "host")
    first, second = tmp_path / "set env.sh", tmp_path / "second.sh"
    first.write_text("echo noise; export LIST=$LIST:script A=script B=$'two\\nlines' ARGS=$#\n")
    second.write_text("export C=$A\n")
    env = {"A": "playbook", "GONE": None, "LIST": PathEdit(("front",), ("back",)), "NEW": PathEdit(("only",))}
    command = 'printf "%s|" "$A" "$B" "$C" "${GONE-unset}" "$LIST" "$NEW" "$ARGS" "$W"'
    ran = run(
        agents.fleet("a"), command, source=(str(first), str(second)), env=env, wrap=("env", "W=wrapped")
    )
    assert ran.text() == "playbook|two\nlines|script|unset|front:host:script:back|only|0|wrapped|"


@pytest.mark.parametrize(
    ("script", "message"),
    [("echo no toolkit >&2; return 3", "no toolkit"), ("exit 0", "exits the shell"), ("if", "syntax error")],
)
def test_a_script_that_fails_is_an_error(fleet, tmp_path, script, message):
    (tmp_path / "env.sh").write_text(script)
    assert message in run(fleet, ["true"], source=(str(tmp_path / "env.sh"),)).outcome.cause.error


def test_a_script_that_hangs_ends_with_the_timeout(fleet, tmp_path):
    (tmp_path / "env.sh").write_text("sleep 600")
    assert (
        run(fleet, ["true"], source=(str(tmp_path / "env.sh"),), timeout_s=0.3).outcome.stopped == "timeout"
    )


@pytest.mark.parametrize(("command", "kept"), [("pwd", False), ("pwd; touch file", True)])
def test_the_runs_folder_is_made_on_demand_and_removed_if_empty(fleet, command, kept):
    folder = Path(fleet.host("a").run_dir("r1"))
    assert not folder.exists()
    assert run(fleet, command, cwd="deep/er").text() == f"{folder}/deep/er\n"
    fleet.close()
    assert folder.exists() == kept


def test_every_rank_gets_the_same_free_port_and_the_next_job_another(fleet):
    command = ["sh", "-c", 'echo "$PORT $0"', f"tcp://x:{FREE_PORT}"]
    runs = [
        run(fleet, command, command, hosts="ab", launcher="env", env={"PORT": FREE_PORT}) for _ in range(2)
    ]
    port = runs[0].outcome.port
    assert runs[0].text(0) == runs[0].text(1) == f"{port} tcp://x:{port}\n"
    assert runs[1].outcome.port != port
    socket.create_server(("127.0.0.1", port)).close()


LISTENER = """
import os, socket
for port in int(os.environ["PORT"]), int(os.environ["NCCL_RAS_ADDR"].split(":")[1]):
    try:
        socket.socket().bind(("", port))
        print(port, "free")
    except OSError:
        socket.create_server(("", port)).close()
        print(port, "reserved")
"""


@pytest.mark.parametrize(("keep_port", "state"), [(True, "reserved"), (False, "free")])
def test_ports_are_reserved_for_the_job_and_given_back(fleet, keep_port, state):
    ran = run(fleet, [sys.executable, "-c", LISTENER], env={"PORT": FREE_PORT}, keep_port=keep_port)
    states = dict(line.split() for line in ran.text().splitlines())
    assert list(states.values()) == [state, "reserved"]
    for port in states:
        with socket.socket() as later:
            later.bind(("", int(port)))


TAKES_EVERY_PORT = """
import contextlib, socket
from clusterctl.node.rendezvous import reserve_port
open("/proc/sys/net/ipv4/ip_local_port_range", "w").write("40000 40015")
reserved, taken = reserve_port(), []
for take in reserve_port, lambda: socket.create_server(("127.0.0.1", 0)), reserve_port:
    with contextlib.suppress(OSError):
        for _ in range(12):
            taken.append(take())
print(*sorted(each.getsockname()[1] for each in [reserved, *taken]))
"""


def test_linux_gives_a_reserved_port_to_nobody_else():
    need_program("unshare", "ip")
    need(subprocess.run(["unshare", "-n", "true"]).returncode == 0, "needs a network namespace")
    argv = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "-", sys.executable, "-c"]
    ports = subprocess.check_output([*argv, TAKES_EVERY_PORT])
    assert list(map(int, ports.split())) == list(range(40000, 40016))


def test_hundreds_of_ranks_on_one_host(fleet):
    need(resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= 1024, "needs 1024 descriptors")
    ran = run(fleet, *(["echo", rank] for rank in range(300)), launcher="env")
    assert ran.outcome.ok
    assert [ran.text(rank) for rank in range(300)] == [f"{rank}\n" for rank in range(300)]


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_system_call_numbers_are_the_kernels(machine):
    header = Path("/usr/include") / {"x86_64": "x86_64-linux-gnu/asm/unistd_64.h"}.get(
        machine, "asm-generic/unistd.h"
    )
    need(header.exists(), f"needs {header}")
    numbers = dict(
        line.split()[1:]
        for line in header.read_text().splitlines()
        if line.startswith("#define __NR_") and "mempolicy" in line
    )
    assert enforce._SYSCALLS[machine] == (
        int(numbers["__NR_set_mempolicy"]),
        int(numbers["__NR_get_mempolicy"]),
    )


def test_an_agent_loads_no_heavy_library():
    program = (
        "import sys, clusterctl.fleet.fleet, clusterctl.fleet.agent.agent as agent\n"
        "import pickle; pickle.dumps(agent.facts.gather('a', '127.0.0.1', {}, {}))\n"
        "print(*{'networkx', 'pydantic', 'rich', 'ray', 'jinja2'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == []
