"""Phrases that every judge uses."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

from clusterctl.model.units import format_cpulist

T = TypeVar("T", bound=Hashable)

NETWORK = "No rank is late, so look at the network and the GPUs: run clusterctl health, then diagnose."
_LISTED_RANGES = 12


def ranks(numbers: Iterable[int]) -> str:
    numbers = sorted(set(numbers))
    ranges = format_cpulist(numbers).split(",")
    more = f",... ({len(numbers)} in all)" if len(ranges) > _LISTED_RANGES else ""
    return f"rank{'s' * (len(numbers) != 1)} {','.join(ranges[:_LISTED_RANGES])}{more}"


def wait(numbers: Iterable[int]) -> str:
    numbers = set(numbers)
    return f"{ranks(numbers)} wait{'s' * (len(numbers) == 1)}"


def sentence(text: str) -> str:
    """A host's name keeps its case."""
    return ("R" + text[1:] if text.startswith("rank") else text) + "."


def sides(values: Mapping[int, T]) -> list[tuple[T, list[int]]]:
    """Ranks grouped by their value, the largest group first."""
    groups = defaultdict(list)
    for rank, value in sorted(values.items()):
        groups[value].append(rank)
    return sorted(groups.items(), key=lambda pair: -len(pair[1]))


def odd_ones(calls: Mapping[int, str]) -> dict[int, str]:
    """The ranks whose call differs from the commonest one, each with what it did. Empty in a tie."""
    (usual, many), *others = sides(calls)
    if not others or len(others[0][1]) == len(many):
        return {}
    return {
        rank: f"called {call}, where {ranks(many)} called {usual}" for call, few in others for rank in few
    }


def disagreement(calls: Mapping[int, str]) -> str:
    listed = "; ".join(f"{ranks(numbers)} called {call}" for call, numbers in sides(calls)[:4])
    return f"The ranks disagree: {listed}. The evidence cannot tell which side is wrong."
