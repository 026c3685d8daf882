"""Flight recorder dumps in torch's format, written by hand or by a simulated job."""

import pickle
import random
from dataclasses import dataclass, field

from clusterctl.explain import recorder, waits


def entry(group, number, name="all_reduce", state="scheduled", size=1024, frames=False):
    p2p = name.startswith(("send", "recv"))
    made = {
        "pg_id": int(group),
        "process_group": (str(group), "undefined"),
        "collective_seq_id": 0 if p2p else number,
        "p2p_seq_id": number if p2p else 0,
        "is_p2p": p2p,
        "profiling_name": f"nccl:{name}",
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "output_sizes": [[size]],
        "output_dtypes": ["Float"],
        "state": state,
        "retired": state == "completed",
        "time_created_ns": 1_767_000_000_000_000_000 + number,
        "timeout_ms": 600_000,
    }
    return made | {"frames": FRAMES} if frames else made


FRAMES = [
    {"name": "all_reduce", "filename": "/venv/torch/distributed/distributed_c10d.py", "line": 2000},
    {"name": "step", "filename": "/job/train.py", "line": 40},
    *({"name": f"layer_{n}", "filename": "/job/model.py", "line": n} for n in range(20)),
]


def dump(groups, entries, status=None):
    config = {
        str(n): {"name": str(n), "desc": "undefined", "ranks": str(list(ranks))}
        for n, ranks in groups.items()
    }
    return pickle.dumps(
        {"version": "2.10", "pg_config": config, "pg_status": status or {}, "entries": entries}, 2
    )


def write(folder, dumps):
    folder.mkdir(exist_ok=True)
    for rank, data in dumps.items():
        (folder / f"trace_{rank}").write_bytes(data)
    return folder


@dataclass
class SimulatedRank:
    """A host thread launches calls ahead of its GPU, which runs them in order."""

    program: list  # of (group, number, name, peer)
    groups: dict
    launched: int = 0
    completed: int = 0
    host_stops_at: int | None = None
    gpu_stops_at: int | None = None  # it gives its peers what they need for this call, and never ends it
    times: list = field(default_factory=list)  # when each call was launched
    free_at: float = 0.0


class Simulation:
    """Tensor, pipeline and data groups in a training loop. It runs until nothing can move."""

    def __init__(self, seed, tensor=8, stages=8, replicas=16, steps=2):
        self.chance = random.Random(seed)
        self.tensor, self.stages, self.replicas = tensor, stages, replicas
        self.ahead = self.chance.choice([1, 2, 4, 8, 16])  # calls that a host launches before it must wait
        self.members = {}
        self.ranks = [self._rank(rank, steps) for rank in range(tensor * stages * replicas)]
        self.place = [
            {call[:2] + call[3:]: at for at, call in enumerate(each.program)} for each in self.ranks
        ]

    def _rank(self, rank, steps):
        per_stage = self.tensor * self.replicas
        stage, column = divmod(rank, per_stage)
        first = rank - rank % self.tensor
        lists = (
            range(first, first + self.tensor),
            range(column, per_stage * self.stages, per_stage),
            range(stage * per_stage + rank % self.tensor, (stage + 1) * per_stage, self.tensor),
        )
        tensor, pipeline, data = (self.members.setdefault(each, len(self.members) + 1) for each in lists)
        program, counts = [], {}

        def add(group, name, peer=None):
            counts[group, peer] = counts.get((group, peer), 0) + 1
            program.append((group, counts[group, peer], name, peer))

        for _ in range(steps):
            for way in (1, -1):
                if 0 <= stage - way < self.stages:
                    add(pipeline, f"recv {stage}<-{stage - way}", rank - way * per_stage)
                add(tensor, "_all_gather_base")
                add(tensor, "_reduce_scatter_base")
                if 0 <= stage + way < self.stages:
                    add(pipeline, f"send {stage}->{stage + way}", rank + way * per_stage)
            add(data, "all_reduce")
        return SimulatedRank(program, dict(zip((tensor, pipeline, data), lists, strict=True)))

    def inject(self, count):
        """Faults strike in the first step. Returns the ranks that were given one."""
        chosen = self.chance.sample(range(len(self.ranks)), count)
        for each in (self.ranks[rank] for rank in chosen):
            first_step = range(len(each.program) // 2)
            if self.chance.random() < 0.7:
                each.host_stops_at = self.chance.choice(first_step)
            else:
                each.gpu_stops_at = self.chance.choice(
                    [at for at in first_step if each.program[at][3] is None]
                )
        return chosen

    def run(self):
        """Returns the ranks that reached their fault, which one that waits for another does not."""
        todo = list(range(len(self.ranks)))
        while todo:
            todo += self._advance(todo.pop())
        return {
            rank
            for rank, each in enumerate(self.ranks)
            if each.completed == each.host_stops_at
            or (each.completed == each.gpu_stops_at and self._ready(rank))
        }

    def _partners(self, rank):
        group, number, _, peer = self.ranks[rank].program[self.ranks[rank].completed]
        if peer is not None:
            return [(peer, self.place[peer][group, number, rank])]
        return [(other, self.place[other][group, number, None]) for other in self.ranks[rank].groups[group]]

    def _ready(self, rank):
        return all(
            self.ranks[other].launched > at and self.ranks[other].completed >= at
            for other, at in self._partners(rank)
        )

    def _advance(self, rank):
        """Returns the ranks that may be able to move now."""
        each = self.ranks[rank]
        end = len(each.program) if each.host_stops_at is None else each.host_stops_at
        while each.launched < min(end, each.completed + self.ahead):
            each.launched += 1
            each.times.append(each.free_at + self.chance.random())
        if each.completed == each.launched or not self._ready(rank):
            return []
        partners = [(rank, each.completed), *self._partners(rank)]
        ended_at = max(self.ranks[other].times[at] for other, at in partners) + 1
        moved = []
        for other, at in partners:
            if self.ranks[other].completed == at != self.ranks[other].gpu_stops_at:
                self.ranks[other].completed += 1
                self.ranks[other].free_at = ended_at
                moved.append(other)
        return moved

    def first_to_time_out(self):
        pending = {rank: each for rank, each in enumerate(self.ranks) if each.completed < each.launched}
        return min(pending, key=lambda rank: pending[rank].times[pending[rank].completed])

    def dump(self, rank):
        each, entries, sends = self.ranks[rank], [], 0
        for at, (group, number, name, peer) in enumerate(each.program[: each.launched]):
            sends += peer is not None
            state = "completed" if at < each.completed else "scheduled"
            entries.append(entry(group, number if peer is None else sends, name, state))
        return dump(each.groups, entries)


def trial(seed, **shape):
    """The guilty ranks, those that `explain` names, and the first to time out."""
    job = Simulation(seed, **shape)
    job.inject(1 + seed % 3)
    guilty = job.run()
    found = waits.judge({rank: recorder.read(job.dump(rank)) for rank in range(len(job.ranks))})
    return guilty, {each.rank for each in found.culprits}, job.first_to_time_out()
