"""What the recorder needs from PyTorch."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from opscope.hooks.adapters.torch.capture import collectives, function_mode, patches
from opscope.hooks.adapters.torch.capture.autograd import TorchAutograd
from opscope.hooks.adapters.torch.capture.reader import TorchReader
from opscope.hooks.adapters.torch.compiled import dynamo
from opscope.hooks.adapters.torch.tensors import ADAPTER as TENSORS
from opscope.hooks.recording.module_paths import Place
from opscope.hooks.recording.parameter_gradients import ParameterGradient
from opscope.hooks.recording.patch import Patch, PatchSet
from opscope.hooks.recording.recorder import Interceptor, Recorder, own_recorder
from opscope.hooks.vendors.registry import back_ends

_STEP_IN_BACKWARD = "an optimizer's step inside a backward pass ends no step; call step() to end one"


def _folders_of(modules: Iterable[str]) -> tuple[str, ...]:
    specs = (importlib.util.find_spec(name.partition(".")[0]) for name in modules)
    return tuple(folder for spec in specs if spec for folder in spec.submodule_search_locations or ())


class TorchInterceptor(Interceptor):
    # A vendor's porting module wraps `to` and the factories, and its lines are not the user's.
    folders = _folders_of(("torch", *back_ends("torch").values()))
    reader = TorchReader(TENSORS)
    autograd = TorchAutograd()

    @contextmanager
    def attach(self, recorder: Recorder) -> Iterator[None]:
        def begin_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
            if not _has_closure(args, kwargs) and is_outermost(sys._getframe(1)):
                recorder.before_update(self.reader, _gradients(recorder, optimizer))

        def end_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
            if self.autograd.in_backward():
                recorder.note(_STEP_IN_BACKWARD)
            elif is_outermost(sys._getframe(1)):
                if _has_closure(args, kwargs):  # It made the gradients inside the step.
                    recorder.before_update(self.reader, _gradients(recorder, optimizer))
                recorder.step()

        def is_outermost(step: FrameType) -> bool:
            return recorder.on_own_thread and not _is_called_by_itself(step)

        step_hook = PatchSet(
            lambda: [
                _StepHook(register_optimizer_step_pre_hook, begin_step),
                _StepHook(register_optimizer_step_post_hook, end_step),
            ]
        )
        with (
            step_hook,
            dynamo.watch(recorder, self, step_hook),
            collectives.watch(recorder),
            _SWAP,
        ):
            try:
                yield
            finally:
                # PyTorch puts the mode back if it was removed from inside a hook.
                function_mode.remove_mode(recorder)

    @contextmanager
    def intercept(self, recorder: Recorder) -> Iterator[None]:
        with patches.applied(), function_mode.intercept(recorder):
            yield

    def works_for(self, recorder: Recorder) -> bool:
        return function_mode.has_mode(recorder)

    def submodules(self, module: Any) -> Iterable[tuple[str, Any]]:
        if not issubclass(type(module), torch.nn.Module) or "_modules" not in vars(module):
            return ()
        return _descendants(module, "", {id(module)})


class _StepHook:
    def __init__(self, register: Callable[..., Any], hook: Callable[..., None]) -> None:
        self._register, self._hook = register, hook

    def apply(self) -> None:
        self._handle = self._register(self._hook)

    def undo(self) -> None:
        self._handle.remove()


def _descendants(module: torch.nn.Module, prefix: str, ancestors: set[int]) -> Iterator[tuple[str, Any]]:
    """As `named_modules(remove_duplicate=False)`, which never ends if a module refers to its parent."""
    for name, child in module._modules.items():
        if child is not None and id(child) not in ancestors:
            path = prefix.rstrip(".") if _is_plumbing(module, name, child) else prefix + name
            yield path, child
            yield from _descendants(child, f"{path}." if path else "", ancestors | {id(child)})


def _is_plumbing(parent: torch.nn.Module, name: str, child: torch.nn.Module) -> bool:
    """The compiler's wrapper, and the body of a graph's node, are no part of the user's module paths."""
    return name == "_orig_mod" or all(isinstance(each, torch.fx.GraphModule) for each in (parent, child))


def _has_closure(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """`args` begin with the optimizer."""
    return any(map(callable, (*args[1:], kwargs.get("closure"))))


def _gradients(recorder: Recorder, optimizer: torch.optim.Optimizer) -> Iterator[ParameterGradient]:
    """A parameter that no module holds, such as a master copy, is named by its position in the optimizer."""
    holders: dict[int, tuple[Place, str]] = {}
    for place, module in recorder.modules.known():
        for name, parameter in vars(module).get("_parameters", {}).items():
            holders.setdefault(id(parameter), (place, name))
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    for position, parameter in enumerate(parameters):
        if parameter.grad is not None:
            place, name = holders.get(id(parameter), (Place("", ""), f"#{position}"))
            yield ParameterGradient(place, name, parameter, parameter.grad)


def _is_called_by_itself(frame: FrameType) -> bool:
    """An optimizer may wrap another, or call its base class's step. That is still one step."""
    caller = frame.f_back
    while caller is not None and caller.f_code is not frame.f_code:
        caller = caller.f_back
    return caller is not None


def _letting_go(swap: Callable[..., None]) -> Callable[..., None]:
    """PyTorch refuses to swap a tensor that is weakly referred to, as `Module.to` may ask it to."""

    def swap_tensors(t1: Any, t2: Any) -> None:
        if recorder := own_recorder():
            recorder.provenance.forget(t1)
            recorder.provenance.forget(t2)
        swap(t1, t2)

    return swap_tensors


_SWAP = Patch(torch.utils, "swap_tensors", _letting_go)
ADAPTER = TorchInterceptor()
