"""Set-ups to findings, a made-up host to its set-up, and the command on real hosts."""

import json
import sys
from dataclasses import replace

import pytest

from clusterctl.checks.doctor import conclude
from clusterctl.checks.host import LocalHost
from clusterctl.checks.ports import RdmaPort
from clusterctl.checks.setup import HostSetup, as_read_by, collect
from clusterctl.model.launch import UNLIMITED
from clusterctl.topology.settings import Setting
from tests.support import clusterctl, clusterctl_json

UP = RdmaPort("mlx5_0", 1, True, "ACTIVE, LinkUp", "400 Gb/sec (4X NDR)")
DOWN = replace(UP, active=False, state="DOWN, Polling")
SPARE = replace(DOWN, device="mlx5_1")
MIXED = replace(UP, link_layer="InfiniBand"), replace(UP, device="mlx5_1", link_layer="Ethernet")
VERSIONS = {
    "driver": "550.54.15",
    "libcuda": "550.54.15",
    "libibverbs": "1.14",
    "NCCL": "2.21.5",
    "MPI": "Open MPI 4.1.4",
    "kernel": "6.1",
}
SOUND = HostSetup(accelerator="nvidia", gpus=8, ports=(UP,), interfaces=("lo", "eth0"), versions=VERSIONS)
CONF = "/etc/nccl.conf", 3


def setting(name, value, place=(), missing=False):
    return {"settings": {name: Setting(value, *place)}, "missing_files": (name,) * missing}


def versions(**changes):
    return {"versions": {name: value for name, value in (VERSIONS | changes).items() if value}}


def found(*setups):
    return conclude({f"g{number}": {"setup": each} for number, each in enumerate(setups, 1)}).findings


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, None),
        ({"memlock": (8 << 20, UNLIMITED)}, ("memlock", "error", "limits: {memlock: unlimited}")),
        ({"memlock": (64 << 10, 64 << 10)}, ("memlock", "error", "LimitMEMLOCK")),
        ({"memlock": (64 << 10, 64 << 10), "ports": ()}, None),
        ({"nofile": (1024, 524288)}, ("nofile", "warning", "nofile: 65536")),
        ({"nofile": (1024, 1024)}, ("nofile", "error", "hard limit")),
        ({"shm_free_bytes": 64 << 20}, ("shm", "error", "--shm-size")),
        ({"shm_free_bytes": 64 << 20, "gpus": 0}, ("shm", "warning", "64 MiB")),
        ({"shm_free_bytes": None}, ("shm", "error", "missing")),
        ({"disk_free_bytes": {"CLUSTERCTL_HOME": 0}}, ("disk", "error", "CLUSTERCTL_HOME")),
        ({"ports": (UP, SPARE)}, ("port-down", "warning", "mlx5_1:1 is DOWN, Polling")),
        (
            {"ports": (UP, SPARE)} | setting("NCCL_IB_HCA", "=mlx5_0,mlx5_1"),
            ("port-down", "error", "names it"),
        ),
        ({"ports": (UP, replace(UP, device="mlx5_1", openable=False))}, ("verbs", "warning", "mlx5_1")),
        (
            {"ports": (UP, replace(UP, device="mlx5_1", openable=False))} | setting("NCCL_IB_HCA", "mlx5_1"),
            ("verbs", "error", "cannot be opened"),
        ),
        ({"ports": MIXED}, ("link-layer", "warning", "NCCL_IB_HCA")),
        ({"ports": MIXED} | setting("NCCL_IB_HCA", "mlx5_0"), None),
        (versions(NCCL=None) | setting("NCCL_ALGO", "Ring\r", CONF), ("nccl-setting", "warning", "2.30.3")),
        (setting("NCCL_ALGO", '"Ring"', CONF), ("nccl-setting", "error", "quotes")),
        ({"verbs_usable": False}, ("verbs", "error", "uverbs")),
        (versions(libibverbs=None), ("verbs", "error", "rdma-core")),
        (versions(libcuda="550.90.07"), ("driver", "error", "reboot")),
        (versions(libcuda="570.1.2"), ("driver", "warning", "570.1.2")),
        (versions(libcuda="1"), None),
        ({"numa_balancing": True}, ("numa-balancing", "warning", "sysctl")),
        ({"missing_packages": ("mpi4py",)}, ("packages", "warning", "mpi4py")),
        (setting("NCCL_DEBUG", "WARN"), None),
        (setting("NCCL_ALGO", "Ring", CONF), ("nccl-conf", "warning", "/etc/nccl.conf:3")),
        (setting("NCCL_ALGO", "Ring\r", CONF), ("nccl-setting", "error", "'Ring\\r'")),
        (setting("NCCL_TOPO_FILE", "/gone.xml", CONF, True), ("nccl-setting", "error", "cannot be read")),
        (setting("NCCL_GRAPH_FILE", "/graph.xml", CONF), ("nccl-setting", "warning", "every size")),
        (setting("NCCL_P2P_DISABLE", "1"), ("nccl-setting", "warning", "switches off")),
        (setting("NCCL_P2P_DISABLE", "0"), None),
        (setting("NCCL_SOCKET_IFNAME", "ib"), ("nccl-setting", "error", "lo, eth0")),
        (setting("NCCL_SOCKET_IFNAME", "=eth"), ("nccl-setting", "error", "no interface")),
        (setting("NCCL_SOCKET_IFNAME", "^lo,docker"), None),
        (setting("NCCL_IB_HCA", "mlx4"), ("nccl-setting", "error", "TCP")),
        (setting("NCCL_IB_HCA", "mlx5"), None),
    ],
)
def test_one_host(change, expected):
    findings = found(replace(SOUND, **change))
    assert [(each.rule, each.severity) for each in findings] == ([expected[:2]] if expected else [])
    assert all(expected[2] in each.message + each.fix for each in findings)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, None),
        (versions(NCCL="2.18.1"), ("version", "error", "NCCL is 2.18.1 here, and 2.21.5 on g[1,3]")),
        (versions(driver="535.1", libcuda="535.1"), ("version", "error", "driver")),
        (versions(MPI="MPICH 4.2"), ("version", "error", "MPICH 4.2")),
        (versions(MPI=None), ("version", "warning", "missing")),
        (versions(kernel="5.15"), ("version", "warning", "kernel")),
        ({"accelerator": "amd"} | versions(driver="6.8", NCCL=None), None),
        ({"gpus": 7}, ("gpu-count", "warning", "7 here")),
        ({"ports": (DOWN,)}, ("port-down", "error", "active on other hosts")),
        ({"ports": (replace(UP, rate="100 Gb/sec (1X NDR)"),)}, ("port-rate", "warning", "1X")),
        (setting("NCCL_PROTO", "LL"), ("nccl-mismatch", "error", "unset on g[1,3]")),
        (setting("NCCL_DEBUG", "INFO"), ("nccl-mismatch", "warning", "INFO")),
        (setting("NCCL_SOCKET_IFNAME", "eth0"), None),
    ],
)
def test_the_odd_host_of_three(change, expected):
    findings = found(SOUND, replace(SOUND, **change), SOUND)
    assert [(each.rule, each.severity, each.hosts) for each in findings] == (
        [(*expected[:2], ("g2",))] if expected else []
    )
    assert all(expected[2] in each.message for each in findings)


@pytest.mark.parametrize(("version", "value"), [("2.30.2", "Ring\r"), ("2.30.3", "Ring"), ("3.0.0", "Ring")])
def test_newer_nccl_drops_the_carriage_return(version, value):
    assert as_read_by(version, {"NCCL_ALGO": Setting("Ring\r", *CONF)})["NCCL_ALGO"].value == value


def test_like_findings_are_one_and_errors_come_first():
    low = replace(SOUND, nofile=(1024, 8192))
    findings = found(low, low, replace(low, shm_free_bytes=None))
    assert [(each.rule, each.hosts) for each in findings] == [
        ("shm", ("g3",)),
        ("nofile", ("g1", "g2", "g3")),
    ]


def test_the_setup_of_a_made_up_host(tmp_path):
    files = {
        "sys/class/infiniband/mlx5_0/ports/1/state": "1: DOWN\n",
        "sys/class/infiniband/mlx5_0/ports/1/phys_state": "2: Polling\n",
        "sys/class/infiniband/mlx5_0/ports/1/rate": "400 Gb/sec (4X NDR)\n",
        "etc/nccl.conf": "#\nNCCL_ALGO=Tree\nNCCL_DEBUG=WARN\nexport NCCL_PROTO=LL\nNCCL_TOPO_FILE=/gone\n",
        "home/.nccl.conf": "NCCL_ALGO=Ring\r\n",
        "lib/libnccl.so.2.21.5": "",
        "bin/mpirun": "#!/bin/sh\nprintf 'HYDRA build details:\\n  Version: 4.2.3\\n'\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(text.encode())
    (tmp_path / "bin/mpirun").chmod(0o755)
    (tmp_path / "lib/libnccl.so.2").symlink_to("libnccl.so.2.21.5")
    env = {
        "HOME": f"{tmp_path}/home",
        "PATH": f"{tmp_path}/bin",
        "LD_LIBRARY_PATH": f"{tmp_path}/lib",
        "NCCL_DEBUG": "INFO",
    }
    got = collect(LocalHost(env, 60, tmp_path))
    assert got.ports == (DOWN,)
    assert got.settings == {
        "NCCL_ALGO": Setting("Ring\r", f"{tmp_path}/home/.nccl.conf", 1),
        "NCCL_DEBUG": Setting("INFO"),
        "NCCL_TOPO_FILE": Setting("/gone", f"{tmp_path}/etc/nccl.conf", 5),
    }
    assert got.missing_files == ("NCCL_TOPO_FILE",)
    assert got.unread_lines == (f"{tmp_path}/etc/nccl.conf:4",)
    assert (got.versions["NCCL"], got.versions["MPI"]) == ("2.21.5", "MPICH 4.2.3")
    assert (got.shm_free_bytes, got.verbs_usable, got.missing_packages) == (None, False, ())


def test_local_exits_1_on_an_error_and_imports_no_ray():
    env = {"NCCL_SOCKET_IFNAME": "nowhere0", "PYTHONPROFILEIMPORTTIME": "1"}
    done = clusterctl("doctor", "--local", env=env, expect=1)
    assert "NCCL_SOCKET_IFNAME=nowhere0" in done.stdout
    assert "  fix: " in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "clusterctl.checks.doctor" in imported
    assert "ray" not in imported
    assert clusterctl_json("doctor", "--local", "--strict", env={"NCCL_P2P_DISABLE": "1"}, expect=1)[
        "findings"
    ]
    clusterctl("doctor", "--local", "--hosts", "a", expect=2)


@pytest.mark.slow
def test_on_a_fleet_it_sees_what_each_hosts_ranks_would_get(cluster, tmp_path):
    cluster.clusterctl("down", host="n2")
    (tmp_path / "nccl.conf").write_text("NCCL_PROTO=LL\n")
    join = ["prlimit", "--nofile=900:900", sys.executable, "-m", "clusterctl", "join", cluster.address]
    cluster.run("n2", join, env={"NCCL_CONF_FILE": tmp_path / "nccl.conf"})
    try:
        findings = cluster.clusterctl_json("doctor", "--hosts", "n[1-3],n9", expect=1)["findings"]
        local = {(each["rule"], *each["hosts"]) for each in findings if len(each["hosts"]) == 1}
        assert local == {
            ("nofile", "n2"),
            ("nccl-conf", "n2"),
            ("nccl-mismatch", "n2"),
            ("unreachable", "n9"),
        }

        step = {
            "name": "gate",
            "run": ["{{ host.python }}", "-m", "clusterctl", "doctor", "--local", "--strict"],
        }
        (tmp_path / "p.yaml").write_text(
            json.dumps({"version": 1, "name": "t", "hosts": "n2", "steps": [step]})
        )
        assert "nofile is 900" in cluster.clusterctl("apply", tmp_path / "p.yaml", expect=1).stdout
    finally:
        cluster.clusterctl("down", host="n2")
