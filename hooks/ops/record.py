"""A record is one op's forward or backward pass. An entry is one of its tensors, as it was at that moment."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from opscope.hooks.ops.arguments import TensorSlot, leaves

FORWARD = "forward"
BACKWARD = "backward"

PROJECTIONS = 8
PACKED_SUMMARY = struct.Struct(f"<4d2Q{PROJECTIONS}d")
"""A summary as compiled code gives it, and as a trace file holds it."""


class Summary(NamedTuple):
    """Statistics of a tensor's finite elements. With none, `min`, `max` and `mean` are NaN."""

    min: float
    max: float
    mean: float
    norm: float
    nan_count: int
    inf_count: int
    sketch: Sequence[float]
    """Fixed random projections of the elements in row-major order, whatever their dtype and layout.

    The Euclidean distance between two sketches estimates the one between their tensors.
    """

    @classmethod
    def unpacked(cls, packed: bytes) -> Summary:
        figures = PACKED_SUMMARY.unpack(packed)
        return cls._make((*figures[:6], figures[6:]))

    def packed(self) -> bytes:
        return PACKED_SUMMARY.pack(*self[:6], *self.sketch)


class Stored(Protocol):
    """A tensor's elements, in memory or in a file. Entries that hold the same elements share one."""

    @property
    def id(self) -> str:
        """A hash of the dtype and the bytes."""

    def read(self) -> NDArray[Any]:
        """The elements, flat and read-only, in the order of `memory_order`."""


def content_id(dtype: str, data: memoryview) -> str:
    """The `id` of the elements whose bytes are `data`."""
    return f"{dtype}-{xxh3_128_hexdigest(data)}"


def memory_order(strides: Sequence[int]) -> list[int]:
    """The axes from the slowest to the fastest in memory."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


@dataclass(slots=True, eq=False, repr=False)
class TensorEntry:
    """One tensor of a record. Its statistics are None if it could not be read, as on the meta device."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    dtype: str
    """As NumPy and ml_dtypes name it: `float32`, `bfloat16`, `bool`."""
    device: str
    requires_grad: bool = False
    producer: str | None = None
    """The name of the record that made it. For a gradient that is a sum, of the last one to add to it."""
    producer_ids: tuple[int, ...] = ()
    """The `id` of that record, and of each other one that added to a gradient."""
    _summary: Summary | bytes | Callable[[], bytes | None] | None = None
    """Packed until someone asks for it. This and the next are functions while on their way from a device."""
    _stored: Stored | Callable[[], Stored | None] | None = None

    @property
    def summary(self) -> Summary | None:
        summary = self._summary
        if callable(summary):
            summary = summary()
        if isinstance(summary, bytes):
            summary = self._summary = Summary.unpacked(summary)
        return summary

    def _packed_summary(self) -> bytes | None:
        summary = self._summary
        if isinstance(summary, Summary):
            return summary.packed()
        return summary() if callable(summary) else summary

    def _arrived(self) -> Stored | None:
        stored = self._stored
        if callable(stored):
            stored = self._stored = stored()
        return stored

    @property
    def min(self) -> float | None:
        return summary.min if (summary := self.summary) else None

    @property
    def max(self) -> float | None:
        return summary.max if (summary := self.summary) else None

    @property
    def mean(self) -> float | None:
        return summary.mean if (summary := self.summary) else None

    @property
    def norm(self) -> float | None:
        return summary.norm if (summary := self.summary) else None

    @property
    def nan_count(self) -> int | None:
        return summary.nan_count if (summary := self.summary) else None

    @property
    def inf_count(self) -> int | None:
        return summary.inf_count if (summary := self.summary) else None

    @property
    def content_id(self) -> str | None:
        """The same for entries whose kept elements are the same bytes, as a tensor and its transpose are."""
        return stored.id if (stored := self._arrived()) else None

    @property
    def value(self) -> NDArray[Any] | None:
        """The tensor as a read-only NumPy array, or None if values were not kept."""
        if (stored := self._arrived()) is None:
            return None
        order = memory_order(self.strides)
        return stored.read().reshape([self.shape[axis] for axis in order]).transpose(np.argsort(order))

    def __repr__(self) -> str:
        text = f"{self.dtype}{list(self.shape)}"
        if summary := self.summary:
            text += "".join(
                f" {name}={getattr(summary, name):.4g}" for name in ("min", "max", "mean", "norm")
            )
            text += f" nan={summary.nan_count}" * bool(summary.nan_count)
            text += f" inf={summary.inf_count}" * bool(summary.inf_count)
        return f"<{text}>"


@dataclass(slots=True, eq=False, repr=False)
class Record:
    """One op's forward or backward pass. A backward record describes its call as the forward one does."""

    id: int
    """Unique in the trace. Names repeat from step to step."""
    op: str
    number: int
    """How many calls of `op` came before this one in its step."""
    phase: str
    step: int = 0
    module: str = ""
    """The innermost module's path. Empty for the root module, and outside any."""
    module_type: str = ""
    file: str = ""
    line: int = 0
    framework: str = ""
    function: str = ""
    """The qualified name of what was called, such as `torch.Tensor.__rsub__` for the op `sub`."""
    kind: str = "builtin"
    """`builtin` (the framework's own), `custom` (a user's op), `collective` or `module`."""
    args: tuple[Any, ...] = ()
    """With `kwargs`, the call's template: see `opscope.hooks.ops.arguments`."""
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    precision: Mapping[str, Any] = field(default_factory=dict)
    """The settings in force that lower precision: `autocast` (a dtype), `tf32_matmul`, `tf32_conv`..."""
    inputs: Sequence[TensorEntry] = ()
    """As they were before the call."""
    outputs: Sequence[TensorEntry] = ()
    """The tensors returned. For an op that returns none, the inputs that it changed."""
    changed: Mapping[int, TensorEntry] = field(default_factory=dict)
    """The inputs that the call wrote to, by position, as it left them."""
    repeats: Mapping[int, int] = field(default_factory=dict)
    """For an input that is the same tensor as an earlier one, its position and the earlier one's.

    A backward record lists only those whose gradients cannot be told apart. The first then holds the sum.
    """
    grad_outputs: Sequence[TensorEntry | None] = ()
    grad_inputs: Sequence[TensorEntry | None] = ()
    """This op's own share of each input's gradient."""
    forward_id: int | None = None
    """In a backward record, its forward record's `id`."""
    differentiable: bool = False
    """In a forward record, whether a backward record may follow."""
    recomputed: bool = False
    """Whether the call was made during a backward pass, as activation checkpointing does."""
    error: str | None = None
    """The exception's type and message, if the op raised."""
    caveat: str | None = None
    """Why its tensors are not known to be exactly this op's own, if they are not."""

    @property
    def name(self) -> str:
        return f"{self.op}.{self.number}.{self.phase}"

    @property
    def arguments(self) -> dict[int | str, Any]:
        """The arguments other than tensors, by position or keyword."""
        given: dict[int | str, Any] = dict(enumerate(self.args))
        given.update(self.kwargs.items())
        return {key: value for key, value in given.items() if not _only_tensors(value)}

    def __repr__(self) -> str:
        taken, given = (
            (self.inputs, self.outputs) if self.phase == FORWARD else (self.grad_outputs, self.grad_inputs)
        )
        place = f" in {self.module}" if self.module else ""
        return f"<Record {self.name}{place}: {list(taken)} -> {self.error or list(given)}>"


def _only_tensors(template: Any) -> bool:
    return {type(leaf) for leaf in leaves(template)} == {TensorSlot}
