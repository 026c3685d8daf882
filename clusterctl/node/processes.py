"""Find a job's processes in /proc: by descent, or by the mark in their environment."""

import os

JOB_VARIABLE = "CLUSTERCTL_JOB"


def descendants(root: int) -> list[int]:
    """The living ones, parents first."""
    children: dict[int, list[int]] = {}
    zombies = set()
    for pid in all_pids():
        if fields := read_stat(pid):
            children.setdefault(int(fields[1]), []).append(pid)
            # A process whose first thread has ended shows as a zombie while its others run on.
            if fields[0] == b"Z" and fields[17] == b"1":
                zombies.add(pid)
    found = [root]
    for pid in found:
        found += children.pop(pid, ())
    return [pid for pid in found[1:] if pid not in zombies]


def job_of(pid: int) -> str:
    prefix = f"{JOB_VARIABLE}=".encode()
    marks = (entry for entry in read_proc(pid, "environ").split(b"\0") if entry.startswith(prefix))
    return os.fsdecode(next(marks, prefix)[len(prefix) :])


def marked(job: str) -> list[int]:
    return [pid for pid in all_pids() if job and job_of(pid) == job]  # no name would match all the unmarked


def name_of(pid: int) -> str:
    return read_proc(pid, "comm").decode(errors="replace").strip()


def signal_all(pids: list[int], number: int) -> None:
    for pid in pids:
        try:
            os.kill(pid, number)
        except OSError:  # gone already, or setuid, and then it is reported as stuck
            continue


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def start_ticks(pid: int) -> str | None:
    """When a live process started, counted from the boot. A reused pid has another."""
    fields = read_stat(pid)
    return None if not fields or fields[0] in (b"Z", b"X") else fields[19].decode()


def read_stat(pid: int) -> list[bytes]:
    """The fields from the state on, or none if it is gone. The name before them may hold anything."""
    return read_proc(pid, "stat").rpartition(b")")[2].split()


def read_proc(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""
