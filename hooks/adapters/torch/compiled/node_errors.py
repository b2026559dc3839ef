"""The errors that a correct compiler may make at each node of a graph, drawn at random for a float64 replay.

- Each result is rounded to its dtype. A fused kernel rounds less often, never more.
- A float32 function of a math library is a few ulps off.
- A sum may be taken in any order, and errs by a share of its neighbours' size too, since it may cancel.
- An op of several stages acts as if its inputs had been rounded once more, which shows its conditioning.
- A gradient errs as the sum does that gathers it from the nodes that used the tensor.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import fx

from opscope.hooks.adapters.torch.compiled import internals
from opscope.hooks.adapters.torch.compiled.eager import Facts
from opscope.hooks.adapters.torch.compiled.graph import CALLS
from opscope.hooks.adapters.torch.compiled.inputs import tensors_in
from opscope.hooks.ops.traits import Traits, traits_of
from opscope.hooks.tensors.formats import MASK_LEVEL, accumulator_eps, limits_of, lowered_eps, sum_error

_LIBRARY_ULPS = 2.0
_TIE_BREAK = 2.0**-45


def round_to(dtype: torch.dtype, tensor: torch.Tensor) -> None:
    if _eps(dtype) and 0 not in tensor.stride():
        tensor.copy_(tensor.to(dtype))


class NodeErrors:
    def __init__(self, facts: Mapping[str, Facts], precision: Mapping[str, Any], seed: int) -> None:
        self._facts, self._precision = facts, precision
        self._generator = torch.Generator().manual_seed(abs(seed))
        self._direction = math.copysign(1, seed)

    def input(self, node: fx.Node, source: fx.Node, value: Any) -> Any:
        """The value of `source`, as `node` is to take it."""
        facts = self._facts_of(node)
        traits, eps = traits_of(facts.op), self._eps_of(facts)
        if not isinstance(value, torch.Tensor) or not _eps(value.dtype) or internals.is_transform(node):
            return value
        if (facts.aliases and not facts.writes) or source.meta["name"] in facts.writes:
            return value
        if not traits.ranks and not (eps and _is_staged(traits)):
            return value
        value = value.clone()
        with internals.elements_of(value) as elements:
            if traits.ranks:
                self._perturb(elements, _TIE_BREAK)
            else:  # A sum's own error is added to its result.
                share = 0.0 if traits.multilinear else sum_error(self._terms(node), eps)
                self._perturb(elements, eps / 2 + share, share)
        return value

    def result(self, node: fx.Node, tensor: torch.Tensor, dtype: torch.dtype) -> None:
        facts = self._facts_of(node)
        traits, limits = traits_of(facts.op), limits_of(_name(dtype))
        if not limits or traits.ties or (traits.moves and not traits.casts):
            return
        eps, least = self._eps_of(facts), limits.smallest_kept / 2
        if _is_staged(traits):
            share = sum_error(self._terms(node), eps)
            least += accumulator_eps(eps) * traits.adds_one
            self._perturb(tensor, eps / 2 + share, share, least)
        else:
            library = _LIBRARY_ULPS * accumulator_eps(eps)
            inexact = tensor != tensor.to(dtype)
            self._perturb(tensor, max(eps / 2, library), library * traits.adds_one, least, inexact)

    def watch_gradients(self, node: fx.Node, value: Any) -> None:
        facts = self._facts_of(node)
        users = [user for user in node.users if user.op != "output"]
        for tensor, dtype in zip(tensors_in(value), facts.dtypes, strict=False):
            if not tensor.requires_grad:
                continue
            if not users:
                if node.op in CALLS and _is_staged(traits_of(facts.op)):  # An input of its backward.
                    tensor.register_hook(functools.partial(self._gradient, _eps(dtype) / 2, 0.0, 0.0))
                continue
            only_moved = all(traits_of(self._facts_of(user).op).moves for user in users)
            terms = max(self._terms(user, tensor.numel()) for user in users)
            eps = max(_eps(dtype), *(self._eps_of(self._facts_of(user)) for user in users))
            if len(users) > 1 or terms > 1 or not only_moved or traits_of(self._facts_of(users[0]).op).casts:
                limits = limits_of(_name(dtype))
                least = limits.smallest_kept / 2 if limits else 0.0
                tensor.register_hook(functools.partial(self._gradient, eps / 2, sum_error(terms, eps), least))

    def _gradient(self, size: float, share: float, least: float, gradient: torch.Tensor | None) -> Any:
        if gradient is None or gradient.layout is not torch.strided:
            return None
        gradient = gradient.clone()
        with internals.elements_of(gradient) as elements:
            self._perturb(elements, size + share, share, least)
        return gradient

    def _facts_of(self, node: fx.Node) -> Facts:
        return self._facts[node.meta["name"]]

    def _eps_of(self, facts: Facts) -> float:
        written = [dtype for name in facts.writes for dtype in self._facts[name].dtypes]
        eps = max(map(_eps, (*facts.dtypes, *written)), default=0.0)
        lowered = lowered_eps(self._precision, traits_of(facts.op).engine)
        return max(eps, lowered) if torch.float32 in facts.dtypes else eps

    def _terms(self, node: fx.Node, results: int | None = None) -> float:
        """Roughly how many terms `node` sums into one element of its value, or of that many `results`."""
        facts = self._facts_of(node)
        shapes = [
            *facts.shapes,
            *(shape for each in node.all_input_nodes for shape in self._facts_of(each).shapes),
        ]
        sizes = [math.prod(shape) for shape in shapes]
        if results is None:
            results = min(map(math.prod, facts.shapes or shapes), default=1)
        if traits_of(facts.op).pointwise:
            return max(map(math.prod, facts.shapes), default=1) / max(results, 1)
        return max(max(sizes, default=1) / max(results, 1), *map(_longest_sum, shapes), 1)

    def _perturb(
        self,
        tensor: torch.Tensor,
        size: float,
        share: float = 0.0,
        least: float = 0.0,
        where: torch.Tensor | None = None,
    ) -> None:
        """Moves each nonzero element by `size` of itself, `share` of its row's mean size, and `least`."""
        if not tensor.numel() or 0 in tensor.stride():
            return
        steps = tensor.abs().nan_to_num_(0, 0, 0)
        nonzero = steps > 0
        floor: Any = least
        if share:
            ordinary = steps if steps.max() < -MASK_LEVEL else steps.masked_fill(tensor.real <= MASK_LEVEL, 0)
            floor = ordinary.mean(-1, keepdim=True).mul_(share).add_(least)
        steps.mul_(max(size, 2.0**-52)).add_(floor).mul_(nonzero if where is None else where)
        steps.mul_(self._signs(tensor.shape))
        if tensor.is_complex():
            tensor.add_(torch.complex(steps, steps * self._signs(tensor.shape) * self._direction))
            return
        lowest, highest = map(float, tensor.aminmax())
        if lowest >= 0:  # A variance stays positive and a probability at most 1, whatever the kernel.
            torch.maximum(steps, tensor / -2, out=steps)
        tensor.add_(steps)
        if lowest >= -1 and highest <= 1:
            tensor.clamp_(-1, 1)

    def _signs(self, shape: Iterable[int]) -> torch.Tensor:
        signs = torch.randint(2, tuple(shape), generator=self._generator, dtype=torch.int8)
        return signs.mul_(2 * int(self._direction)).sub_(int(self._direction))


def _is_staged(traits: Traits) -> bool:
    return not (traits.pointwise or traits.moves or traits.ties)


def _longest_sum(shape: tuple[int, ...]) -> float:
    """Along one axis, or over all but the channels."""
    if len(shape) < 2 or 0 in shape:
        return max(shape, default=1)
    return max(*shape, math.prod(shape) / max(shape[1], shape[-1]))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _eps(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0.0
