"""Measures each backward pass on the device, and reads the figures before the weights are updated."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from opscope.hooks.adapters.torch.watch.contents import dense, is_sharded, storage_of
from opscope.hooks.adapters.torch.watch.measures import Measure, norms_of, read
from opscope.hooks.adapters.torch.watch.ranks import across_mesh
from opscope.hooks.adapters.torch.watch.step import Figures, Pass, Run, TorchStep
from opscope.hooks.adapters.torch.watch.tape import Call
from opscope.hooks.adapters.torch.watch.updates import Trained
from opscope.hooks.frameworks.training import Listener
from opscope.hooks.ops.op import Site

_FIRST_PASSES = 16  # An optimizer that spoils weights mostly does so at once.
_WEIGHTS_EVERY = 11  # A prime, so that models which take turns all get theirs.
_MOST_PASSES = 256
_SUM_DTYPES = dict.fromkeys((torch.float16, torch.bfloat16), torch.float32)


class _ByHand:
    """Stands for the optimizer of a program that writes to its parameters itself."""


class Steps:
    def __init__(self, listener: Listener, run: Run) -> None:
        self._listener, self._run = listener, run
        self._passes: list[Pass] = []
        self._by_hand = _ByHand()
        self._update_by_hand: Site | None = None
        """Of an update that has begun. It ends at the next pass, unless an optimizer steps first."""
        self._gradients: dict[int, float] = {}
        self._weights: dict[int, float] = {}
        """These two are kept for the next optimizer, if one pass serves several."""
        self._counts: Counter[bool] = Counter()
        self._written_since_pass = False

    def passed(self, call: Call, roots: Sequence[torch.Tensor], site: Site) -> None:
        """A backward pass from `roots` has ended. `call` is that pass, or holds it."""
        if self._update_by_hand:
            self.updated(self._by_hand, self._update_by_hand)
        if len(self._passes) >= _MOST_PASSES:
            self.check(self._by_hand, site)
        parameters, loss = self._parameters_of(call), _loss_of(roots)
        sharded: list[Any] = [each for each in parameters if is_sharded(each) and each.requires_grad]
        mesh = max((each.device_mesh for each in sharded), key=lambda each: each.size(), default=None)
        count = self._counts[mesh is None]
        self._counts[mesh is None] += 1
        with_weights = count < _FIRST_PASSES or not count % _WEIGHTS_EVERY
        new = Pass(call, site, parameters, [loss], [], [], mesh)
        if mesh is not None and self._run.peers.all_watch(mesh):
            new.loss, new.gradients, new.weights = across_mesh(mesh, loss, sharded, with_weights)
            parameters = [each for each in parameters if not is_sharded(each)]
        new.gradients += _gradient_norms(parameters)
        if with_weights:
            trained = [each for each in parameters if each.grad is not None]
            new.weights += norms_of([*map(id, trained)], trained)
        self._passes.append(new)
        self._written_since_pass = False

    def writing(self, op: str, tensors: Sequence[torch.Tensor], site: Site) -> None:
        """The program is about to change `tensors`, outside the graph and outside an optimizer."""
        self._written_since_pass = True
        if self._passes and all(optimizer is self._by_hand for optimizer in self._run.updates.trained):
            weights = {storage_of(each) for each in self._passes[-1].parameters if each.grad is not None}
            if not weights.isdisjoint(map(storage_of, tensors)):
                self.check(self._by_hand, site)
                self._update_by_hand = site
        self._run.updates.writes.update(dict.fromkeys(map(storage_of, tensors), (op, self._run.step, site)))

    def check(self, optimizer: Any, site: Site, scale: torch.Tensor | None = None) -> None:
        """`optimizer` is about to step, under a gradient scaler if there is a `scale`."""
        passes, self._passes = self._passes, []
        trained = self._trained_by(optimizer, passes)
        figures = self._read(passes, trained, scale)
        if passes or figures.gradients:
            self._listener.step(TorchStep(self._run, passes, figures, trained, site))

    def updated(self, optimizer: Any, site: Site) -> None:
        if trained := self._run.updates.trained.get(optimizer):
            # Calls outlive one step, since a second optimizer may use their graph. They do not outlive two.
            self._run.tape.release(trained.taped)
            trained.update, trained.taped = (self._run.step, site), self._run.tape.count
        if optimizer is not self._by_hand:
            self._run.updates.writes.clear()
        self._run.step += 1
        self._update_by_hand = None

    def finish(self, abandoned: tuple[Call, torch.Tensor] | None) -> None:
        """`abandoned` is the pass that a last loss never had, as when the program stops at its NaN."""
        if abandoned:
            call, loss = abandoned
            self._passes.append(Pass(call, call.site, [], [_loss_of([loss])], [], []))
        if self._passes:
            self.check(self._by_hand, self._passes[-1].site)
        elif entry := self._run.updates.spoiled_weight():
            self._listener.spoiled(entry)

    def _read(self, passes: list[Pass], trained: Trained, scale: torch.Tensor | None) -> Figures:
        measured = {key for each in passes for one in each.gradients for key in one.keys} or self._gradients
        missed = [each for each in trained.parameters if id(each) not in measured and each.grad is not None]
        if missed and passes:
            self._run.models.forget_parts()
        again = [each for each in trained.parameters if self._written_since_pass and not is_sharded(each)]
        *of_passes, of_missed, at_update, factor = read(
            [
                *(measures for each in passes for measures in (each.loss, each.gradients, each.weights)),
                _gradient_norms(missed),
                _gradient_norms(again),
                [] if scale is None else [Measure([0], [scale.view(())])],
            ]
        )
        losses, gradients, weights = of_passes[::3], of_passes[1::3], of_passes[2::3]
        if passes:
            self._gradients, self._weights = (
                functools.reduce(operator.or_, each) for each in (gradients, weights)
            )
        self._gradients = self._gradients | of_missed
        return Figures(
            [each[0] for each in losses], gradients, self._gradients, self._weights, at_update, factor.get(0)
        )

    def _parameters_of(self, last: Call) -> list[torch.Tensor]:
        found: list[torch.Tensor] = []
        for call in self._run.tape.leading_to([last]):
            if isinstance(call.function, torch.nn.Module):
                found += self._run.models.parts_of(call.function).parameters
            elif call.nodes or call.passes is not None:  # A function may use any model.
                for trained in self._run.updates.trained.values():
                    found += trained.parameters
            for operand in call.operands:
                if operand.value is not None and operand.value.requires_grad:
                    found.append(operand.value)
        return list(dict(zip(map(id, found), found, strict=True)).values())

    def _trained_by(self, optimizer: Any, passes: list[Pass]) -> Trained:
        if optimizer is self._by_hand:
            found = {id(each): each for one in passes for each in one.parameters if each.grad is not None}
            parameters = list(found.values())
        else:
            parameters = [each for group in optimizer.param_groups for each in group["params"]]
        trained = self._run.updates.trained.get(optimizer)
        if trained is None or trained.ids != [*map(id, parameters)]:
            trained = Trained(parameters, self._run.models.names_of(parameters))
            self._run.updates.trained[optimizer] = trained
        return trained


def _gradient_norms(parameters: Sequence[torch.Tensor]) -> list[Measure]:
    gradients = {id(each): gradient for each in parameters if (gradient := each.grad) is not None}
    return norms_of(list(gradients), list(gradients.values())) if gradients else []


def _loss_of(roots: Sequence[torch.Tensor]) -> Measure:
    first, *others = [dense(root).detach().sum(dtype=_SUM_DTYPES.get(root.dtype)) for root in roots]
    for other in others:
        first = first + other.to(first.device)
    return Measure([0], [first.real])
