"""Changes to the ATen ops inside a replay."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from opscope.hooks.ops.arguments import leaves
from opscope.hooks.ops.traits import traits_of

NOISE_SOURCE = torch.Generator()
_ROOT_OF_SMALLEST = torch.finfo(torch.float32).tiny ** 0.5
"""The square of anything smaller underflows in a float32 accumulator."""


class PlainMode(TorchDispatchMode):
    """A dispatch mode that is never compiled."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Importing the compiler, to have it skip this mode, takes seconds."""
        return False


class Noise(PlainMode):
    """Moves each result of each ATen op up or down by `size` of itself, as rounding could."""

    def __init__(self, size: float, underflows: bool) -> None:
        super().__init__()
        self._size = max(size, 2.0**-52)
        self._least = 2.0**-25 if underflows else 0.0  # Half a step among float16's subnormals.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        traits = traits_of(func.overloadpacket.__name__)
        if func.is_view or traits.moves or traits.ties:
            return result
        # The logarithm of a rounded sum near 1 is off by that rounding, however small it is itself.
        least = self._size if traits.adds_one and not traits.pointwise else self._least
        if traits.root_of_squares:
            least = max(least, _ROOT_OF_SMALLEST)
        for tensor in leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.dtype in (torch.float64, torch.complex128):
                steps = tensor.sgn().mul_(least).add_(tensor, alpha=self._size).nan_to_num_(0, 0, 0)
                signs = torch.randint(2, tensor.shape, generator=NOISE_SOURCE, dtype=torch.int8)
                tensor.addcmul_(steps, signs.mul_(2).sub_(1))
        return result


class WithoutProducts(PlainMode):
    """Leaves a matrix product uncomputed, for a backward pass that needs only its inputs."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ not in ("mm", "addmm", "bmm", "baddbmm"):
            return func(*args, **kwargs or {})
        left, right = args[-2:]
        return left.new_zeros((*left.shape[:-1], right.shape[-1]))
