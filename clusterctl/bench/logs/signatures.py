"""Known lines in a log, each with its usual cause and a next step."""

import re
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Signature:
    needle: str  # cheap to look for, since most lines of a debug log match nothing
    advice: str
    pattern: str = ""  # what the line must match besides
    # cause: explains a failure. fatal: is one. network: slows a run that spans hosts, which still passes.
    kind: Literal["cause", "fatal", "network"] = "cause"


_TCP = (
    "NCCL fell back to TCP sockets; check that libibverbs is installed and that NCCL_IB_HCA names active"
    " devices (clusterctl topo show)"
)
_MEMLOCK = (
    "RDMA memory could not be pinned, usually for a low memlock limit; set limits: {memlock: unlimited},"
    " and raise the hard limit of whatever started the cluster"
)
_SHM = "/dev/shm is too small; enlarge it (in a container, --shm-size)"
_SAME_GPU = (
    "two ranks use the same GPU; check the ranks on each host and the visible devices (clusterctl plan)"
)
_USAGE = "the tool printed its usage, as it does for a flag that it does not know; check args"
_LAUNCHER = "the launcher reported a failed rank"

SIGNATURES = (
    Signature("Using network Socket", _TCP, kind="network"),
    Signature("via NET/Socket", _TCP, kind="network"),
    Signature(
        "via NET/",
        "GPUDirect RDMA is off, so data is copied through host memory; load nvidia-peermem or use DMA-BUF,"
        " and compare NCCL_NET_GDR_LEVEL with the GPU's distance from its NIC (clusterctl topo show)",
        r"via NET/(?:IB|(?:AWS )?Libfabric)(?!.*GDRDMA)",
        "network",
    ),
    Signature("NET/IB : No device found", _TCP, kind="network"),
    Signature("Failed to open libibverbs", _TCP, kind="network"),
    Signature("ibv_reg_mr", _MEMLOCK, "failed"),
    Signature("ibv_create_", _MEMLOCK, r"ibv_create_[qc][pq].*failed"),
    Signature("failed to extend /dev/shm", _SHM),
    Signature("creating shared memory segment", _SHM),
    Signature(
        "unlink shared memory",
        "a shared memory segment vanished, usually through systemd; set RemoveIPC=no in logind.conf",
        "failed",
    ),
    Signature(
        "ibv_modify_qp",
        "a queue pair could not connect, usually for a wrong RoCE GID; from NCCL 2.21 on, unset"
        " NCCL_IB_GID_INDEX",
        "failed",
    ),
    Signature(
        "Got completion",
        "RDMA retries ran out, so two NICs cannot reach each other; check their links, routes and RoCE"
        " settings, and find the pair with clusterctl diagnose",
        r"(?:error |status=(?:\w+\()?)12\b",
    ),
    Signature(
        "Got completion",
        "the NIC was refused access to GPU memory, often by PCIe ACS; turn ACS off on the PCIe switches",
        r"(?:error |status=(?:\w+\()?)4\b",
    ),
    Signature(
        "Mismatched NCCL version",
        "ranks loaded different NCCL libraries; make LD_LIBRARY_PATH and the installs agree on all hosts",
    ),
    Signature(
        "essage truncated", "ranks disagree on sizes or settings; compare their environment (clusterctl plan)"
    ),
    Signature(
        "no socket interface found", "NCCL_SOCKET_IFNAME matches no interface; compare it with `ip link`"
    ),
    Signature("Multiple Ranks are using the same GPU", _SAME_GPU),
    Signature("Duplicate GPU", _SAME_GPU),
    Signature(
        "Invalid number of GPUs",
        "a rank looked for a GPU that it cannot see; start no more ranks on a host than it has visible GPUs",
    ),
    Signature(
        "Could not find real path",
        "NCCL_TOPO_FILE names bus ids that this host lacks; compare them with clusterctl topo diff",
    ),
    Signature(
        "remote process exited or there was a network error",
        "a peer died or the network failed, and the host that says so may be a bystander; run with"
        " NCCL_DEBUG=WARN and look at the earliest warning",
    ),
    Signature(
        "retcode: 7",
        "HCCL could not start, usually because hccl_test processes are left over on a host; look for them"
        " with npu-smi info",
        r"retcode: 7\b",
    ),
    Signature(
        "error while loading shared libraries",
        "a library is missing; add its folder to LD_LIBRARY_PATH under env, or source the vendor's script",
    ),
    Signature("out of memory", "memory ran out; lower the largest size, or stop whatever else uses it"),
    Signature("USAGE: ", _USAGE),
    Signature("Usage: osu_", _USAGE),
    Signature(" failure ", "the tool reported a failure", r"Test (?:NCCL|CUDA|HIP|HSA) failure ", "fatal"),
    Signature("Test timeout", "the tool gave up waiting for a collective", kind="fatal"),
    Signature("interface return err", "the tool reported a failure", kind="fatal"),
    Signature("heck result failed", "a rank's data check failed", kind="fatal"),
    Signature("total err is ", "a rank's data check failed", r"total err is [1-9]", "fatal"),
    Signature("received wrong data", "a rank's data check failed", kind="fatal"),
    Signature("DATA VALIDATION ERROR", "a rank's data check failed", kind="fatal"),
    Signature("Segmentation fault", "a rank crashed", kind="fatal"),
    Signature("Signal: ", "a rank crashed", r"\] Signal: [A-Z].*\(\d+\)", "fatal"),
    Signature("MPI_ABORT was invoked", "a rank gave up", kind="fatal"),
    Signature("called MPI_Abort", "a rank gave up", kind="fatal"),
    Signature(" CANCELLED AT ", "the scheduler ended the job", kind="fatal"),
    Signature("noticed that process rank", _LAUNCHER, kind="fatal"),
    Signature("exited with non-zero status", _LAUNCHER, kind="fatal"),
    Signature("BAD TERMINATION", _LAUNCHER, kind="fatal"),
    Signature("srun: error: ", _LAUNCHER, r"tasks? [\d,-]+: ", "fatal"),
)


def match(line: str) -> list[Signature]:
    return [each for each in SIGNATURES if each.needle in line and re.search(each.pattern, line)]
