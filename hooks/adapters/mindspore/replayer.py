"""Calling MindSpore's ops again on the CPU, as a reference."""

from __future__ import annotations

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import mindspore as ms
from mindspore import ops
from mindspore.ops.auto_generate import pyboost_inner_prim

from opscope.hooks.adapters.mindspore.detours import Detour, Detours, Handler, Synchronous, detour
from opscope.hooks.adapters.mindspore.formulas import FORMULAS
from opscope.hooks.adapters.mindspore.naming import ADAPTER as NAMING
from opscope.hooks.adapters.mindspore.tensors import ADAPTER as TENSORS
from opscope.hooks.adapters.mindspore.trust import computes_in_float64
from opscope.hooks.adapters.mindspore.vjp import forward_and_backward
from opscope.hooks.adapters.replayer import NO_KERNEL, OPAQUE, RANDOM, NoReference, Replayer, named
from opscope.hooks.arguments import Constant, fill, leaves
from opscope.hooks.judge.op_table import Traits, traits_of
from opscope.hooks.op_call import OpCall, Results

IMPRECISE = "float64 kernel is only float32-accurate"

_LACKS_KERNEL = re.compile(r"unregistered|kernelmod|unsupported op|float64|double", re.IGNORECASE)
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
        self._precise: dict[tuple[Any, ...], bool] = {}

    def traits(self, call: OpCall) -> Traits:
        name = NAMING.ops.get(call.op, call.op)
        return replace(traits_of(name), drops=False, **_SPECIAL.get(name, {}))

    def resolve(self, call: OpCall) -> Callable[..., Any]:
        found = named(call)
        if not inspect.isclass(found):
            return found  # type: ignore[no-any-return]
        if found is ops.Custom or not (
            issubclass(found, ops.Primitive) or found in vars(pyboost_inner_prim).values()
        ):
            raise NoReference(OPAQUE)
        return lambda *args, **settings: found(**settings)(*args)

    def replay(self, function: Callable[..., Any], call: OpCall, *, wide: bool, noise: float = 0) -> Results:
        def run(call: OpCall) -> Results:
            return _run(function, call, wide)

        try:
            with _REPLAYING, _IN_FLOAT64 if wide else contextlib.nullcontext():
                if wide and not noise:
                    self._require_precision(run, call)
                return run(call)
        except (RuntimeError, TypeError) as error:
            if _LACKS_KERNEL.search(str(error)):
                raise NoReference(NO_KERNEL, str(error).strip().partition("\n")[0][:300]) from error
            raise

    def _require_precision(self, run: Callable[[OpCall], Results], call: OpCall) -> None:
        if {"float32", "float64", "complex64", "complex128"}.isdisjoint(call.output_dtypes):
            return
        key = (
            call.function,
            call.backward,
            *(leaf for leaf in leaves(call.template) if isinstance(leaf, str)),
        )
        precise = self._precise.get(key)
        if precise is None and (precise := computes_in_float64(run, call)) is not None:
            self._precise[key] = precise
        if precise is False:
            raise NoReference(IMPRECISE)


def _run(function: Callable[..., Any], call: OpCall, wide: bool) -> Results:
    def resolve(constant: Constant) -> Any:
        value = TENSORS.dtype_of(constant.name)
        return _widened(value) if wide else value

    def forward(tensors: list[Any]) -> list[Any]:
        args, kwargs = fill(
            call.template, [tensors[call.repeats.get(n, n)] for n in range(len(tensors))], resolve
        )
        args, kwargs = (
            [_on_cpu(value) for value in args],
            {name: _on_cpu(value) for name, value in kwargs.items()},
        )
        returned = [leaf for leaf in leaves(function(*args, **kwargs)) if TENSORS.is_tensor(leaf)]
        return returned or [tensors[position] for position in call.changes]

    tensors = [TENSORS.from_numpy(array) for array in call.inputs]
    if call.grad_outputs is None:
        for position in call.changes:  # The optimizers' primitives write to nothing else.
            tensors[position] = ms.Parameter(tensors[position], requires_grad=False)
        outputs = [TENSORS.to_numpy(output) for output in forward(tensors)]
        return Results(outputs, {position: TENSORS.to_numpy(tensors[position]) for position in call.changes})

    wanted = [n for n, flag in enumerate(call.requires_grad) if flag and n not in call.repeats]
    weights = call.grad_outputs

    def from_leaves(*sources: Any) -> list[Any]:
        given = {
            n: source * 1 if n in call.changes else source for n, source in zip(wanted, sources, strict=True)
        }
        return forward([given.get(n, tensor) for n, tensor in enumerate(tensors)])

    def weigh(position: int, output: Any) -> Any:
        weight = weights[position]
        return None if weight is None else TENSORS.from_numpy(weight).to(output.dtype)

    _, gradients = forward_and_backward(from_leaves, [tensors[n] for n in wanted], weigh)
    found = dict(zip(wanted, map(TENSORS.to_numpy, gradients), strict=True))
    return Results([found.get(n) for n in range(len(tensors))])


def _on_cpu(value: Any) -> Any:
    return "CPU" if isinstance(value, str) and value.startswith(("Ascend", "GPU")) else value


def _widened(value: Any) -> Any:
    return _WIDER.get(value, value) if isinstance(value, ms.Type) else value


def _cast_wide(cast: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Many of MindSpore's composite ops cast to float32 on their way, whatever they were given."""
    return cast(*map(_widened, args), **{name: _widened(value) for name, value in kwargs.items()})


def _refuse_random(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Old random ops keep a hidden state, and new ones begin by advancing a generator."""
    if args[0].name == "Generator" or args[0].attrs.get("side_effect_hidden"):
        raise NoReference(RANDOM)
    return call(*args, **kwargs)


def _by_formula(formula: Callable[..., Any], _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return formula(*args, **kwargs)


def _float64_detours() -> Iterator[Detour]:
    yield detour(ops.Cast, "__call__", _cast_wide)
    yield detour(ms.Tensor, "to", _cast_wide)
    for (owner, name), formula in FORMULAS.items():
        handler: Handler = functools.partial(_by_formula, formula)
        yield detour(owner, name, handler)


_REPLAYING = Detours(lambda: [Synchronous(), detour(ops.Primitive, "__call__", _refuse_random)])
_IN_FLOAT64 = Detours(_float64_detours)
ADAPTER = MindSporeReplayer()
