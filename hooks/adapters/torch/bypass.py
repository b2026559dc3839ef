"""Runs one of PyTorch's calls, forward and backward, in the reference process. The device need only copy."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from opscope.hooks.adapters.torch import forecast as forecasts
from opscope.hooks.adapters.torch.forecast import Forecast, call_with, device_of, tensors_in
from opscope.hooks.adapters.torch.tensors import ADAPTER as TENSORS
from opscope.hooks.adapters.torch.tensors import STOCK_TYPES, name_of_constant
from opscope.hooks.auditing.accuracy.precision import as_autocast
from opscope.hooks.auditing.record_check import call_of
from opscope.hooks.auditing.reference.process import REFERENCE
from opscope.hooks.frameworks.opinions import Opinions
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.replayer import RANDOM, NoReference, Replayer
from opscope.hooks.ops.call import Array, OpCall, Results
from opscope.hooks.ops.record import Record
from opscope.hooks.ops.traits import plain_name
from opscope.hooks.recording.bypass import HostCalls, NotBypassed, StandIn
from opscope.hooks.recording.sink import LiveCall

_NO_REFERENCE = (
    "it is a custom op with no reference. Give one to wrap_primitive, or to an audit with --reference"
)
_DEFINED_BY_THE_DTYPE = ("nan_to_num", "nextafter")
"""In float64 they would give that dtype's largest value, or its next one."""

_Tensors = list[torch.Tensor]


class TorchHostCalls(HostCalls):
    def stand_in(self, record: Record, live: LiveCall, written: Sequence[Any]) -> StandIn | None:
        REFERENCE.warm_up()
        live = live._replace(reference=live.reference or _shipped_reference(record, live))
        if record.kind == "custom" and live.reference is None:
            raise NotBypassed(_NO_REFERENCE)
        inputs = [_values_of(tensor) for tensor in live.inputs]
        forecast = _forecast(record, live)
        changes = tuple(
            position
            for position, tensor in enumerate(live.inputs)
            if position in forecast.written or any(tensor is each for each in written)
            if position not in record.repeats
        )
        if not (forecast.returned or changes):
            return None
        if forecast.returns_a_view(
            [*changes, *(n for n, first in record.repeats.items() if first in changes)]
        ):
            raise NotBypassed("it returns its input or a view of it, and computes nothing")
        return _HostCall(replace(call_of(record), inputs=inputs, changes=changes), live, forecast).stand_in()


class _HostCall:
    def __init__(self, call: OpCall, live: LiveCall, forecast: Forecast) -> None:
        self._live, self._forecast = live, forecast
        self._outputs = forecast.returned or [forecast.inputs[position] for position in call.changes]
        self._dtypes = [self._dtype_of(output, call) for output in self._outputs]
        call = replace(call, output_dtypes=[*map(name_of_constant, self._dtypes)])
        self._call = as_autocast(call, adapter("torch", Replayer).traits(call))

    def stand_in(self) -> StandIn:
        # A comparison rounds its threshold to the inputs' dtype.
        rounds = any(dtype.is_floating_point or dtype.is_complex for dtype in self._dtypes)
        wide = bool(self._live.reference) or (
            rounds and plain_name(self._call.op) not in _DEFINED_BY_THE_DTYPE
        )
        try:
            results = REFERENCE.replay(self._call, self._live.reference, wide=wide)
        except NoReference as error:
            reason = "it draws random numbers" if error.reason == RANDOM else error.reason
            if self._live.reference or device_of(self._live).type == "cpu":
                raise NotBypassed(": ".join(filter(None, (reason, error.detail)))) from None
            return StandIn(self._by_host_kernel, f"ran on the host's own kernel, not in float64: {reason}")
        shapes = [None if output is None else output.shape for output in results.outputs]
        if shapes != [tuple(output.shape) for output in self._outputs]:
            raise NotBypassed("its reference gives other shapes than it does")
        return StandIn(partial(self._by_reference, results))

    def _by_reference(self, results: Results, /, *_: Any, **__: Any) -> Any:
        positions = [n for n in range(len(self._live.inputs)) if n not in self._call.repeats]
        inputs = [self._live.inputs[position] for position in positions]

        def forward() -> _Tensors:
            return self._placed([TENSORS.from_numpy(each) for each in results.outputs if each is not None])

        # It must not hold this object, whose tensors would live as long as the graph.
        backward = partial(_gradients, self._call, self._live.reference, positions)
        differentiable = [output.requires_grad for output in self._outputs]
        outputs = _Replayed.apply(forward, backward, differentiable, *inputs)  # type: ignore[no-untyped-call]
        return self._deliver([*outputs], {n: TENSORS.from_numpy(a) for n, a in results.changed.items()})

    def _by_host_kernel(self, *_: Any, **__: Any) -> Any:
        """Autograd follows the copies, so the backward pass is on the host too."""
        live, call = self._live, self._call
        copies = [tensor.to("cpu", copy=True) for tensor in live.inputs]
        inputs = [copies[call.repeats.get(position, position)] for position in range(len(copies))]
        returned = tensors_in(call_with(live.function, live, inputs, to_host=True))
        changed = {position: inputs[position] for position in call.changes}
        return self._deliver(self._placed(returned or [*changed.values()]), changed)

    def _placed(self, values: _Tensors) -> _Tensors:
        """Rounded and laid out on the host, and then copied."""
        placed = []
        for value, like, dtype in zip(values, self._outputs, self._dtypes, strict=True):
            strides = torch.empty(0, device="meta").new_empty_strided(like.shape, like.stride())
            rounded = torch.empty_like(strides, dtype=dtype, device="cpu").copy_(value)
            placed.append(rounded.to(self._forecast.device or like.device))
        return placed

    def _deliver(self, outputs: _Tensors, changed: dict[int, torch.Tensor]) -> Any:
        """Writes to the inputs that the op changes, and gives its result in the op's own form."""
        real = {}
        for like, output in zip(self._outputs, outputs, strict=True):
            position = self._forecast.position_of(like)
            if position is not None:
                changed.pop(position, None)
                output = _written(self._live.inputs[position], output)
            real[id(like)] = output
        with torch.no_grad():  # What is left is state, such as running statistics.
            for position, value in changed.items():
                tensor = self._live.inputs[position]
                _written(tensor, value.to(tensor.dtype))
        return tree_map_only(torch.Tensor, lambda like: real[id(like)], self._forecast.result)

    def _dtype_of(self, output: torch.Tensor, call: OpCall) -> torch.dtype:
        """A plain reference may work in a wider dtype than its kernel gives."""
        given = [tensor.dtype for tensor in self._live.inputs if tensor.is_floating_point()]
        is_lowered = name_of_constant(output.dtype) == call.precision.get("autocast")
        is_foreign = given and output.is_floating_point() and output.dtype not in given and not is_lowered
        return given[0] if is_foreign and self._forecast.function is self._live.reference else output.dtype


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, forward: Callable[[], _Tensors], backward: Any, differentiable: list[bool], *inputs: Any
    ) -> tuple[torch.Tensor, ...]:
        ctx.gradients, ctx.places = backward, [(tensor.dtype, tensor.device) for tensor in inputs]
        ctx.set_materialize_grads(False)
        outputs = forward()
        ctx.mark_non_differentiable(*(t for t, has in zip(outputs, differentiable, strict=True) if not has))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> tuple[torch.Tensor | None, ...]:
        found = ctx.gradients(ctx.needs_input_grad[3:], grad_outputs)
        gradients = (
            None if gradient is None else TENSORS.from_numpy(gradient).to(dtype).to(device)
            for gradient, (dtype, device) in zip(found, ctx.places, strict=True)
        )
        return None, None, None, *gradients


def _gradients(
    call: OpCall,
    reference: Callable[..., Any] | None,
    positions: list[int],
    needed: Sequence[bool],
    grad_outputs: Sequence[torch.Tensor | None],
) -> list[Array | None]:
    """Those of the inputs at `positions`."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"the gradient of a bypassed {call.op} cannot be differentiated (create_graph=True)"
        )
    wanted = dict(zip(positions, needed, strict=True))
    call = replace(
        call,
        requires_grad=[wanted.get(position, False) for position in range(len(call.inputs))],
        grad_outputs=[None if each is None else TENSORS.to_numpy(each) for each in grad_outputs],
    )
    try:
        gradients = REFERENCE.replay(call, reference).outputs
    except NoReference as error:
        raise RuntimeError(
            f"the backward of a bypassed {call.op} failed: {error.reason}: {error.detail}"
        ) from None
    return [gradients[position] for position in positions]


def _written(tensor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    if tensor.shape != value.shape:  # It was given as `out=`.
        tensor.resize_(value.shape)
    return tensor.copy_(value)


def _values_of(tensor: Any) -> Array:
    """A copy, which the backward pass can use whatever is written to the tensor."""
    if type(tensor) in STOCK_TYPES and not torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        with contextlib.suppress(ValueError, NotImplementedError):
            return TENSORS.copy_to_numpy(tensor)
    raise NotBypassed("an input is not a plain, dense tensor")


def _forecast(record: Record, live: LiveCall) -> Forecast:
    """A hand-written kernel is never given fake tensors, whose memory it might use."""
    is_registered = record.kind == "builtin" or record.function.startswith("torch.ops.")
    for function in filter(None, (live.function if is_registered else None, live.reference)):
        with contextlib.suppress(Exception):
            return forecasts.on_fake_tensors(function, live)
    try:
        return forecasts.on_the_host(live.reference or live.function, live)
    except Exception as error:
        raise NotBypassed(
            f"on the host it raises {type(error).__name__}: {error}".partition("\n")[0]
        ) from None


def _shipped_reference(record: Record, live: LiveCall) -> Callable[..., Any] | None:
    """Only one that gives all of the op's outputs will do."""
    shipped = adapter("torch", Opinions).shipped_reference(record, live) if record.kind == "custom" else None
    return shipped.function if shipped and shipped.outputs is None else None


ADAPTER = TorchHostCalls()
