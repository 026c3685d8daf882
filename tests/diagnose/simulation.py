"""Seeded, simulated clusters that drive the product's own diagnosis and search, beside the usual rules."""

import itertools
import math
import random
from collections import Counter
from functools import partial
from statistics import fmean, geometric_mean, median

from clusterctl.diagnose.lanes import Lane, Layout, narrow, teams
from clusterctl.diagnose.levels import THRESHOLD, Sample, Side
from clusterctl.diagnose.rounds import investigate
from clusterctl.diagnose.switches import groups_in
from clusterctl.fabric.sources import from_labels
from clusterctl.tune.search import DEFAULTS, REPEATS, search

POINT = (1 << 30, "float", "sum")


class Fabric:
    """A pair runs at the speed of its slowest part, times the noise. A speed of 0 is a hang."""

    def __init__(self, count, speeds=(), *, noise=0.02, seed=0):
        self.hosts = [f"h{index}" for index in range(count)]
        self.speeds = dict(speeds)  # by host, or by sorted pair
        self.noise = noise
        self.random = random.Random(seed)
        self.rounds = []
        self.pace = lambda turn: 1.0  # of the whole cluster, by how many rounds and controls have begun

    def speed(self, pair):
        parts = (*pair, tuple(sorted(pair)))
        return min(self.speeds.get(part, 1.0) for part in parts) * self.random.lognormvariate(0, self.noise)

    def measure(self, name, pairs):
        assert max(Counter(host for pair in pairs for host in pair).values()) == 1, "pairs must be disjoint"
        self.rounds.append(pairs)
        pace = self.pace(len(self.rounds))
        for pair in pairs:
            sides, speed = (Side(pair[0]), Side(pair[1])), pace * self.speed(pair)
            yield Sample(sides, name, {POINT: 40 * speed}, None if speed else "timed out")

    def diagnose(self, **options):
        return investigate([self.hosts], self.measure, **options)

    def twice_the_median(self):
        """The usual rule: pair neighbours, then the fastest with the slowest, and blame a host whose better
        time is over twice the median."""
        times = dict.fromkeys(self.hosts, math.inf)
        pairs = list(zip(self.hosts[::2], self.hosts[1::2], strict=True))
        for _ in range(3):
            for pair in pairs:
                time = 1 / self.speed(pair)
                times.update({host: min(times[host], time) for host in pair})
            order = sorted(self.hosts, key=times.get)
            pairs = list(zip(order[: len(order) // 2], reversed(order), strict=False))
        limit = 2 * median(times.values())
        return {host for host in self.hosts if times[host] > limit}


def blame_trials(trials, losses, count=1024):
    """For our diagnosis and for the rule: the share of slow hosts found in three rounds, and the share of
    trials in which a healthy host is named, even as unconfirmed or as the end of a link."""
    found, wrong, total = Counter(), Counter(), 0
    for seed in range(trials):
        fabric = Fabric(count, seed=seed)
        slow = set(fabric.random.sample(fabric.hosts, fabric.random.randint(1, 20)))
        fabric.speeds = {host: 1 - fabric.random.uniform(*losses) for host in sorted(slow)}
        suspects = fabric.diagnose(max_rounds=3).suspects
        ruled = fabric.twice_the_median()
        total += len(slow)
        found["ours"] += len(
            slow & {each.hosts[0] for each in suspects if each.confirmed and each.kind == "host"}
        )
        found["rule"] += len(slow & ruled)
        wrong["ours"] += any(set(each.hosts) - slow for each in suspects)
        wrong["rule"] += bool(ruled - slow)
    return {who: (found[who] / total, wrong[who] / trials) for who in ("ours", "rule")}


class Leaves(Fabric):
    """Hosts under leaves, in pods of eight leaves. A speed may also be a switch's uplink's, or a NIC's."""

    RAILS = Layout(
        tuple("abcd"), tuple(f"nic{rail}" for rail in range(4)), tuple(Lane(n, n) for n in range(4))
    )

    def __init__(self, leaves, size, speeds=(), *, across=1.0, shuffled=False, **options):
        super().__init__(leaves * size, speeds, **options)
        self.across = across
        hosts = self.random.sample(self.hosts, len(self.hosts)) if shuffled else self.hosts
        self.labels = {
            host: {"leaf": f"leaf{index // size}", "spine": f"pod{index // size // 8}"}
            for index, host in enumerate(hosts)
        }
        self.above = groups_in(from_labels(self.labels), self.hosts)

    def speed(self, pair, nics=RAILS.nics):
        first, second = (set(self.labels[host].values()) for host in pair)
        parts = (*pair, *(first ^ second), *itertools.product(pair, nics))
        speed = min(self.speeds.get(part, 1.0) for part in parts) * (self.across if first != second else 1)
        return speed * self.random.lognormvariate(0, self.noise)

    def named(self, **options):
        """What is confirmed, down to the NIC, in the form of the keys of `speeds`."""
        found = self.diagnose(above=self.above, **options)
        sure = [each for each in found.suspects if each.confirmed]
        behind = {host for each in found.suspects if each.kind == "switch" for host in each.hosts}
        hosts = [each for each in sure if each.kind == "host"]
        for wave in teams(hosts, found.healthy, self.above, behind):
            for suspect, team in wave.items():
                sure.remove(suspect)
                sure += narrow(
                    suspect, self.RAILS, partial(self._lane_loss, suspect.hosts[0], team), THRESHOLD
                )
        keys = {"host": lambda each: each.hosts[0], "switch": lambda each: each.device}
        return {keys.get(each.kind, lambda each: (*each.hosts, each.device))(each) for each in sure}

    def _lane_loss(self, host, team, lane):
        nics = [self.RAILS.nics[lane.nic]]
        return 1 - self.speed((host, team[0]), nics) / self.speed(team, nics)


def mixed_trials(trials):
    """1,024 hosts under 64 leaves, with up to 10 slow hosts, 10 slow NICs and 4 slow uplinks, each 20% to
    80% down. The share of faults confirmed as what they are in five rounds, and of trials that confirm
    a healthy part."""
    right = total = wrong = 0
    for seed in range(trials):
        fabric = Leaves(64, 16, shuffled=True, seed=seed)
        draw = fabric.random
        hosts = draw.sample(fabric.hosts, 20)
        parts = hosts[: draw.randint(1, 10)]
        parts += [(host, draw.choice(Leaves.RAILS.nics)) for host in hosts[10 : 10 + draw.randint(1, 10)]]
        parts += [f"leaf{number}" for number in draw.sample(range(64), draw.randint(1, 4))]
        fabric.speeds = {part: draw.uniform(0.2, 0.8) for part in parts}
        named = fabric.named(max_rounds=5)
        right, total = right + len(named & set(parts)), total + len(parts)
        wrong += bool(
            named - set(parts) - {part[0] for part in parts}
        )  # a host with a slow NIC is not healthy
    return right / total, wrong / trials


def small_cluster(seed):
    """Two to six leaves of one to four hosts, with up to two slow uplinks and two slow hosts. In a quarter
    of them every crossing is 30% slower by design."""
    draw = random.Random(seed)
    leaves, size = draw.randint(2, 6), draw.randint(1, 4)
    speeds = {}
    for kind, count in (("leaf", leaves), ("h", leaves * size)):
        slow = draw.sample(range(count), draw.choice([0, 1, 1, 2]))
        speeds |= {f"{kind}{number}": draw.uniform(0.1, 0.7) for number in slow}
    return Leaves(leaves, size, speeds, shuffled=True, seed=seed, across=draw.choice([1, 1, 1, 0.7]))


def _confirmed(found):
    return {each.device or " ".join(each.hosts) for each in found.suspects if each.confirmed}


def small_trials(seeds, known):
    """How many small clusters have a healthy part confirmed. "alone": each such part is the only working
    host of its leaf, so that no run tells it from an uplink. "other": any other."""
    counts = Counter()
    for fabric in map(small_cluster, seeds):
        working = [host for host in fabric.hosts if host not in fabric.speeds]
        company = Counter(fabric.labels[host]["leaf"] for host in working)
        alone = {host for host in working if company[fabric.labels[host]["leaf"]] == 1}
        found = fabric.diagnose(above=fabric.above if known else None)
        if wrong := _confirmed(found) - set(fabric.speeds):
            counts["alone" if wrong <= alone else "other"] += 1
    return counts


def drift_trials(seeds):
    """4 to 16 hosts, every other time with one of them 50% down. The whole cluster is 12% to 80% slower
    from some round on, until it, or for one to three turns. Counts of trials, by what was confirmed."""
    counts = Counter()
    for seed in seeds:
        draw = random.Random(seed)
        leaves, size = draw.choice([(1, 4), (1, 5), (1, 8), (1, 16), (3, 2), (4, 4)])
        speeds = {f"h{draw.randrange(leaves * size)}": 0.5} if seed % 2 else {}
        fabric = Leaves(leaves, size, speeds, seed=seed)
        start, pace = draw.randint(2, 4), draw.uniform(0.2, 0.88)
        turns = draw.choice([range(start, 99), range(start), range(start, start + draw.randint(1, 3))])
        fabric.pace = lambda turn, pace=pace, turns=turns: pace if turn in turns else 1
        found = fabric.diagnose(above=fabric.above if leaves > 1 else None)
        named = _confirmed(found)
        counts.update(wrong=bool(named - set(speeds)), missed=bool(set(speeds) - named))
    return counts


class Landscape:
    """Algorithms, protocols and channel counts, each with a latency and a bandwidth drawn anew for every
    seed. The defaults choose by size from a model of these that is off by about a fifth."""

    SIZES = tuple(1 << power for power in range(10, 31, 2))

    def __init__(self, seed, noise=0.02):
        self.random = draw = random.Random(seed)
        self.noise = noise
        algorithms = [(draw.uniform(0.7, 1.6), draw.uniform(0.7, 1.0)) for _ in range(3)]
        protocols = [(1.0, 0.4), (1.6, 0.93), (3.0, 1.0)]
        channels = [(1.0, 0.3), (1.05, 0.55), (1.15, 0.85), (1.35, 1.0)]
        costs = [
            (
                8 * math.prod(part[0] for part in parts) * draw.lognormvariate(0, 0.05),
                2e5 * math.prod(part[1] for part in parts) * draw.lognormvariate(0, 0.05),
            )
            for parts in itertools.product(algorithms, protocols, channels)
        ]
        self.settings = range(len(costs))
        self.times = {
            index: {size: latency + size / bandwidth for size in self.SIZES}
            for index, (latency, bandwidth) in enumerate(costs)
        }
        bias = [draw.lognormvariate(0, 0.2) for _ in costs]
        self.times[DEFAULTS] = {
            size: self.times[min(self.settings, key=lambda each: self.times[each][size] * bias[each])][size]
            for size in self.SIZES
        }

    def measure(self, setting, phase=None):
        """Half of the variance is the run's, shared by its sizes, and half is each size's own."""
        each = self.noise / math.sqrt(2)
        luck = self.random.lognormvariate(0, each)
        return {
            size: time * luck * self.random.lognormvariate(0, each)
            for size, time in self.times[setting].items()
        }

    def full_grid(self):
        """Every setting as often as a nominee is confirmed, and at each size the one with the best mean."""
        runs = {setting: [self.measure(setting) for _ in range(REPEATS)] for setting in self.times}
        return {
            size: min(runs, key=lambda each: fmean(run[size] for run in runs[each])) for size in self.SIZES
        }

    def speed(self, choice):
        """The true speed of a choice of setting by size, over all sizes."""
        return geometric_mean(1 / self.times[choice[size]][size] for size in self.SIZES)


def tuning_trials(trials):
    """For each trial: our speed, and the defaults', over the full grid's, and our runs over its runs."""
    figures = []
    for seed in range(trials):
        land = Landscape(seed)
        found = search(land.settings, land.measure, seed=seed)
        ours = land.speed({size: each.setting for each in found.ranges for size in each.sizes})
        grid, defaults = land.speed(land.full_grid()), land.speed(dict.fromkeys(land.SIZES, DEFAULTS))
        figures.append((ours / grid, defaults / grid, found.runs / (REPEATS * len(land.times))))
    return figures


def false_claims(trials, noise, settings=8):
    """On identical settings, the share of trials with a claimed gain: ours, and the full grid's best mean."""
    ours = grid = 0
    for seed in range(trials):
        land = Landscape(seed, noise)
        land.times = dict.fromkeys([DEFAULTS, *range(settings)], land.times[DEFAULTS])
        ours += any(each.gain for each in search(range(settings), land.measure, seed=seed).ranges)
        grid += set(land.full_grid().values()) != {DEFAULTS}
    return ours / trials, grid / trials
