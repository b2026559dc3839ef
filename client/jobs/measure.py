"""`Client.measure`, and the `Timing` that it returns."""

from __future__ import annotations

import html
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from opscope.client.future import RequestFuture
from opscope.client.request import Request
from opscope.hooks.printable import printable

_MIN_TIME = 0.2
_LARGE_SPREAD = 0.1
_OPS_SHOWN = 20
_OP_HEADINGS = ("share", "time", "calls", "op", "phase", "slowest in")
_NUMBER_COLUMNS = 3


class OpTime(NamedTuple):
    """What all the calls of one op took in one run of the target."""

    op: str
    phase: str
    calls: int
    seconds: float
    module: str
    """With `file` and `line`, where its slowest call was made."""
    file: str
    line: int


@dataclass(frozen=True, repr=False)
class Timing:
    """How long a call takes. Times are seconds per call.

    timing = client.measure("torch.matmul", args=(a, b))
    print(timing.median, timing.iqr)
    """

    samples: tuple[float, ...]
    """In the order in which they were taken, with none left out."""
    calls_per_sample: int
    first_call: float
    warmups: int
    """The calls that were timed and dropped before the samples."""
    settled: bool
    """False if the call was still getting faster at the end."""
    clock: str
    """`device` or `host`."""
    restored: bool
    """Whether the call changes its inputs, which were then put back before each repeat."""
    device: str = ""
    peak_memory: int | None = None
    """The most bytes that a call held on the device beyond its inputs. None if the framework can't tell."""
    ops: tuple[OpTime, ...] = ()
    """With `by_op`, the slowest first."""
    output: Any = field(default=None, compare=False)
    """With `output`, what the first call returned."""

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def iqr(self) -> float:
        """The width of the middle half of the samples."""
        if len(self.samples) < 2:
            return 0.0
        low, _, high = statistics.quantiles(self.samples, method="inclusive")
        return high - low

    @property
    def warnings(self) -> list[str]:
        """Reasons not to trust the median."""
        found = []
        if self.iqr > _LARGE_SPREAD * self.median > 0:
            found.append(
                f"the spread is large: the IQR is {self.iqr / self.median:.0%} of the median. "
                "Something else may be using the host or the device, or the calls do different work."
            )
        if not self.settled:
            found.append("the calls were still getting faster at the end. Measure for longer.")
        return found

    def __repr__(self) -> str:
        lines = [self._headline(), *(f"  {line}" for line in self._details())]
        if rows := self._op_rows():
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            aligns = [str.rjust if column < _NUMBER_COLUMNS else str.ljust for column in range(len(widths))]
            lines.append("")
            lines += ["  ".join(map(lambda f, *cell: f(*cell), aligns, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, *(f"warning: {warning}" for warning in self.warnings)])

    def _repr_html_(self) -> str:
        lines = [*self._details(), *(f"Warning: {warning}" for warning in self.warnings)]
        text = "<br>".join([f"<b>{html.escape(self._headline())}</b>", *map(html.escape, lines)])
        rows = [
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
            for number, row in enumerate(self._op_rows())
            for tag in ["td" if number else "th"]
        ]
        table = f"<table><tr>{'</tr><tr>'.join(rows)}</tr></table>" if rows else ""
        return f"<p>{text}</p>{table}"

    def _headline(self) -> str:
        return f"median {duration(self.median)}, IQR {duration(self.iqr)} on {printable(self.device)}"

    def _details(self) -> list[str]:
        blocks = f" of {self.calls_per_sample} calls" if self.calls_per_sample > 1 else ""
        memory = "unknown" if self.peak_memory is None else _size(self.peak_memory)
        return [
            f"{len(self.samples)} samples{blocks} on the {self.clock}'s clock, "
            f"from {duration(min(self.samples))} to {duration(max(self.samples))}",
            f"first call {duration(self.first_call)}, then {self.warmups} to warm up",
            f"peak memory {memory}",
            *(["the call changes its inputs, which were restored between repeats"] if self.restored else []),
        ]

    def _op_rows(self) -> list[tuple[str, ...]]:
        if not self.ops:
            return []
        shown, rest = list(self.ops[:_OPS_SHOWN]), self.ops[_OPS_SHOWN:]
        if rest:
            calls, seconds = sum(op.calls for op in rest), sum(op.seconds for op in rest)
            shown.append(OpTime(f"({len(rest)} more)", "", calls, seconds, "", "", 0))
        total = sum(op.seconds for op in self.ops) or math.inf
        rows = [
            (f"{op.seconds / total:.1%}", duration(op.seconds), str(op.calls), op.op, op.phase, _place(op))
            for op in shown
        ]
        return [_OP_HEADINGS, *(tuple(map(printable, row)) for row in rows)]


def measure(
    send: Callable[[Request], RequestFuture],
    request: Request,
    *,
    repeats: int | None,
    min_time: float | None,
    output: bool,
    by_op: bool,
) -> Timing:
    if repeats is not None and min_time is not None:
        raise ValueError("repeats and min_time each decide the number of samples: give only one of them")
    if repeats is not None and not (isinstance(repeats, int) and repeats >= 1):
        raise ValueError(f"repeats must be a whole number from 1 up, not {repeats!r}")
    if min_time is not None and not 0 <= min_time < math.inf:
        raise ValueError(f"min_time must be a number of seconds, not {min_time!r}")
    seconds = _MIN_TIME if min_time is None else min_time
    settings = {"repeats": repeats, "min_time": seconds, "output": output, "by_op": by_op}
    outputs: list[Any] = [None]
    future = send(replace(request, settings=settings, on_event=outputs.append))
    fields = future.result()
    ops = tuple(OpTime(*op) for op in fields.pop("ops", ()))
    return Timing(**fields, device=future.info.device if future.info else "", ops=ops, output=outputs[-1])


def duration(seconds: float) -> str:
    """Three significant digits, in the unit that suits."""
    for unit, scale in (("ns", 1e9), ("us", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s" if seconds < 999.5 else f"{seconds:.0f} s"


def _size(count: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} bytes"


def _place(op: OpTime) -> str:
    source = f"{op.file.rpartition('/')[2]}:{op.line}" if op.file else ""
    return f"{op.module} ({source})" if op.module and source else op.module or source
