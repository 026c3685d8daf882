"""RAS reports in NCCL's two formats, and a stand-in for its server, after src/ras/client_support.cc."""

import contextlib
import json
import socketserver
import threading
from pathlib import Path

COLLECTIVES = ("Broadcast", "Reduce", "AllGather", "ReduceScatter", "AllReduce")


def process(rank):
    return {"host": f"10.0.0.{1 + rank // 8}", "pid": 5000 + rank, "cuda_dev": 0, "nvml_dev": rank % 8}


def as_json(*communicators, version="2.29.2"):
    """A communicator maps each rank of the job to its counts, or to None if it does not answer."""
    listed = []
    for number, members in enumerate(communicators):
        ranks, missing = [], []
        for place, (rank, counts) in enumerate(members.items()):
            if counts is None:
                status = {"unresponsive": True, "considered_dead": False}
                missing.append({"rank": place, **process(rank), "status": status})
            else:
                counts = dict.fromkeys(COLLECTIVES, 0) | counts
                status = {"init_state": 0, "async_error": counts.pop("error", 0)}
                ranks.append({"rank": place, **process(rank), "status": status, "collective_counts": counts})
        listed.append({"hash": hex(number), "size": len(members), "ranks": ranks, "missing_ranks": missing})
    text = json.dumps({"nccl_version": version, "communicators": listed}, indent=2)
    if version.startswith("2.28"):
        text = text.replace(
            ',\n          "status": {\n            "unresp', '\n          "status": {\n            "unresp'
        )
    return text


def seat(rank):
    return "GPU {nvml_dev} managed by process {pid} on node {host}".format(**process(rank))


def as_text(size, *details, communicator=None):
    return "\n".join(
        [
            "NCCL version 2.26.2 compiled with CUDA 12.8",
            "Job summary",
            "===========",
            "  Nodes  Processes         GPUs  Processes     GPUs",
            f"      1 {size:10}            1 {size:10} {size:8}",
            "Communicators... (0.00s)",
            "Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors",
            f"    0         1         1       7-8 {communicator or size:9} {size:9}   RUNNING  OK",
            "Errors",
            "Warnings",
            *details,
            "",
        ]
    )


class Handler(socketserver.StreamRequestHandler):
    """It reports what is in a file. One that ends in .txt stands for an NCCL that has no JSON."""

    def handle(self):
        report = self.server.report
        if self.server.ignore:  # as a stopped process that shares the port does
            self.server.ignore -= 1
            with contextlib.suppress(OSError):
                self.rfile.read()
            return
        for line in (each.decode().strip().lower() for each in self.rfile):
            if line.startswith("client protocol "):
                self.wfile.write(b"SERVER PROTOCOL 2\n")
            elif line.startswith("timeout ") or (line == "set format json" and report.suffix != ".txt"):
                self.wfile.write(b"OK\n")
            elif line in ("status", "verbose status"):
                self.wfile.write(report.read_bytes())
                return
            else:
                self.wfile.write(f"ERROR: Unknown command {line}\n".encode())


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True  # NCCL sets SO_REUSEADDR too


def serve(address, report, ignore=0):
    host, _, port = address.rpartition(":")
    server = Server((host, int(port)), Handler)
    server.report, server.ignore = Path(report), ignore
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
