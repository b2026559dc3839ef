"""One call of an op with its values: what is judged, replayed, and written into a repro."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from numpy.typing import NDArray

from opscope.hooks.ops.input_names import input_names
from opscope.hooks.ops.record import BACKWARD, FORWARD

Array = NDArray[Any]


@dataclass(frozen=True, slots=True)
class Results:
    """What a call gave, on the device or in a replay."""

    outputs: list[Array | None] = field(default_factory=list)
    """The forward outputs, or for a backward call one gradient per input. None where there is none."""
    changed: dict[int, Array] = field(default_factory=dict)
    """The inputs that a forward call changed in place, as they were afterwards, by position."""


@dataclass(frozen=True, slots=True)
class OpCall:
    framework: str
    op: str
    function: str
    """The qualified name of the function that was called."""
    template: Any
    """`(args, kwargs)` as the record keeps them, with a slot for each of `inputs`."""
    inputs: list[Array]
    """The forward inputs as they were before the call, with their axes in the same order in memory."""
    requires_grad: list[bool] = field(default_factory=list)
    """For a backward call: which of `inputs` get a gradient."""
    grad_outputs: list[Array | None] | None = None
    """None for a forward call."""
    output_dtypes: list[str] = field(default_factory=list)
    """Those of the forward outputs on the device."""
    precision: Mapping[str, Any] = field(default_factory=dict)
    """The record's precision settings."""
    changes: tuple[int, ...] = ()
    """The positions of the inputs that it writes to. They are the outputs of an op that returns no tensor."""
    repeats: Mapping[int, int] = field(default_factory=dict)
    """For an input that is the very tensor of an earlier position, that position, where its gradient is."""
    strides: Sequence[tuple[int, ...]] = ()
    grad_strides: Sequence[tuple[int, ...] | None] = ()
    """Those of `inputs` and `grad_outputs` on the device, in elements. Empty if they are the arrays' own."""
    offsets: Mapping[int, int] = field(default_factory=dict)
    """For inputs that are set among guard bytes, by position: how many elements of those come first."""
    on_host: tuple[int, ...] = ()
    """The inputs that stay on the host though the call is a device's, such as a scalar."""
    switches: Mapping[str, bool | int] = field(default_factory=dict)
    """The framework's switches, as `Switches.read` gave them. These two are known only under `--explain`."""
    device: str = "cpu"
    """The kind of device that it ran on, such as `cuda`."""
    custom: bool = False
    """Whether it is a user's op, whatever it is called and whatever function it wraps."""
    parameters: tuple[str, ...] = ()
    """As the record's."""

    @property
    def input_names(self) -> tuple[str, ...]:
        return input_names(self.parameters, self.template)

    @property
    def backward(self) -> bool:
        return self.grad_outputs is not None

    @property
    def phase(self) -> str:
        return BACKWARD if self.backward else FORWARD

    @property
    def builtin(self) -> bool:
        return not self.custom and self.function.partition(".")[0] == self.framework

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        """What the template has for a parameter that may be passed either way."""
        args, kwargs = self.template
        return args[position] if position < len(args) else kwargs.get(name, default)

    def mapped(self, change: Callable[[Array], Array]) -> OpCall:
        """This call with `change` applied to every array that goes into it."""
        gradients = self.grad_outputs and [None if g is None else change(g) for g in self.grad_outputs]
        return replace(self, inputs=[change(array) for array in self.inputs], grad_outputs=gradients)
