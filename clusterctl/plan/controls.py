"""A step's own keys, which no other step inherits, as the values that a cell or a group holds."""

from typing import Any, Literal

from clusterctl.plan.reader import Frame
from clusterctl.plan.verb import FigureBound
from clusterctl.playbook.modifiers import Expectations, OfMedian, Retries, RetrySpec, Timeout
from clusterctl.playbook.nodes import Node
from clusterctl.playbook.reading import read

_SWITCHES = ("keep_going", "drop_failed", "always", "exclusive")
_SIDES: tuple[Literal["min", "max"], ...] = ("min", "max")
_EXPECT, _DURATION = Expectations | None, Timeout | None


def own(step: Node, key: str, kind: Any, frame: Frame, default: Any) -> Any:
    node = step.get(key)
    return default if node is None else read(node, kind, frame.namespaces)


def retry_spec(step: Node, frame: Frame) -> RetrySpec:
    given: int | RetrySpec = own(step, "retries", Retries, frame, 0)
    return RetrySpec.model_construct(count=given, delay=0, spares=None) if isinstance(given, int) else given


def control_keys(step: Node, frame: Frame) -> dict[str, Any]:
    """The fields of `Control`, but for `spares`, which are hosts."""
    retry = retry_spec(step, frame)
    keys = {key: own(step, key, bool, frame, False) for key in _SWITCHES}
    if frame.nested and (keys["drop_failed"] or retry.spares):
        key = "spares" if retry.spares else "drop_failed"
        raise step.error(f"`{key}` cannot be used inside a build or a gate", "its hosts are fixed")
    repeat_for_s = own(step, "repeat_for", _DURATION, frame, None)
    return keys | {"retries": retry.count, "retry_delay_s": retry.delay, "repeat_for_s": repeat_for_s}


def expectations(step: Node, frame: Frame) -> tuple[FigureBound, ...]:
    return tuple(
        FigureBound(figure, side, limit.percent, True)
        if isinstance(limit, OfMedian)
        else FigureBound(figure, side, limit)
        for figure, limits in (own(step, "expect", _EXPECT, frame, None) or {}).items()
        for side in _SIDES
        if (limit := getattr(limits, side)) is not None
    )
