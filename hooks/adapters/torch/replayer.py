"""Calling PyTorch's ops again: on the CPU as a reference, or on the device without dropout."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from opscope.hooks.adapters.torch.axes import axes_of
from opscope.hooks.adapters.torch.replay_modes import NOISE_SOURCE, Float32Products, Noise, WithoutProducts
from opscope.hooks.adapters.torch.tensors import ADAPTER as TENSORS
from opscope.hooks.frameworks.replayer import NO_KERNEL, OPAQUE, RANDOM, NoReference, Replayer, named
from opscope.hooks.ops.arguments import Constant, Opaque, TensorSlot, fill, leaves
from opscope.hooks.ops.blocks import Axes
from opscope.hooks.ops.call import OpCall, Results
from opscope.hooks.ops.traits import Traits, traits_of

NO_DROPOUT = 1e-30
"""A probability that drops nothing. With an exact 0, PyTorch would choose another kernel."""

_NARROWING = (torch.Tensor.half, torch.Tensor.bfloat16, torch.Tensor.float)
_TRANSFERS = frozenset(f"torch.Tensor.{name}" for name in ("cuda", "npu", "mlu", "xpu", "pin_memory"))
_ALWAYS_FLOAT32 = ("grad_scale", "found_inf")  # What a gradient scaler gives a fused optimizer.
_FSDP = "torch.ops.fsdp."  # Its copies into and out of the buffers of collectives.
_NAMESPACES = ("torch.ops.aten.", "torch.ops.prims.")


class TorchReplayer(Replayer):
    def traits(self, call: OpCall) -> Traits:
        if call.function.startswith(_FSDP):
            return Traits(moves=True)
        if call.function.startswith("torch.ops.") and not call.function.startswith(_NAMESPACES):
            return Traits()
        return super().traits(call)

    def resolve(self, call: OpCall) -> Callable[..., Any]:
        if call.function in _TRANSFERS:
            return lambda tensor, *_, **__: tensor.clone()
        if any(
            isinstance(leaf, Opaque) and leaf.type_name.endswith("Generator")
            for leaf in leaves(call.template)
        ):
            raise NoReference(RANDOM)
        if call.function.startswith(_FSDP):
            importlib.import_module("torch.distributed.fsdp")
        found = named(call)
        if inspect.isclass(found) and issubclass(found, torch.autograd.Function):
            raise NoReference(OPAQUE)
        function: Callable[..., Any] = (
            found if callable(found) else operator.attrgetter(call.function.split(".")[-1])
        )
        return function

    def replay(self, function: Callable[..., Any], call: OpCall, *, wide: bool, noise: float = 0) -> Results:
        if wide and function in _NARROWING:
            function = torch.Tensor.double
        if wide and function is getattr(torch, "_grouped_mm", None):
            function = _grouped_mm
        if _dropout(call) == NO_DROPOUT:
            call = _with_dropout(call, 0.0)
        default = next(
            (name for name in call.output_dtypes if name in ("float16", "bfloat16", "float64")), "float32"
        )
        torch.set_default_dtype(TENSORS.dtype_of("float64" if wide else default))
        if not noise:
            NOISE_SOURCE.manual_seed(0)  # So the noisy replays that follow are the same each time.
        before = torch.get_rng_state()
        try:
            with Noise(noise, "float16" in call.output_dtypes) if noise else contextlib.nullcontext():
                results = _run(function, call, "cpu", wide)
        finally:
            torch.set_default_dtype(torch.float32)
        if not torch.equal(before, torch.get_rng_state()):
            raise NoReference(RANDOM)
        return results

    @contextlib.contextmanager
    def on_one_thread(self) -> Iterator[None]:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def with_float32_products(self) -> Float32Products:
        return Float32Products()

    def axes(self, call: OpCall) -> Axes | None:
        return axes_of(call, self.traits(call))

    def without_dropout(self, call: OpCall) -> OpCall | None:
        return _with_dropout(call, NO_DROPOUT) if _dropout(call) else None

    def rerun(self, call: OpCall, device: str) -> Results:
        with as_recorded(call, torch.device(device)):
            return _run(self.resolve(call), call, device, wide=False)


def _run(function: Callable[..., Any], call: OpCall, device: str, wide: bool) -> Results:
    # An empty `out=` tensor has to grow, which NumPy's memory cannot.
    sources = [TENSORS.from_numpy(array).to(device, copy=not array.size) for array in call.inputs]
    if call.grad_outputs is None:
        with torch.no_grad():
            outputs, changed = _forward(function, call, sources, device, wide)
        arrays = {position: TENSORS.to_numpy(tensor) for position, tensor in changed.items()}
        return Results([TENSORS.to_numpy(output) for output in outputs], arrays)

    asked = {n: sources[n].requires_grad_() for n, wanted in enumerate(call.requires_grad) if wanted}
    # A user's reference may do more with the product.
    idle = (
        wide
        and traits_of(call.op).multiplies
        and (inspect.isbuiltin(function) or inspect.ismethoddescriptor(function))
    )
    with torch.enable_grad():
        # Autograd refuses to write to a leaf.
        tensors = [source.clone() if n in call.changes else source for n, source in enumerate(sources)]
        with WithoutProducts() if idle else contextlib.nullcontext():
            outputs, _ = _forward(function, call, tensors, device, wide)
        weights = [
            None if gradient is None else TENSORS.from_numpy(gradient).to(device, output.dtype)
            for output, gradient in zip(outputs, call.grad_outputs, strict=True)
        ]
        end = _Weighed.apply(weights, *outputs)  # type: ignore[no-untyped-call]
    found = (
        torch.autograd.grad(end, [*asked.values()], allow_unused=True) if asked and end.requires_grad else ()
    )
    gradients = {
        n: TENSORS.to_numpy(g.to_dense()) for n, g in zip(asked, found, strict=False) if g is not None
    }
    return Results([gradients.get(position) for position in range(len(sources))])


def _forward(
    function: Callable[..., Any], call: OpCall, tensors: list[torch.Tensor], device: str, wide: bool
) -> tuple[list[torch.Tensor], dict[int, torch.Tensor]]:
    """The outputs, and the inputs that the call changes."""

    def resolve(constant: Constant) -> Any:
        if constant.kind == "device":
            return torch.device(device)
        value = getattr(torch, constant.name.removeprefix("torch."))
        if wide and isinstance(value, torch.dtype) and (value.is_floating_point or value.is_complex):
            return torch.complex128 if value.is_complex else torch.float64
        return value

    tensors = [tensors[call.repeats.get(position, position)] for position in range(len(tensors))]
    args, kwargs = fill(call.template, _without_aliases(call, tensors), resolve)
    if kwargs.get("device") is not None:
        kwargs["device"] = device
    if function is torch.Tensor.to and len(args) > 1 and isinstance(args[1], str | int):
        args = args[0], device, *args[2:]
    kwargs.pop("pin_memory", None)
    if call.function == "torch.nn.functional.linear_cross_entropy":
        kwargs.pop("options", None)  # They only say in which chunks it works.
    for name in _ALWAYS_FLOAT32:
        if isinstance(kwargs.get(name), torch.Tensor):
            kwargs[name] = kwargs[name].float()
    returned = [leaf for leaf in leaves(function(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]
    changed = {position: tensors[position] for position in call.changes}
    return returned or list(changed.values()), changed


def _without_aliases(call: OpCall, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Gives an operand that is also the destination a copy, or the replay would overwrite it as it reads."""
    args, kwargs = call.template
    destination = kwargs.get("out") or (args[0] if args else None)
    if not (call.builtin and call.repeats and call.changes):
        return tensors
    written = {slot.index for slot in leaves(destination) if isinstance(slot, TensorSlot)}
    aliases = {id(tensors[position]) for position in written} & {id(tensors[n]) for n in call.changes}
    return [t.clone() if id(t) in aliases and n not in written else t for n, t in enumerate(tensors)]


def _grouped_mm(
    rows: torch.Tensor, experts: torch.Tensor, offs: torch.Tensor | None = None, bias: Any = None, **_: Any
) -> torch.Tensor:
    """A mixture of experts' product, which PyTorch has no float64 kernel for."""
    if offs is None or bias is not None or (rows.ndim, experts.ndim) != (2, 3) or offs[-1] != len(rows):
        raise NoReference(NO_KERNEL)
    groups = rows.tensor_split(offs[:-1].tolist())
    return torch.cat([group @ expert for group, expert in zip(groups, experts, strict=True)])


class _Weighed(torch.autograd.Function):
    """A scalar whose backward sends given gradients. Passing them to `grad` would import SymPy, slowly."""

    @staticmethod
    def forward(ctx: Any, weights: list[torch.Tensor | None], *outputs: torch.Tensor) -> torch.Tensor:
        ctx.weights = weights
        return torch.zeros((), device=outputs[0].device)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[torch.Tensor | None, ...]:
        return None, *ctx.weights


def _dropout_place(call: OpCall) -> tuple[int, str] | None:
    """The position and the name of the call's dropout probability."""
    if not ADAPTER.traits(call).drops:
        return None
    if traits_of(call.op).attends:
        return 4, "dropout_p"
    return next(
        ((n, "dropout") for n, given in enumerate(call.template[0]) if isinstance(given, float)), None
    )


def _dropout(call: OpCall) -> Any:
    place = _dropout_place(call)
    return call.argument(*place) if place else None


def _with_dropout(call: OpCall, probability: float) -> OpCall:
    place = _dropout_place(call)
    assert place
    (position, name), (args, kwargs) = place, call.template
    if position < len(args):
        return replace(call, template=((*args[:position], probability, *args[position + 1 :]), kwargs))
    return replace(call, template=(args, {**kwargs, name: probability}))


@contextlib.contextmanager
def as_recorded(call: OpCall, device: torch.device) -> Iterator[None]:
    """The recorded call's autocast, and nothing else of the program's state. The random state is put back."""
    lowered = call.precision.get("autocast")
    devices = [device] if hasattr(torch.get_device_module(device), "get_rng_state") else []
    with (
        torch.inference_mode(False),
        torch.random.fork_rng(devices, device_type=device.type),
        torch.autocast(device.type, TENSORS.dtype_of(lowered), True, False)
        if lowered
        else torch._C._DisableAutocast(),
        # A checkpointed region would count the tensors that the rerun saves as its own.
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved),
    ):
        yield


ADAPTER = TorchReplayer()
