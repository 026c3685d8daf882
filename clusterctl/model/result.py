"""One result format for every benchmark tool."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Verdict = Literal["valid", "unchecked", "invalid"]

INVALID = "the result is invalid"
ONE_RANK = "one rank measures no communication"


@dataclass(frozen=True, slots=True)
class Row:
    """One message size. Figures are out-of-place, in GB/s (10^9 bytes); `wrong` covers both placements."""

    size_bytes: int
    time_us: float
    algbw: float | None  # None: it cannot be known from what the tool printed
    busbw: float | None
    wrong: int | None  # None: not checked
    dtype: str | None = None
    op: str | None = None
    busbw_samples: tuple[float, ...] = ()  # every repeat's figure, when the others are their medians


@dataclass(frozen=True, slots=True)
class Device:
    """Where the tool itself says that a rank ran."""

    rank: int
    host: str
    busid: str | None = None
    model: str | None = None


@dataclass(frozen=True, slots=True)
class Result:
    tool: str
    device: str  # what was measured: cpu (host memory), cuda, rocm, npu, or unknown
    collective: str
    ranks: int | None  # as the tool reported them; None when it does not say and nobody told us
    verdict: Verdict
    reasons: tuple[str, ...] = ()  # why it is not valid
    rows: tuple[Row, ...] = ()
    notes: tuple[str, ...] = ()  # true of a valid run too: TCP fallback, GPUDirect off, a cut sweep
    devices: tuple[Device, ...] = ()
    versions: Mapping[str, str] = field(default_factory=dict)
    # Why no figure may be shown, exported or compared; say this in the figure's place. It is always
    # worked out from the fields above, and is a field so that every JSON form carries it.
    withheld: str | None = None

    def __post_init__(self) -> None:
        reason = INVALID if self.verdict == "invalid" else ONE_RANK if self.ranks == 1 else None
        object.__setattr__(self, "withheld", reason)

    @property
    def figures(self) -> tuple[Row, ...]:
        """The rows that may be used as measurements. `rows` is only what the tool printed."""
        return () if self.withheld else self.rows

    @property
    def peak(self) -> Row | None:
        """The figure with the highest bus bandwidth."""
        known = (row for row in self.figures if row.busbw is not None)
        return max(known, key=lambda row: row.busbw or 0, default=None)


@dataclass(frozen=True, slots=True)
class Check:
    """One expectation, judged."""

    metric: str  # busbw, algbw, time, wrong, or the name of a gate's measurement
    passed: bool
    message: str  # the whole sentence: what was measured, and what was wanted
    size_bytes: int | None = None
    value: float | None = None
