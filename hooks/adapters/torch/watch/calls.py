"""Puts the program's calls on the tape: ops outside any module, and whatever hides other calls."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from opscope.hooks.adapters.torch.interceptor import ADAPTER as INTERCEPTOR
from opscope.hooks.adapters.torch.opinions.state import RandomState
from opscope.hooks.adapters.torch.watch.contents import nonfinite_in, tensors_in
from opscope.hooks.adapters.torch.watch.models import copied_buffers
from opscope.hooks.adapters.torch.watch.step import Run
from opscope.hooks.adapters.torch.watch.steps import Steps
from opscope.hooks.adapters.torch.watch.tape import Call, Operand, written_among
from opscope.hooks.ops.op import Op, Site
from opscope.hooks.ops.traits import traits_of
from opscope.hooks.recording.source_line import SourceLines

_PROBES = 8  # Those two states are dear to copy, and few models use them.
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Calls:
    def __init__(self, run: Run, steps: Steps) -> None:
        self._run, self._tape, self._steps = run, run.tape, steps
        self._lines = SourceLines()
        self._lines.skip(INTERCEPTOR.folders)
        self._devices: set[torch.device] = set()
        """The accelerators whose random state a call may use."""
        self._quiet_calls: Counter[str] = Counter()
        """By name, how many calls drew nothing from Python's or NumPy's generator. Negative once one has."""
        self._is_forward = False
        """Whether a forward pass has run since the last backward pass."""

    def site(self) -> Site:
        return Site(*self._lines.innermost(2), "", "")

    def op(self, op: Op, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = tensors_in((args, kwargs))
        differentiable = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        written = list(op.writes(args, kwargs)) if op.writes else []
        if not differentiable:
            if written:
                self._steps.writing(op.name, written, self.site())
            if not self._may_explain(op, tensors, written):
                return function(*args, **kwargs)
        call = self._tape.begin(op.name, function, (args, kwargs), self.site(), differentiable)
        if written:
            call.written = written_among((args, kwargs), written)
        if _draws(op.name) or op.kind == "custom":
            call.random_state = self._random_state(tensors, op.kind == "custom")
        result = function(*args, **kwargs)
        for tensor in written:
            self._tape.follows(call, tensor._base)
        self._tape.end(call, tensors_in(result) + written)
        return result

    def hook(self, tensor: torch.Tensor, hook: Callable[..., Any]) -> None:
        if self._tape.knows(tensor) and tensor.requires_grad:
            call = self._tape.begin("register_hook", _register_hook, ((tensor, hook), {}), self.site(), True)
            self._tape.follows(call, tensor)

    def setting(self, name: str, tensor: torch.Tensor, value: torch.Tensor | None) -> None:
        """The program assigns to a tensor's `data` or `grad`."""
        if value is not None:
            self._steps.writing(name, [tensor, value] if name == "data" else [value], self.site())

    def begin_hiding(self, name: str, function: Callable[..., Any], arguments: _Arguments) -> Call:
        """For a module, a compiled function or an autograd function, whose own calls are not taped."""
        call = self._tape.begin(name, function, arguments, self.site(), torch.is_grad_enabled())
        if isinstance(function, torch.nn.Module):
            parts = self._run.models.parts_of(function)
            self._devices |= parts.devices
            call.owner = parts.owner()
            call.buffers = copied_buffers(parts) if function.training else []
        if call.differentiable or getattr(function, "training", True):
            call.random_state = self._random_state(tensors_in(arguments), self._quiet_calls[name] < _PROBES)
        call.nodes, call.passes = range(torch._C._autograd._get_sequence_nr(), 0), 0
        return call

    def end_hiding(self, call: Call, result: Any) -> None:
        call.nodes, call.passes = range(call.nodes.start, torch._C._autograd._get_sequence_nr()), None
        self._tape.end(call, tensors_in(result))
        self._is_forward |= call.differentiable
        if call.random_state and 0 <= self._quiet_calls[call.name] < _PROBES:
            self._quiet_calls[call.name] += -_PROBES if call.random_state.others_have_drawn() else 1

    def abandoned_pass(self) -> tuple[Call, torch.Tensor] | None:
        """If the last loss is not finite and has had no backward pass: the pass that it would have had."""
        if not (self._is_forward and self._tape.last_scalar and nonfinite_in(self._tape.last_scalar[2])):
            return None
        maker, position, loss = self._tape.last_scalar
        call = self._tape.begin("backward", _backward, (([loss], None), {}), maker.site, True)
        call.operands, call.needs = [Operand(None, maker.number, position)], [maker]
        return call, loss

    def begin_backward(self, roots: Any, gradients: Any, retain: bool, create: bool, inputs: Any) -> Call:
        self._is_forward, self._tape.last_scalar = False, None
        options = {"retain_graph": retain, "create_graph": create, "inputs": inputs or None}
        return self._tape.begin("backward", _backward, ((roots, gradients), options), self.site(), True)

    def _may_explain(self, op: Op, tensors: list[torch.Tensor], written: list[torch.Tensor]) -> bool:
        """Whether an op outside the graph could be replayed, to show where a NaN in a batch came from."""
        if written or op.views:
            return all(map(self._tape.knows, written or tensors[:1]))
        return bool(tensors) and not _draws(op.name)

    def _random_state(self, tensors: list[torch.Tensor], others: bool) -> RandomState:
        self._devices.update(each.device for each in tensors if not (each.is_cpu or each.is_meta))
        return RandomState(self._devices, others)


def apply_function(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Unlike `cls.apply`, it can be pickled, and finds the recorder's patch when it is called."""
    return cls.apply(*args, **kwargs)


@functools.cache
def _draws(op: str) -> bool:
    traits = traits_of(op)
    return traits.random or traits.drops or op == "gumbel_softmax"


def _backward(roots: Any, gradients: Any, **options: Any) -> None:
    torch.autograd.backward(roots, gradients, **options)


def _register_hook(tensor: torch.Tensor, hook: Callable[..., Any]) -> None:
    tensor.register_hook(hook)
