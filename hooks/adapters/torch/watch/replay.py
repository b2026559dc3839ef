"""Makes the calls of a tape again, and leaves the program as it was."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from opscope.hooks.adapters.torch.compiled import internals
from opscope.hooks.adapters.torch.interceptor import ADAPTER as INTERCEPTOR
from opscope.hooks.adapters.torch.opinions.state import RandomState, saved
from opscope.hooks.adapters.torch.watch.contents import mapped, nonfinite_in, tensors_in
from opscope.hooks.adapters.torch.watch.models import living
from opscope.hooks.adapters.torch.watch.tape import Call, Likeness, Operand, device_kinds
from opscope.hooks.auditing.opinions.program_state import ProgramState
from opscope.hooks.frameworks.replayer import NoReference
from opscope.hooks.frameworks.training import NoReplay, Surround
from opscope.hooks.ops.op import Site
from opscope.hooks.recording.patch import Patch
from opscope.hooks.recording.recorder import own_recorder

_unrecorded = torch._C.DisableTorchFunction
_OPTIMIZER_MODULE = sys.modules[torch.optim.Optimizer.__module__]  # `torch.optim` deletes its name.


class _Enough(BaseException):
    """Ends a call that would go on to update the weights."""


class Replay:
    """It can be pickled, with the models that it calls."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = [dataclasses.replace(call, needs=[]) for call in calls]

    def run(self, surround: Surround = contextlib.nullcontext) -> bool:
        """Says whether a loss or a gradient was not finite. Raises `NoReplay`."""
        playing = _Playing()
        with contextlib.ExitStack() as stack:
            with _unrecorded():
                leaves = stack.enter_context(_program_kept(self.calls))
            stack.enter_context(Patch(torch.autograd, "_engine_run_backward", playing.counting))
            stack.enter_context(Patch(torch.nn.parallel.DistributedDataParallel, "forward", _on_this_rank))
            stack.enter_context(without_step_hooks(_end_replay))
            with surround(), contextlib.suppress(_Enough):
                for call in self.calls:
                    playing.play(call)
            with _unrecorded():
                gradients = [leaf.grad for leaf in leaves if leaf.grad is not None]
                return any(map(nonfinite_in, [*playing.losses, *gradients]))


class _Playing:
    def __init__(self) -> None:
        self.losses: list[torch.Tensor] = []
        self._tensors: dict[int, list[torch.Tensor]] = {}
        self._results: list[Any] = []  # They may hold a tensor that is looked for by its likeness.
        self._first_node = torch._C._autograd._get_sequence_nr()
        self._passes_left: int | None = None

    def play(self, call: Call) -> None:
        try:
            with _unrecorded():
                operands = {id(each): self._value_of(each, call) for each in call.operands}
                taken = [operands[id(each)] for each in call.operands]
                remaining = iter(taken)
                args, kwargs = mapped(call.arguments, lambda t: next(remaining) if t is call.slot else t)
                for holder, name, buffer in call.buffers:
                    holder[name] = buffer.clone()
            if call.owner is not None and (recorder := own_recorder()):
                recorder.modules.place_of(INTERCEPTOR.submodules, call.owner)
            self._passes_left = call.passes
            with _as_called(call):
                result = called_from(call.site)(call.function, args, kwargs)
        except Exception as error:
            if not call.differentiable:  # It could only have explained a value that is kept anyway.
                return
            if isinstance(error, NoReplay):
                raise
            raise NoReplay(f"{call.name} raised {type(error).__name__}: {error}") from error
        self._results.append(result)
        self._tensors[call.number] = [*tensors_in(result), *(taken[each] for each in call.written)]

    def counting(self, run_backward: Callable[..., Any]) -> Callable[..., Any]:
        def count(roots: Any, *args: Any, **kwargs: Any) -> Any:
            is_a_pass = kwargs.get("accumulate_grad") and torch._C._current_graph_task_id() < 0
            result = run_backward(roots, *args, **kwargs)
            if is_a_pass:
                self.losses += tensors_in(roots)
                if self._passes_left is not None:
                    self._passes_left -= 1
                    if not self._passes_left:
                        raise _Enough
            return result

        internals.keep_from_dynamo(count)
        return count

    def _value_of(self, operand: Operand, call: Call) -> torch.Tensor:
        made = self._made(operand)
        if operand.value is None:
            if made is None:
                raise NoReplay(f"{call.name} takes a tensor that the replay did not make")
            return made
        is_trained = operand.value.requires_grad or isinstance(operand.value, torch.nn.Parameter)
        if is_trained and call.differentiable:
            return operand.value
        # The replayed tensor lets the audit follow its NaN or Inf.
        if made is not None and not made.requires_grad and _same(made, operand.value):
            return made
        return operand.value.detach().clone()

    def _made(self, operand: Operand) -> torch.Tensor | None:
        tensors = None if operand.source is None else self._tensors.get(operand.source)
        if tensors is None:
            return None
        if isinstance(operand.position, int):
            return tensors[operand.position] if operand.position < len(tensors) else None
        likeness = operand.position
        alike = [
            each
            for each in (*tensors, *living(torch.Tensor))
            if type(each) is type(likeness.first) or hasattr(each, "device_mesh")
            if each.grad_fn and each.grad_fn._sequence_nr() >= self._first_node
            if each.shape == likeness.shape and each.dtype == likeness.first.dtype
        ]
        return min(alike, key=lambda each: _distance(Likeness.of(each), likeness), default=None)


def called_from(site: Site) -> Callable[..., Any]:
    """Calls a function from a frame that is at `site`, which is where the recorder then finds its line."""

    def call(function: Any, args: Any, kwargs: Any) -> Any: return function(*args, **kwargs)  # fmt: skip

    call.__code__ = call.__code__.replace(co_filename=site.file or __file__, co_firstlineno=site.line or 1)
    return call


@contextlib.contextmanager
def without_step_hooks(*own: Callable[..., None]) -> Iterator[None]:
    """PyTorch may be walking its dict of hooks, so the audit must add its own to another."""
    with (
        Patch(_OPTIMIZER_MODULE, "_global_optimizer_pre_hooks", lambda _: OrderedDict(enumerate(own, -9))),
        Patch(_OPTIMIZER_MODULE, "_global_optimizer_post_hooks", lambda _: OrderedDict()),
    ):
        yield


@contextlib.contextmanager
def _program_kept(calls: Sequence[Call]) -> Iterator[list[torch.Tensor]]:
    """Gives every tensor that can take a gradient. Inside it they have none, and no hook that would step."""
    modules = [call.function for call in calls if isinstance(call.function, torch.nn.Module)]
    found = living((torch.Tensor, torch.nn.Module))
    reached = [each for each in found if isinstance(each, torch.Tensor)]
    reached += [parameter for each in modules for parameter in each.parameters()]  # After `gc.freeze`.
    modules = [inner for each in modules for inner in each.modules()]
    modules += [each for each in found if isinstance(each, torch.nn.Module)]
    leaves = list({id(each): each for each in reached if each.requires_grad and each.is_leaf}.values())
    devices = {each.device for each in leaves if not (each.is_cpu or each.is_meta)}
    with contextlib.ExitStack() as stack:
        stack.enter_context(RandomState(devices).in_force())
        for module in {id(each): each for each in modules}.values():
            buffers = vars(module).get("_buffers", {})
            stack.callback(buffers.update, dict(buffers))
            for kept in filter(None, map(saved, buffers.values())):
                stack.callback(kept[0])
        for call in calls:
            for holder, name, _ in call.buffers:
                stack.callback(holder.__setitem__, name, holder[name])
        with contextlib.suppress(NoReference):  # The program is too large to keep more than its tensors.
            reachable = [each for call in calls for each in (call.function, call.arguments)]
            stack.enter_context(ProgramState(reachable, "torch").kept())
        for leaf in leaves:
            stack.callback(setattr, leaf, "grad", leaf.grad)
            leaf.grad = None
            if hooks := leaf._post_accumulate_grad_hooks:
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
        yield leaves


@contextlib.contextmanager
def _as_called(call: Call) -> Iterator[None]:
    dtypes = dict(call.autocast)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(call.grad_enabled))
        for kind in filter(lambda kind: kind in dtypes or torch.is_autocast_enabled(kind), device_kinds()):
            stack.enter_context(torch.autocast(kind, dtypes.get(kind), kind in dtypes, cache_enabled=False))
        if call.random_state:
            with _unrecorded():
                call.random_state.restore()
        yield


def _on_this_rank(_: Any) -> Callable[..., Any]:
    """DistributedDataParallel then neither broadcasts buffers nor reduces gradients."""

    def forward(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        if wrapper.device_ids:
            device = torch.device(wrapper.device_type, wrapper.device_ids[0])
            args, kwargs = mapped((args, kwargs), lambda tensor: tensor.to(device))
        return wrapper.module(*args, **kwargs)

    return forward


def _end_replay(*_: object) -> None:
    raise _Enough


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    is_alike = (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)
    return is_alike and torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


def _distance(first: Likeness, second: Likeness) -> tuple[int, float]:
    ours, theirs = first.first.cpu(), second.first.cpu()
    return int((ours.isfinite() != theirs.isfinite()).sum()), float(
        (ours - theirs).abs().nan_to_num(0, 0).sum()
    )
