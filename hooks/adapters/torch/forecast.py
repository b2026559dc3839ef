"""What a call would return and write to, learned without running its kernel on the device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map

from opscope.hooks.ops.arguments import leaves
from opscope.hooks.recording.sink import LiveCall


class Forecast(NamedTuple):
    """Its tensors have the right dtypes, shapes and strides, and no values that matter."""

    function: Callable[..., Any]
    result: Any
    inputs: list[torch.Tensor]
    """As the call left them."""
    written: list[int]
    """The positions of those that autograd saw it write to."""
    device: torch.device | None = None
    """Where the results belong, if their stand-ins are elsewhere."""

    @property
    def returned(self) -> list[torch.Tensor]:
        return tensors_in(self.result)

    def position_of(self, output: torch.Tensor) -> int | None:
        """Of the input that `output` is."""
        return next((n for n, tensor in enumerate(self.inputs) if tensor is output), None)

    def returns_a_view(self, written: Sequence[int]) -> bool:
        shared = {t.untyped_storage()._cdata for n, t in enumerate(self.inputs) if n not in written}
        return any(
            self.position_of(output) not in written and output.untyped_storage()._cdata in shared
            for output in self.returned
        )


def on_fake_tensors(function: Callable[..., Any], live: LiveCall) -> Forecast:
    """Fake tensors obey their device's autocast. It raises if a shape depends on the values."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    def fake(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)

    with FakeTensorMode(allow_fallback_kernels=False, allow_non_fake_inputs=True):
        return _called(function, live, fake, to_host=False)


def on_the_host(function: Callable[..., Any], live: LiveCall) -> Forecast:
    with torch.random.fork_rng([], device_type="cpu"):
        forecast = _called(function, live, lambda tensor: tensor.detach().to("cpu", copy=True), to_host=True)
    return forecast._replace(device=device_of(live))


def device_of(live: LiveCall) -> torch.device:
    if (named := live.kwargs.get("device")) is not None:
        return torch.device(named)
    return next((tensor.device for tensor in live.inputs if not tensor.is_cpu), torch.device("cpu"))


def call_with(function: Callable[..., Any], live: LiveCall, inputs: Sequence[Any], to_host: bool) -> Any:
    """Calls `function` with the call's arguments, and `inputs` in place of its tensors."""
    others = dict(zip(map(id, live.inputs), inputs, strict=True))

    def changed(value: Any) -> Any:
        return (
            torch.device("cpu")
            if to_host and isinstance(value, torch.device)
            else others.get(id(value), value)
        )

    args, kwargs = tree_map(
        changed, (live.args, live.kwargs), is_leaf=lambda value: type(value) is torch.Size
    )
    if to_host and kwargs.get("device") is not None:
        kwargs["device"] = "cpu"
    return function(*args, **kwargs)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def _called(
    function: Callable[..., Any], live: LiveCall, like: Callable[[torch.Tensor], torch.Tensor], to_host: bool
) -> Forecast:
    with contextlib.ExitStack() as stack:
        # A checkpointed region would count the tensors that this call saves as its own.
        stack.enter_context(
            torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved)
        )
        wants_gradients = torch.is_grad_enabled()
        stack.enter_context(torch.inference_mode(False))  # Only there are writes counted.
        stack.enter_context(torch.set_grad_enabled(wants_gradients))
        made = {
            id(t): like(t).requires_grad_().clone() if t.requires_grad else like(t) for t in live.inputs
        }  # A clone is no leaf, so it may be written to.
        inputs = [made[id(tensor)] for tensor in live.inputs]
        versions = [tensor._version for tensor in inputs]
        result = call_with(function, live, inputs, to_host)
    return Forecast(function, result, inputs, [n for n, t in enumerate(inputs) if t._version != versions[n]])
