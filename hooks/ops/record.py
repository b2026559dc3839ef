"""A record is one op's forward or backward pass. An entry is one of its tensors, as it was then."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from opscope.hooks.ops.arguments import TensorSlot, leaves
from opscope.hooks.ops.input_names import input_names
from opscope.hooks.tensors.layout import memory_order
from opscope.hooks.tensors.summary import Summary

FORWARD = "forward"
BACKWARD = "backward"
NO_STORAGE = "meta"
"""The device of an entry whose tensor has a shape and no memory. Adapters give this name to any such."""
GRADIENT = "gradient"
"""The op and the kind of a record that holds a parameter's gradient as its optimizer saw it."""


class StoredValue(Protocol):
    """A tensor's elements, in memory or in a file. Entries that hold the same elements share one."""

    @property
    def id(self) -> str:
        """A hash of the dtype and the bytes."""

    def read(self) -> NDArray[Any]:
        """The elements, flat and read-only, in the order of `memory_order`."""


SummarySource = Summary | bytes | Callable[[], bytes | None] | None
"""A summary, a packed one, or a function that waits for a device to finish a packed one."""
ValueSource = StoredValue | Callable[[], StoredValue | None] | None
"""Kept elements, or a function that waits for a device to finish copying them."""


def content_id(dtype: str, data: memoryview) -> str:
    """The `id` of the elements whose bytes are `data`."""
    return f"{dtype}-{xxh3_128_hexdigest(data)}"


class Sharding(NamedTuple):
    """How a tensor is spread over a mesh of ranks. Its entry describes this rank's part alone."""

    shape: tuple[int, ...]
    """Of the whole tensor."""
    placements: tuple[str, ...]
    """For each axis of the mesh: `replicate`, `shard(AXIS)`, `strided_shard(AXIS)` or `partial(sum)`."""
    mesh: tuple[int, ...]
    """The mesh's shape."""
    coordinate: tuple[int, ...]
    """This rank's in the mesh. Empty if it is outside."""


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
    sharding: Sharding | None = field(default=None, kw_only=True)
    summary_source: SummarySource = None
    value_source: ValueSource = None
    """These two are for whoever makes entries. Readers use the properties, which wait for a device."""

    @property
    def summary(self) -> Summary | None:
        summary = self.summary_source
        if callable(summary):
            summary = summary()
        if isinstance(summary, bytes):
            summary = self.summary_source = Summary.unpacked(summary)
        return summary

    @property
    def packed_summary(self) -> bytes | None:
        summary = self.summary_source
        if isinstance(summary, Summary):
            return summary.packed()
        return summary() if callable(summary) else summary

    @property
    def value_is_pending(self) -> bool:
        """Whether the elements have yet to be taken from a copy that a device has begun."""
        return callable(self.value_source)

    def stored_value(self) -> StoredValue | None:
        """Where the elements are kept. Waits for a pending copy."""
        stored = self.value_source
        if callable(stored):
            stored = self.value_source = stored()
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
        return stored.id if (stored := self.stored_value()) else None

    @property
    def value(self) -> NDArray[Any] | None:
        """The tensor as a read-only NumPy array, or None if values were not kept."""
        if (stored := self.stored_value()) is None:
            return None
        order = memory_order(self.strides)
        return stored.read().reshape([self.shape[axis] for axis in order]).transpose(np.argsort(order))

    def __repr__(self) -> str:
        text = f"{self.dtype}{list(self.shape)}"
        if summary := self.summary:
            text += "".join(
                f" {name}={getattr(summary, name):.4g}" for name in ("min", "max", "mean", "norm")
            )
            if summary.nan_count:
                text += f" nan={summary.nan_count}"
            if summary.inf_count:
                text += f" inf={summary.inf_count}"
        return f"<{text}>"


class CallDescription(NamedTuple):
    """The fields that a call's forward and backward records share. In `Record` they follow `phase`."""

    step: int
    module: str
    module_type: str
    file: str
    line: int
    framework: str
    function: str
    kind: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    precision: Mapping[str, Any]
    parameters: tuple[str, ...]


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
    """`builtin` (the framework's), `custom` (a user's), `collective`, `compiled`, `module` or `gradient`."""
    args: tuple[Any, ...] = ()
    """With `kwargs`, the call's template: see `opscope.hooks.ops.arguments`."""
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    precision: Mapping[str, Any] = field(default_factory=dict)
    """The settings in force that lower precision: `autocast` (a dtype), `tf32_matmul`, `tf32_conv`..."""
    parameters: tuple[str, ...] = ()
    """The function's names for `args`, where it has them: see `opscope.hooks.ops.input_names`."""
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
    bypassed: bool = False
    """Whether it ran on the host's reference, and not on its tensors' device."""

    @property
    def name(self) -> str:
        return f"{self.op}.{self.number}.{self.phase}"

    @property
    def arguments(self) -> dict[int | str, Any]:
        """The arguments other than tensors, by position or keyword."""
        given: dict[int | str, Any] = dict(enumerate(self.args))
        given.update(self.kwargs.items())
        return {key: value for key, value in given.items() if not _only_tensors(value)}

    @property
    def input_names(self) -> tuple[str, ...]:
        return input_names(self.parameters, (self.args, self.kwargs))

    def __repr__(self) -> str:
        taken, given = (
            (self.inputs, self.outputs) if self.phase == FORWARD else (self.grad_outputs, self.grad_inputs)
        )
        place = f" in {self.module}" if self.module else ""
        return f"<Record {self.name}{place}: {list(taken)} -> {self.error or list(given)}>"


def _only_tensors(template: Any) -> bool:
    return {type(leaf) for leaf in leaves(template)} == {TensorSlot}
