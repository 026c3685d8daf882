"""Python stacks from py-spy: which ranks wait in a collective, and which are somewhere else."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from clusterctl.explain import words
from clusterctl.model.explanation import Culprit, Explanation, Stack

Frames = Sequence[str]  # innermost first, each as "function (file:line)"

GPU = "a call that waits for the GPU"
_ANY = "a collective"
_FRAMES_KEPT = 60
_TORCH_CALL = re.compile(r"([a-z]\w*) \(.*distributed_c10d\.py:")
_MPI_CALL = re.compile(r"P?(MPI_[A-Z]\w+?)(?:_c)? ")  # _c: the same call, with large counts
_NATIVE_WAIT = re.compile(r"c10d::.*(wait|finalize_backward)|[nrh]ccl[A-Z]|ompi_request_|MPIR_Wait")
_IN_TRANSPORT = re.compile(r".* \(lib(mpi|open-pal|uc[pst]|fabric)[._-]")  # where unwinding often stops
_GPU_WAIT = re.compile(r"(cu|cuda|hip)(Stream|Device|Ctx|Event)Synchronize|synchronize \(.*torch/cuda/")
# Calls that ranks rightly make while their peers are in another one.
_UNMATCHED = re.compile(rf"(?i)send|recv|wait|probe|{_ANY}|{GPU}")
_LIBRARY = re.compile(r"\((torch/|<frozen|(threading|queue|selectors|socket)\.py|multiprocessing/)")


def main_thread(threads: Sequence[Mapping[str, Any]], pid: int) -> tuple[str, ...]:
    """From py-spy's JSON, where the main thread need not be first."""
    main = [each for each in threads if each["thread_name"] == "MainThread" or each["os_thread_id"] == pid]
    frames = [
        f"{frame['name'][:200]} ({frame['short_filename'] or frame['filename']}"
        + (f":{frame['line']})" if frame["line"] else ")")
        for thread in (main or threads)[-1:]
        for frame in thread["frames"]
        if not frame["name"].startswith("0x")
    ]
    return tuple(frames[:_FRAMES_KEPT])


def functions(frames: Frames) -> list[str]:
    return [frame.rpartition(" (")[0] for frame in frames]


def waits_in(frames: Frames) -> str | None:
    """The call into a communication library, even if the stack is cut below it."""
    return outermost_call(frames) or (_ANY if any(map(_IN_TRANSPORT.match, frames)) else None)


def outermost_call(frames: Frames) -> str | None:
    for pattern in (_TORCH_CALL, _MPI_CALL):
        for found in filter(None, map(pattern.match, reversed(frames))):
            return found[1]
    if any(map(_NATIVE_WAIT.match, frames)):
        return _ANY
    return GPU if any(map(_GPU_WAIT.match, frames)) else None


def where(frames: Frames) -> str | None:
    """The innermost Python function, and the user's own if that one is a library's."""
    python = [frame for frame in frames if re.search(r"\.py:\d+\)$|\(<.*>:\d+\)$", frame)]
    own = [frame for frame in python if not _LIBRARY.search(frame)]
    return ", called from ".join(dict.fromkeys([*python[:1], *own[:1]])) or None


def fold(stacks: Mapping[int, Frames]) -> tuple[Stack, ...]:
    """The rarest first, since that is the one to read."""
    alike = words.sides({rank: tuple(frames) for rank, frames in stacks.items()})
    return tuple(Stack(tuple(numbers), frames) for frames, numbers in reversed(alike))


def judge(stacks: Mapping[int, Frames], gone: Sequence[int], unseen: Sequence[int]) -> Explanation | None:
    """Stacks do not show groups, so every rank counts as a member. None: no rank waits."""
    calls = {rank: call for rank, frames in stacks.items() if (call := waits_in(frames))}
    if not calls:
        return None
    call, many = words.sides(calls)[0]
    late = dict.fromkeys(gone, "has ended") | dict.fromkeys(sorted(stacks.keys() - calls), "has not joined")
    if late:
        culprits = (
            Culprit(rank, None, f"{how}, and {words.wait(many)} in {call}") for rank, how in late.items()
        )
        return Explanation("hung", tuple(culprits))
    matched = {rank: name for rank, name in calls.items() if not _UNMATCHED.search(name)}
    if len(set(matched.values())) > 1:
        odd = tuple(Culprit(rank, None, what) for rank, what in words.odd_ones(matched).items())
        return Explanation("hung", odd, () if odd else (words.disagreement(matched),))
    if unseen:
        why = f"no full stack of {words.ranks(unseen)}"
        doubt = f"{words.wait(many)} in {call}. The evidence cannot decide why: {why}"
        return Explanation("hung", causes=(words.sentence(doubt),))
    if len(many) < len(calls) or call == GPU:
        return Explanation("hung", causes=("Every rank waits, and the stacks cannot tell for which rank.",))
    return Explanation("hung", causes=(f"All ranks wait in {call}.", words.NETWORK))
