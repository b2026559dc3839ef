"""What is known of the parameters that one optimizer trains, and which update has spoiled one."""

from __future__ import annotations

import copy
import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from opscope.hooks.adapters.torch.watch.contents import dense, is_sharded, mapped, nonfinite_in, storage_of
from opscope.hooks.adapters.torch.watch.models import Name
from opscope.hooks.adapters.torch.watch.replay import called_from, without_step_hooks
from opscope.hooks.frameworks.training import Entry, Norms, Surround
from opscope.hooks.ops.op import Site


class Trained:
    def __init__(self, parameters: list[torch.Tensor], names: list[Name]) -> None:
        self.parameters, self.names = parameters, names
        self.ids = [*map(id, parameters)]
        self._holders = tuple(name.holder for name in names)
        self._finite: set[int] = set()
        """The weights that have been seen finite. Another may hold -inf on purpose."""
        self._finite_at = 0
        self.update: tuple[int, Site] | None = None
        """The step and the line of the latest."""
        self.taped = 0
        """How many calls the tape had taken by then."""

    def norms(self, gradients: Mapping[int, float], weights: Mapping[int, float], scale: float) -> Norms:
        own = [weights.get(key, -1.0) for key in self.ids] if weights else None
        return Norms(self._holders, [gradients.get(key, -scale) / scale for key in self.ids], own)

    def check_weights(self, norms: Mapping[int, float], step: int) -> str:
        """Says which weight has stopped being finite, if one has."""
        measured = [each for each in zip(self.parameters, self.names, strict=True) if id(each[0]) in norms]
        for parameter, name in measured:
            if math.isfinite(norms[id(parameter)]):
                self._finite.add(id(parameter))
            elif id(parameter) in self._finite and (is_sharded(parameter) or nonfinite_in(parameter)):
                return f"the weight {name.text} is not finite"
        self._finite_at = step if measured else self._finite_at
        return ""

    def spoiled_weights(self) -> Iterator[tuple[torch.Tensor, Name, str]]:
        for parameter, name in zip(self.parameters, self.names, strict=True):
            if id(parameter) in self._finite and (what := nonfinite_in(parameter)):
                yield parameter, name, what

    def blame_update(self, optimizer: Any, parameter: torch.Tensor, name: Name, what: str) -> Entry | None:
        if self.update is None:
            return None
        step, site = self.update
        values = dense(parameter).detach()
        share = f"{int((~values.isfinite()).sum()):,} of {values.numel():,} elements"
        message = f"the weight {name.text} holds {what} ({share}) after an update from finite gradients"
        if self._finite_at < step:
            message += f". It was last seen finite in step {self._finite_at}"
        repeat = None
        if isinstance(optimizer, torch.optim.Optimizer) and not is_sharded(parameter):
            repeat = functools.partial(_repeat, optimizer, parameter, site)
        return Entry("step", step, name.at(site), message, repeat)


class Updates:
    def __init__(self) -> None:
        self.trained: weakref.WeakKeyDictionary[Any, Trained] = weakref.WeakKeyDictionary()
        """By optimizer."""
        self.writes: weakref.WeakKeyDictionary[Any, tuple[str, int, Site]] = weakref.WeakKeyDictionary()
        """By storage, the latest op outside the graph that wrote to it since an optimizer last stepped."""

    def spoiled_weight(self) -> Entry | None:
        for optimizer, trained in list(self.trained.items()):
            for parameter, name, what in trained.spoiled_weights():
                write = self.last_write(parameter, f"the weight {name.text}", what, name)
                if entry := write or trained.blame_update(optimizer, parameter, name, what):
                    return entry
        return None

    def last_write(self, tensor: torch.Tensor, noun: str, what: str, name: Name) -> Entry | None:
        if (write := self.writes.get(storage_of(tensor))) is None:
            return None
        op, step, site = write
        return Entry(op, step, name.at(site), f"{noun} holds {what}; this op was the last to write to it")


def _repeat(optimizer: Any, parameter: torch.Tensor, site: Site, surround: Surround) -> bool:
    """The state before the update and its gradient are gone: the state after it, and zeros, stand in."""
    spoiled = ~parameter.detach().isfinite()
    weight = torch.nn.Parameter(parameter.detach().masked_fill(spoiled, 0))
    weight.grad = torch.zeros_like(weight)
    [group] = [
        group for group in optimizer.param_groups if any(each is parameter for each in group["params"])
    ]
    twin = object.__new__(type(optimizer))
    vars(twin).update({key: copy.copy(value) for key, value in vars(optimizer).items() if key[0] != "_"})
    vars(twin).pop("step", None)  # A scheduler's wrapper, which would step the real optimizer.
    twin._optimizer_step_pre_hooks, twin._optimizer_step_post_hooks = {}, {}
    twin.param_groups = [{**group, "params": [weight]}]
    twin.state = defaultdict(dict, {weight: mapped(optimizer.state.get(parameter, {}), torch.clone)})
    try:
        with without_step_hooks(), surround():
            called_from(site)(twin.step, (), {})
    except Exception:  # It needs more than one parameter, or a closure.
        return False
    return torch.equal(~weight.detach().isfinite(), spoiled)
