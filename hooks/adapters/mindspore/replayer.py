"""Calling MindSpore's ops again on the CPU, as a reference."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import mindspore as ms
from mindspore import ops
from mindspore.ops.auto_generate import pyboost_inner_prim

from opscope.hooks.adapters.mindspore import vjp
from opscope.hooks.adapters.mindspore.caller import ADAPTER as CALLER
from opscope.hooks.adapters.mindspore.code_patch import (
    Args,
    Function,
    Kwargs,
    patch_calls,
)
from opscope.hooks.adapters.mindspore.float64_probe import computes_in_float64
from opscope.hooks.adapters.mindspore.formulas import FORMULAS
from opscope.hooks.adapters.mindspore.naming import ADAPTER as NAMING
from opscope.hooks.adapters.mindspore.noise import run_with_noise
from opscope.hooks.adapters.mindspore.runtime import ADAPTER as RUNTIME
from opscope.hooks.adapters.mindspore.tensors import ADAPTER as TENSORS
from opscope.hooks.frameworks.replayer import NO_KERNEL, OPAQUE, RANDOM, NoReference, Replayer, named
from opscope.hooks.ops.arguments import Constant, fill, leaves
from opscope.hooks.ops.call import OpCall, Results
from opscope.hooks.ops.traits import Traits, traits_of
from opscope.hooks.recording.patch import PatchSet, Reversible

IMPRECISE = "float64 kernel computes in float32"

_REMEMBERED = 1024  # Users' references would otherwise be kept for ever.
_REFUSES_FLOAT64 = re.compile("float64|double", re.IGNORECASE)
_WIDER = {
    ms.float16: ms.float64,
    ms.bfloat16: ms.float64,
    ms.float32: ms.float64,
    ms.complex64: ms.complex128,
}
_SPECIAL: dict[str, dict[str, Any]] = {
    # Statistics for the backward, whose meaning differs from device to device.
    "batch_norm": {"ignored": (1, 2, 3, 4)},
    "group_norm": {"ignored": (1, 2)},
    "layer_norm": {"ignored": (1, 2)},
    "rms_norm": {"ignored": (1,)},
}


class MindSporeReplayer(Replayer):
    def __init__(self) -> None:
        self._precise: dict[tuple[Any, ...], bool | None] = {}

    def traits(self, call: OpCall) -> Traits:
        if not call.builtin:
            return Traits()
        name = NAMING.ops.get(call.op, call.op)
        return replace(traits_of(name), drops=False, **_SPECIAL.get(name, {}))

    def resolve(self, call: OpCall) -> Function:
        found = named(call)
        if not isinstance(found, type):
            return found  # type: ignore[no-any-return]
        is_primitive = issubclass(found, ops.Primitive) or found.__module__ == pyboost_inner_prim.__name__
        if found is ops.Custom or not is_primitive:
            raise NoReference(OPAQUE)
        return _as_function(found)

    def replay(self, function: Function, call: OpCall, *, wide: bool, noise: float = 0) -> Results:
        _use_the_cpu()
        run = partial(_run, function, wide=wide)
        try:
            with _REPLAYING, _IN_FLOAT64 if wide else contextlib.nullcontext():
                if noise:
                    return run_with_noise(run, call, noise)
                if wide:
                    self._require_precision(function, call)
                return run(call)
        except (RuntimeError, TypeError) as error:
            if CALLER.lacks_kernel(error) or _REFUSES_FLOAT64.search(str(error)):
                raise NoReference(NO_KERNEL, str(error).strip().partition("\n")[0][:300]) from error
            raise

    def _require_precision(self, function: Function, call: OpCall) -> None:
        traits = self.traits(call)
        # Float32 is enough to judge 16 bits, or a choice among values.
        if traits.moves or traits.ties or {"float16", "bfloat16"}.issuperset(call.output_dtypes):
            return
        modes = (leaf for leaf in leaves(call.template) if isinstance(leaf, str))
        key = (function, call.backward, *modes)
        precise = self._precise.get(key)
        if precise is None:
            if len(self._precise) > _REMEMBERED:
                self._precise.clear()
            precise = self._precise[key] = computes_in_float64(partial(_run, function, wide=True), call)
        if precise is False:
            raise NoReference(IMPRECISE)


@cache
def _as_function(primitive: Function) -> Function:
    return lambda *args, **settings: primitive(**settings)(*args)


@cache
def _use_the_cpu() -> None:
    """A build for Ascend would look for a card. Not on import, since the worker asks for traits too."""
    RUNTIME.bind("cpu", threads=1)


def _run(function: Function, call: OpCall, wide: bool) -> Results:
    def resolve(constant: Constant) -> Any:
        dtype = TENSORS.dtype_of(constant.name)
        return _widened(dtype) if wide else dtype

    def forward(tensors: list[Any]) -> list[Any]:
        if call.backward:  # Autograd refuses to write to a leaf.
            tensors = [tensor * 1 if n in call.changes else tensor for n, tensor in enumerate(tensors)]
        args, kwargs = fill(call.template, [tensors[call.repeats.get(n, n)] for n in positions], resolve)
        result = function(*map(_on_cpu, args), **{name: _on_cpu(value) for name, value in kwargs.items()})
        return [leaf for leaf in leaves(result) if TENSORS.is_tensor(leaf)] or [
            tensors[n] for n in call.changes
        ]

    tensors = [TENSORS.from_numpy(array) for array in call.inputs]
    positions = range(len(tensors))
    if (weights := call.grad_outputs) is None:
        for n in call.changes:  # The optimizers' primitives write to nothing else.
            tensors[n] = ms.Parameter(tensors[n], requires_grad=False)
        outputs = [TENSORS.to_numpy(output) for output in forward(tensors)]
        return Results([*outputs], {n: TENSORS.to_numpy(tensors[n]) for n in call.changes})

    def weigh(position: int, output: Any) -> Any:
        weight = weights[position]
        return None if weight is None else TENSORS.from_numpy(weight).to(output.dtype)

    wanted = [call.requires_grad[n] and n not in call.repeats for n in positions]
    found = vjp.gradients(forward, tensors, wanted, weigh)
    return Results([None if gradient is None else TENSORS.to_numpy(gradient) for gradient in found])


def _on_cpu(value: Any) -> Any:
    return "CPU" if isinstance(value, str) and value.startswith(("Ascend", "GPU")) else value


def _widened(value: Any) -> Any:
    return _WIDER.get(value, value) if isinstance(value, ms.Type) else value


def _cast_wide(cast: Function, args: Args, kwargs: Kwargs) -> Any:
    """Many of MindSpore's composite ops cast to float32 on their way, whatever they were given."""
    return cast(*map(_widened, args), **{name: _widened(value) for name, value in kwargs.items()})


def _refuse_random(call: Function, args: Args, kwargs: Kwargs) -> Any:
    """Old random ops keep a hidden state, and new ones begin by advancing a generator."""
    if args[0].name == "Generator" or args[0].attrs.get("side_effect_hidden"):
        raise NoReference(RANDOM)
    return call(*args, **kwargs)


def _by_formula(formula: Function, _: Function, args: Args, kwargs: Kwargs) -> Any:
    return formula(*args, **kwargs)


def _float64_patches() -> Iterator[Reversible]:
    yield patch_calls(ops.Cast, "__call__", _cast_wide)
    yield patch_calls(ms.Tensor, "to", _cast_wide)
    for (owner, name), formula in FORMULAS.items():
        yield patch_calls(owner, name, partial(_by_formula, formula))


_REPLAYING = PatchSet(lambda: [patch_calls(ops.Primitive, "__call__", _refuse_random)])
_IN_FLOAT64 = PatchSet(_float64_patches)
ADAPTER = MindSporeReplayer()
