"""Calling MindSpore's functions from a case table."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import mindspore as ms
from mindspore.ops.auto_generate import as_strided_op

from opscope.hooks.adapters.caller import Caller, NoBackward
from opscope.hooks.adapters.mindspore.tensors import DTYPES
from opscope.hooks.adapters.mindspore.vjp import forward_and_backward

_NO_DERIVATIVE = re.compile("bprop not defined|bprop function is not defined", re.IGNORECASE)


class MindSporeCaller(Caller):
    def constant(self, text: str, parameter: str) -> Any:
        prefix, _, name = text.rpartition(".")
        return DTYPES.get(name, text) if prefix in ("mindspore", "ms", "mstype") else text

    def seed(self, seed: int) -> None:
        seed %= 1 << 32
        ms.set_seed(seed)  # for `ops`
        ms.manual_seed(seed)  # for `mint`

    def view(self, storage: Any, shape: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        return as_strided_op(storage, tuple(shape), tuple(strides), offset)

    def with_backward(
        self, forward: Callable[..., list[Any]], tensors: Sequence[Any], weigh: Callable[[Any], Any]
    ) -> Callable[[], list[Any]]:
        def weigh_if_float(_: int, output: Any) -> Any:
            return weigh(output) if output.is_floating_point() or output.is_complex() else None

        def differentiable(*leaves: Any) -> list[Any]:
            outputs = forward(*leaves)
            if not any(output.is_floating_point() or output.is_complex() for output in outputs):
                raise NoBackward("no output has a gradient")
            return outputs

        def call() -> list[Any]:
            try:
                outputs, gradients = forward_and_backward(differentiable, tensors, weigh_if_float)
            except RuntimeError as error:
                if _NO_DERIVATIVE.search(str(error)):
                    raise NoBackward(str(error).strip().splitlines()[0]) from error
                raise
            return [*outputs, *gradients]

        return call


ADAPTER = MindSporeCaller()
