"""One step's figures, what they mean, and the ways to look into it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from opscope.hooks.adapters.torch.watch.contents import dense, is_sharded, nonfinite_in
from opscope.hooks.adapters.torch.watch.measures import Measure
from opscope.hooks.adapters.torch.watch.models import Models, Name
from opscope.hooks.adapters.torch.watch.ranks import Peers
from opscope.hooks.adapters.torch.watch.replay import Replay
from opscope.hooks.adapters.torch.watch.saving import save
from opscope.hooks.adapters.torch.watch.tape import Call, Tape
from opscope.hooks.adapters.torch.watch.updates import Trained, Updates
from opscope.hooks.frameworks.training import Entry, NoReplay, Step, Surround
from opscope.hooks.ops.op import Site


@dataclass(slots=True)
class Pass:
    """One backward pass, with figures that are still on the device."""

    call: Call
    site: Site
    parameters: list[torch.Tensor]
    loss: list[Measure]
    gradients: list[Measure]
    weights: list[Measure]
    mesh: Any = None


class Figures(NamedTuple):
    """Norms are by the id of their parameter."""

    losses: list[float]
    after_each_pass: list[dict[int, float]]
    gradients: dict[int, float]
    weights: dict[int, float]
    at_update: dict[int, float]
    """The gradients again, if the program may have changed them since."""
    scale: float | None


@dataclass(slots=True)
class Run:
    """What lasts from step to step."""

    tape: Tape
    models: Models
    updates: Updates
    peers: Peers
    aside: Callable[[], AbstractContextManager[object]]
    """Inside it the program is not followed."""
    step: int = 0
    compiled: bool = False


class TorchStep(Step):
    def __init__(self, run: Run, passes: list[Pass], figures: Figures, trained: Trained, site: Site) -> None:
        self._run, self._passes, self._figures, self._trained = run, passes, figures, trained
        self._mesh = next((each.mesh for each in passes if each.mesh is not None), None)
        self._replays = 0
        self.number, self.compiled, self.sharded = run.step, run.compiled, self._mesh is not None
        self.scale, factor = figures.scale, figures.scale or 1.0
        self.loss = sum(figures.losses) / factor if passes else None
        self.gradient_norm = math.hypot(*figures.gradients.values()) / factor
        self.norms = trained.norms(figures.gradients, figures.weights, factor)
        self.site = passes[-1].site if passes else site
        self.nonfinite = trained.check_weights(figures.weights, run.step) if figures.weights else ""
        self.overflowed = False
        if not math.isfinite((self.loss or 0) + self.gradient_norm + sum(figures.at_update.values())):
            self._look_closer()

    def replay(self, surround: Surround, *, eager: bool = False) -> bool:
        self._replays += 1
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._run.aside())
            stack.enter_context(self._run.peers.gated(f"{self.number}.{self._replays}", self._mesh))
            if eager and self.compiled:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            return Replay(self._calls()).run(surround)

    def spoiled(self) -> Entry | None:
        if entry := self._run.updates.spoiled_weight():
            return entry
        if not math.isfinite((self.loss or 0) + self.gradient_norm):
            return None
        for parameter, name, what in self._spoiled_gradients(self._figures.at_update):
            noun = f"the gradient of {name.text} was finite after the backward pass and"
            entry = self._run.updates.last_write(parameter.grad, noun, what, name)
            if entry and entry.step == self.number:
                return entry
            return Entry("step", self.number, name.at(self.site), f"{noun} holds {what} before the update")
        return None

    def given(self) -> Entry | None:
        for call in filter(lambda call: call.differentiable, self._calls()):
            for noun, tensor in _inputs_of(call):
                if nonfinite_in(tensor) == "NaN":
                    nans = dense(tensor).detach().isnan()
                    first = f", first at {nans.nonzero()[0].tolist()}" if nans.ndim else ""
                    share = f"{int(nans.sum()):,} of {nans.numel():,} elements{first}"
                    message = f"{noun} already holds NaN ({share}). No op made it here: check its source"
                    return Entry(call.name, self.number, call.site, message)
        return None

    def save(self, stem: Path, init: str | None) -> tuple[list[Path], str]:
        with self._run.aside():
            return save(Replay(self._calls()), stem, init) if self._passes else ([], "")

    def _look_closer(self) -> None:
        """A norm that is not finite may only have overflowed, or the program may have cleaned up."""
        figures = self._figures
        bad = (
            each
            for each, loss, norms in zip(self._passes, figures.losses, figures.after_each_pass, strict=True)
            # A gradient that overflowed under a scaler is no reason to pass over a later loss.
            if not math.isfinite(loss + (sum(norms.values()) if math.isfinite(self.loss or 0) else 0))
        )
        first = next(bad, None)
        self.overflowed = self.scale is not None and math.isfinite(self.loss or 0) and not self.nonfinite
        if not math.isfinite(self.loss or 0):
            self.nonfinite = f"the loss is {self.loss}"
        elif spoiled := next(self._spoiled_gradients(figures.gradients | figures.at_update), None):
            self.nonfinite = f"the gradient of {spoiled[1].text} holds {spoiled[2]}"
        if first and self.nonfinite:
            self._passes, self.site = [first], first.site

    def _spoiled_gradients(self, norms: dict[int, float]) -> Iterator[tuple[Any, Name, str]]:
        reached = (each for one in self._passes for each in one.parameters)
        for parameter in (*self._trained.parameters, *reached):
            norm = norms.get(id(parameter), 0)
            if math.isfinite(norm) or parameter.grad is None:
                continue
            # Another rank may hold the element, and all must decide alike.
            what = (
                ("NaN" if math.isnan(norm) else "Inf")
                if is_sharded(parameter)
                else nonfinite_in(parameter.grad)
            )
            if what:
                yield parameter, self._run.models.names_of([parameter])[0], what

    def _calls(self) -> list[Call]:
        if not self._passes:
            raise NoReplay("no backward pass of this thread made its gradients")
        return self._run.tape.leading_to([each.call for each in self._passes], explain=bool(self.nonfinite))


def _inputs_of(call: Call) -> Iterator[tuple[str, torch.Tensor]]:
    for position, operand in enumerate(call.operands):
        if operand.value is not None:
            yield f"input {position}", operand.value
    if isinstance(call.function, torch.nn.Module):
        for name, parameter in call.function.named_parameters():
            yield f"the weight {name}", parameter
    for _, name, buffer in call.buffers:
        yield f"the buffer {name}", buffer
