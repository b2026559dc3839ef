"""Calling MindSpore's functions from a case table."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import mindspore as ms
from mindspore.ops.auto_generate import as_strided_op

from opscope.hooks.adapters.mindspore import vjp
from opscope.hooks.frameworks.caller import Caller, NoBackward

_NO_KERNEL = re.compile(
    r"The kernel \w+ unregistered|Create kernelmod for op \w+ failed|Unsupported op \[\w+\] on"
)
_NO_DERIVATIVE = re.compile(r"bprop (function )?(is )?not defined")


class MindSporeCaller(Caller):
    def lacks_kernel(self, error: Exception) -> bool:
        return bool(_NO_KERNEL.search(str(error)))

    def seed(self, seed: int) -> None:
        seed %= 1 << 32
        ms.set_seed(seed)  # for `ops`
        ms.manual_seed(seed)  # for `mint`

    def view(self, storage: Any, shape: Sequence[int], strides: Sequence[int], offset: int) -> Any:
        return as_strided_op(storage, tuple(shape), tuple(strides), offset)

    def gradients(
        self,
        forward: Callable[[list[Any]], list[Any]],
        tensors: list[Any],
        wanted: Sequence[bool],
        weigh: Callable[[int, Any], Any],
    ) -> list[Any]:
        try:
            return vjp.gradients(forward, tensors, wanted, weigh)
        except RuntimeError as error:
            if _NO_DERIVATIVE.search(str(error)):
                raise NoBackward(str(error).strip().splitlines()[0]) from error
            raise


ADAPTER = MindSporeCaller()
