"""Changes to the ATen ops inside a replay."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from opscope.hooks.ops.arguments import leaves
from opscope.hooks.ops.traits import traits_of
from opscope.hooks.tensors.formats import MASK_LEVEL

aten = torch.ops.aten
NOISE_SOURCE = torch.Generator()
_ROOT_OF_SMALLEST = torch.finfo(torch.float32).tiny ** 0.5
"""The square of anything smaller underflows in a float32 accumulator."""
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
_FLASH = (
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention_for_cpu_backward",
)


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
        if func is aten.glu_backward.default:  # It takes a rounded sigmoid from 1, and no input shows that.
            with self:
                return _glu_backward(*args)
        result = func(*args, **kwargs or {})
        traits = traits_of(func.overloadpacket.__name__)
        picks = func is aten.linalg_vector_norm.default and args[1:2] in ((math.inf,), (-math.inf,))
        if func.is_view or traits.moves or traits.ties or picks:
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


def _glu_backward(gradient: torch.Tensor, halves: torch.Tensor, axis: int) -> torch.Tensor:
    value, gate = halves.chunk(2, axis)
    gate = gate.sigmoid()
    return torch.cat([gradient * gate, gradient * value * gate * (1 - gate)], axis)


class WithoutProducts(PlainMode):
    """Leaves a matrix product uncomputed, for a backward pass that needs only its inputs."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ not in _PRODUCTS:
            return func(*args, **kwargs or {})
        left, right = args[-2:]
        return left.new_empty((*left.shape[:-1], right.shape[-1]))


class Float32Products(PlainMode):
    """Makes a replay's matrix products and attention in float32. Raises if more than digits would go."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name not in _PRODUCTS + _FLASH or args[0].itemsize < 4 or "out" in kwargs:
            return func(*args, **kwargs)
        if (mask := kwargs.get("attn_mask")) is not None and mask.nan_to_num(neginf=0).min() <= MASK_LEVEL:
            raise FloatingPointError("beside a finite mask, float32 loses the scores as the device may")
        narrow_args, narrow_kwargs = tree_map_only(torch.Tensor, torch.Tensor.float, (args, kwargs))
        narrow = (_FASTER.get(name) or func)(*narrow_args, **narrow_kwargs)
        lowest, highest = next(leaves(narrow)).aminmax()
        if not _ROOT_OF_SMALLEST < max(-lowest, highest) < math.inf:
            raise FloatingPointError("the result is near an end of float32's range")
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(args[0].dtype), narrow)


def _mm(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Through oneDNN. On AMD's processors PyTorch's own float32 product takes twice as long."""
    product: torch.Tensor = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return product


def _addmm(
    added: torch.Tensor, left: torch.Tensor, right: torch.Tensor, beta: Any = 1, alpha: Any = 1
) -> Any:
    return _mm(left, right).mul_(alpha).add_(added, alpha=beta)


_FASTER: dict[str, Any] = {"mm": _mm, "addmm": _addmm} if torch.backends.mkldnn.is_available() else {}
