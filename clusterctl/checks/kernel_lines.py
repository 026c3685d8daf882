"""What lines of the kernel log mean. Patterns are in lower case."""

from collections.abc import Mapping
from dataclasses import dataclass

from clusterctl.model.health import Repair, Severity


@dataclass(frozen=True, slots=True)
class Meaning:
    severity: Severity
    action: Repair
    text: str


def _error(action: Repair, text: str) -> Meaning:
    return Meaning("error", action, text)


def _warning(action: Repair, text: str) -> Meaning:
    return Meaning("warning", action, text)


def _codes(text: str) -> list[int]:
    spans = [[int(end) for end in part.split("-")] for part in text.split()]
    return [code for span in spans for code in range(span[0], span[-1] + 1)]


APPLICATION = _warning("none", "an error of an application, not of the hardware")
AFTERMATH = _warning("none", "a job was cleaned up after an error or a kill")
_MINOR = _warning("watch", "needs no repair by itself")
UNKNOWN_XID = _warning("inspect", "has no known class; look it up in NVIDIA's catalogue")
NVLINK_5 = _codes("144-150")  # the line says whether it is fatal
OFF_THE_BUS, RECOVERY_ACTION = 79, 154

# NVIDIA's Xid catalogue of October 2025, by its immediate action.
_XID_CLASSES = {
    "8 11 13 25 31 32 39-41 43 60 68-72 75-77 80 82-86 88 89 96-105 126-135 139": APPLICATION,
    "45": AFTERMATH,
    "37 38 44 66 67 93 106 107 121 137 141 152 153 157 160 161": _MINOR,
    "63": _warning("reset", "faulty memory was marked, and is remapped at the next reset"),
    "92": _warning("watch", "many single-bit ECC errors"),
    "94": _warning("watch", "an ECC error was contained, and only one application was hit"),
    "48 171 172": _error("reset", "an uncorrectable ECC error"),
    "95": _error("reset", "an ECC error could not be contained"),
    "140": _error("reset", "an ECC error could not be recovered"),
    "64": _error("reset", "faulty memory could not be remapped; if it recurs, replace the GPU"),
    "74 136 155": _error("reset", "an NVLink error"),
    "119 120": _error("reset", "the GPU's system processor (GSP) failed or did not answer"),
    "46 61 62 109 110 143 156 158": _error("reset", "the GPU stopped or failed inside"),
    "79": _error("reboot", "the GPU has fallen off the bus"),
    "151": _error("reboot", "key rotation failed in a confidential VM"),
    "54": _error("inspect", "its power cable is not connected"),
    "78": _error("inspect", "the vGPU could not start; update its software"),
}
XIDS = {code: meaning for codes, meaning in _XID_CLASSES.items() for code in _codes(codes)}

# NVIDIA's Fabric Manager guide, as gpud carries it. Of other SXids, the line says whether it is fatal.
_SXID_CLASSES = {
    "10003 12020 22003 22011 23001-23017": _error("reboot", "a fatal error of the whole NVSwitch"),
    "10004 10005": _error("inspect", "the NVSwitch is too hot"),
}
SXIDS = {code: meaning for codes, meaning in _SXID_CLASSES.items() for code in _codes(codes)}
FATAL_LINK = _error("reset", "a fatal NVLink error; reset all GPUs and NVSwitches together")
MINOR_LINK = _warning("watch", "an NVLink error that was not fatal")
CUT_XID = _warning("inspect", "an Xid whose number is cut off; give the whole line")
PROBE_FAILED = _error("reboot", "the driver could not take some of the GPUs")
LINK_DOWN = _warning("inspect", "its link went down")  # a port also says so each time it is opened

BUS = r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}(?:\.[0-7])?"
_FS = r"\((?:device )?(?P<device>[\w-]+)(?: state \w+)?\): "
_DISK = r"(?P<device>sd[a-z]+|vd[a-z]+|nvme\d+|md\d+)"


@dataclass(frozen=True, slots=True)
class LineFamily:
    check: str
    words: tuple[str, ...]  # a line of the family holds one of these
    # By pattern. Its group `device`, or else the line's first bus id, is the device.
    meanings: Mapping[str, Meaning]


# The sources are gpud's kmsg matchers, AMD's node-scraper, ROCm's CVS and the Linux drivers.
_NVIDIA = {
    "rminitadapter failed!": _error("reboot", "the driver could not start the GPU"),
    "nvrm: api mismatch": _warning("reboot", "a program's driver library did not match the loaded driver"),
    "probe routine failed for": PROBE_FAILED,
    "inforom is corrupted at gpu": _warning("inspect", "its infoROM is corrupt"),
}
_AMD = {
    r"(?:reaches|exceed) threshold": _error("replace", "it has too many bad memory pages"),
    "exceeds 90% of threshold": _warning("watch", "its bad memory pages are near the limit"),
    "fatal error during gpu init": _error("reboot", "the driver could not start the GPU"),
    r"(?:gpu|asic) reset(?:\(\d+\))? failed": _error("reboot", "a reset of the GPU failed"),
    "gpu recovery failed|gpu reset end with ret = -": _error("reboot", "a reset of the GPU failed"),
    r"gpu over temperature range|hw critical temperature fault": _error("inspect", "the GPU is too hot"),
    "device lost from bus": _error("reboot", "the GPU has fallen off the bus"),
    r"(?<!\d)[1-9]\d* (?:new )?uncorrectable hardware errors": _error("reset", "an uncorrectable ECC error"),
    r"uncorrectable hardware error\(": _error("reset", "an uncorrectable ECC error"),
    "poison (?:is consumed|consumption)": _error("reset", "a job read memory with an uncorrectable error"),
    "qcm fence wait loop timeout": _error("reset", "the GPU stopped working on its queue"),
    r"ring \S+ timeout(?!, but soft)": _error("reset", "the GPU stopped working on its queue"),
    r"mes(?:\(\d\))? failed to respon[ds]": _error("reset", "the GPU's scheduler did not answer"),
    "queue preemption (?:time out|failed)": _error("reset", "the GPU stopped working on its queue"),
    "not done with your previous command": _warning("watch", "the GPU's power controller did not answer"),
    "gpu reset begin": _error("reset", "the driver began to reset the GPU"),
    r"(?<!\d)[1-9]\d* (?:new )?(?:correctable|deferred) hardware": _warning("watch", "corrected ECC errors"),
    "gpu is throttled|throttling temperature reached": _warning("inspect", "heat slowed the GPU down"),
    "page fault": _warning("none", "a page fault of an application, not of the hardware"),
    "runlist is getting oversubscribed": _warning("none", "jobs opened more queues than the GPU has"),
}
_MLX5 = {
    "detected insufficient power": _warning("inspect", "the slot offers the NIC too little power"),
    "high temperature": _error("inspect", "the NIC or its optics are too hot"),
    "cable error": _error("inspect", "its cable or optics have a fault"),
    "health compromised|health recovery failed": _error("reboot", "the NIC's firmware has failed"),
    r"fatal error \d+ detected": _error("reboot", "the NIC's firmware has failed"),
    r"timeout\. will cause a leak": _error("reboot", "the NIC's firmware did not answer"),
    "firmware internal error": _warning("watch", "the NIC's firmware reported an error"),
    "tx timeout detected": _warning("watch", "a send queue hung"),
    " link down": LINK_DOWN,
    "available pcie bandwidth, limited by": _warning("inspect", "its PCIe link is slower than it can use"),
}
_DISKS = {
    rf"{_FS}remounting filesystem read-only": _error("inspect", "it became read-only"),
    rf"{_FS}forced readonly": _error("inspect", "it became read-only"),
    rf"{_FS}.*(?:shutting down filesystem|has been shut down)": _error(
        "inspect", "its file system shut down"
    ),
    rf"-fs error {_FS}": _warning("inspect", "its file system is damaged"),
    rf"critical medium error, dev {_DISK}": _error("replace", "the disk cannot read some of its data"),
    rf"i/o error(?:,| on) dev {_DISK}": _error("inspect", "reads or writes failed"),
    rf"{_DISK}: (?:device not ready; abort|disabling device)": _error("reboot", "the disk does not answer"),
    rf"{_DISK}: removing after probe failure": _error("reboot", "the disk does not answer"),
    rf"{_DISK}: .*(?:reset controller|controller is down)": _warning("watch", "the disk hung, and was reset"),
    rf"{_DISK}: disk failure on": _error("replace", "a disk of the array has failed"),
}
_LOCKUPS = {
    "hard lockup on cpu": _error("reboot", "a CPU was stuck with interrupts off (hard lockup)"),
    "kernel panic - not syncing": _error("reboot", "the kernel stopped with a panic"),
    "soft lockup - cpu#": _warning("watch", "a CPU was stuck in the kernel (soft lockup)"),
    r"rcu_\w+ (?:self-)?detected stall": _warning("watch", "a CPU stalled the kernel (RCU stall)"),
    r"blocked for more than \d+ seconds": _warning("watch", "a task hung in the kernel"),
}
_MEMORY = {
    r"edac mc\d+: \d+ ue ": _error("replace", "an uncorrectable error in the host's memory"),
    "hardware memory corruption": _error("inspect", "a process was hit by faulty memory"),
    r"edac mc\d+: \d+ ce ": _warning("watch", "corrected errors in the host's memory"),
}
_CPU = {
    "machine check exception": _error("inspect", "a fatal machine check"),
    "event severity: fatal": _warning("inspect", "the firmware reports a fatal error, as of the last crash"),
    "machine check(?: events logged|: )": _warning("watch", "machine checks were logged"),
}
_PCIE = {
    r"severity=uncorrect\w+ \(fatal": _error("reboot", "a fatal PCIe error"),
    "severity=": _warning("watch", "PCIe errors that were not fatal"),
}
_DISK_WORDS = ("-fs (", "xfs (", "-fs error", "btrfs ", "i/o error", "medium error", "nvme nvme", "md/raid")
FAMILIES = (
    LineFamily("driver", ("nvrm: ", "inforom"), _NVIDIA),
    LineFamily("amdgpu", ("amdgpu", "hydcu", "hycu"), _AMD),
    LineFamily("mlx5", ("mlx5_",), _MLX5),
    LineFamily("disk", _DISK_WORDS, _DISKS),
    LineFamily("lockup", (" lockup", "kernel panic", "detected stall", "blocked for"), _LOCKUPS),
    LineFamily("memory", ("edac mc", "memory corruption"), _MEMORY),
    LineFamily("cpu", ("[hardware error]",), _CPU),
    LineFamily("pcie", ("pcie bus error",), _PCIE),
)


@dataclass(frozen=True, slots=True)
class Recovery:
    """A line that ends a device's earlier errors of one check and one repair."""

    pattern: str
    check: str
    action: Repair
    cause: str


RECOVERIES = (
    Recovery(
        r"(?:gpu|ring \S+) reset(?:\(\d+\))? succeeded|recovered through reset", "amdgpu", "reset", "reset"
    ),
    Recovery("health recovery succeeded", "mlx5", "reboot", "reset"),
    Recovery("module .*cable plugged", "mlx5", "inspect", "change of the cable"),
)
