"""Brings a thread's calls to the tape.

A function mode sees the ops outside any module. It is lifted wherever ops are many and of no use: inside a
module, a backward pass, an optimizer, a data loader and compiled code. So those run at their own speed.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data.dataloader import _BaseDataLoaderIter

from opscope.hooks.adapters.torch.capture.function_mode import drop_mode, put_lowest, role_of
from opscope.hooks.adapters.torch.capture.op_catalog import Ops, Role
from opscope.hooks.adapters.torch.capture.patches import FUNCTION_OWNER
from opscope.hooks.adapters.torch.compiled import internals
from opscope.hooks.adapters.torch.watch.boundaries import Boundaries
from opscope.hooks.adapters.torch.watch.calls import Calls, apply_function
from opscope.hooks.adapters.torch.watch.models import Models
from opscope.hooks.adapters.torch.watch.ranks import Peers
from opscope.hooks.adapters.torch.watch.scope import Scope
from opscope.hooks.adapters.torch.watch.step import Run
from opscope.hooks.adapters.torch.watch.steps import Steps
from opscope.hooks.adapters.torch.watch.tape import Tape
from opscope.hooks.adapters.torch.watch.updates import Updates
from opscope.hooks.frameworks.training import Listener
from opscope.hooks.import_watch import around_import
from opscope.hooks.ops.op import Op
from opscope.hooks.recording.patch import AttributePatch, PatchSet
from opscope.hooks.recording.recorder import own_recorder

_PASSIVE, _GRADIENT = Role.PASSIVE, Role.GRADIENT  # An enumeration is slow to look into.
_SETTERS = {getattr(torch.Tensor, name).__set__: name for name in ("data", "grad")}
_NOTEWORTHY = {*_SETTERS, torch.Tensor.register_hook}
_MANY_OPS = (
    (_BaseDataLoaderIter, "__next__"),
    (torch.optim.Optimizer, "zero_grad"),
    (torch.nn.Module, "zero_grad"),
    (torch.nn.utils, "clip_grad_norm_"),
    (torch.amp.GradScaler, "unscale_"),
)


class _Mode(TorchFunctionMode):
    def __init__(self, call_op: Callable[..., Any]) -> None:
        super().__init__()
        self._call_op = call_op

    def __torch_function__(
        self, function: Any, kinds: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        role = role_of(function)
        if role is _GRADIENT or (role is _PASSIVE and function not in _NOTEWORTHY):
            return function(*args, **kwargs) if kwargs else function(*args)
        return self._call_op(role, function, args, kwargs or {})


class Interception:
    def __init__(self, listener: Listener) -> None:
        self._scope = Scope(_Mode(self._call_op))
        self._run = Run(Tape(), Models(), Updates(), Peers(), self._aside)
        self._steps = Steps(listener, self._run)
        self._calls = Calls(self._run, self._steps)
        self._boundaries = Boundaries(listener, self._scope, self._calls, self._steps)
        self._traceable = PatchSet(self._plan)
        """Undone inside compiled code, which would otherwise be compiled with them."""
        self._switch = PatchSet(list)
        self._compiled: tuple[FrameType, contextlib.ExitStack] | None = None
        """The outermost compiled function that is running, with what undoes our part when it ends."""

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._traceable)
            stack.callback(around_import(internals.DYNAMO, lambda: self._meeting_dynamo(stack)))
            stack.enter_context(self._boundaries.applied())
            stack.callback(setattr, self._scope, "is_aside", True)  # Someone may have patched over a patch.
            stack.callback(drop_mode, self._scope.mode)
            put_lowest(self._scope.mode)
            try:
                yield
            except (Exception, SystemExit):  # The program may have met the NaN itself.
                self._finish()
                raise
            self._finish()

    def _finish(self) -> None:
        if self._scope.follows():
            with self._scope:
                self._steps.finish(self._calls.abandoned_pass())

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        self._scope.is_aside = True
        try:
            with self._traceable.suspended(), self._switch.suspended():
                yield
        finally:
            self._scope.is_aside = False

    def _call_op(self, role: Role | Ops, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_a_gradient = function is torch.autograd.grad and kwargs.get("create_graph")  # As for a penalty.
        if (role is Role.BACKWARD and not is_a_gradient) or not self._scope.tapes():
            return function(*args, **kwargs)
        if type(role) is Ops:
            in_place = kwargs and (kwargs.get("inplace") or kwargs.get("out") is not None)
            return self._calls.op(role.in_place if in_place else role.plain, function, args, kwargs)
        if role is not _PASSIVE:
            return self._calls.op(Op(function.__name__, "", "torch"), function, args, kwargs)
        if function in _SETTERS:
            self._calls.setting(_SETTERS[function], *args)
        else:
            self._calls.hook(*args, **kwargs)
        return function(*args, **kwargs)

    def _plan(self) -> list[AttributePatch]:
        return [
            AttributePatch(torch.nn.Module, "_call_impl", self._watching_modules),
            AttributePatch(torch.nn.Module, "compile", self._unpatched),
            AttributePatch(FUNCTION_OWNER, "apply", self._watching_functions),
            *(AttributePatch(owner, name, self._lifting) for owner, name in _MANY_OPS),
        ]

    def _watching_modules(self, call: Callable[..., Any]) -> Callable[..., Any]:
        scope = self._scope

        @functools.wraps(call)
        def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if scope.inside or not scope.follows():
                return call(module, *args, **kwargs)
            self._boundaries.recover()
            with self._hiding(type(module).__name__, module, args, kwargs) as results:
                results.append(call(module, *args, **kwargs))
            return results[0]

        return call_module

    def _watching_functions(self, apply: Any) -> Any:
        def call_function(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            function = apply.__get__(None, cls)
            if not self._scope.tapes():
                return function(*args, **kwargs)
            with self._hiding(cls.__name__, functools.partial(apply_function, cls), args, kwargs) as results:
                results.append(function(*args, **kwargs))
            return results[0]

        return classmethod(call_function)

    @contextlib.contextmanager
    def _hiding(self, name: str, function: Any, args: Any, kwargs: Any) -> Iterator[list[Any]]:
        """The block makes the call, and adds its result to the list."""
        results: list[Any] = []
        tapes = self._scope.tapes()
        with self._scope:
            if not tapes:
                yield results
                return
            call = self._scope.hiding = self._calls.begin_hiding(name, function, (args, kwargs))
            try:
                yield results
            finally:
                self._scope.hiding = None
            self._calls.end_hiding(call, results)

    def _lifting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call_lifted(*args: Any, **kwargs: Any) -> Any:
            # The program may have imported this under a name of its own, which Dynamo then traces.
            if torch.compiler.is_compiling() or not self._scope.on_own_thread():
                return function(*args, **kwargs)
            with self._scope:
                return function(*args, **kwargs)

        return call_lifted

    def _unpatched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call_unpatched(*args: Any, **kwargs: Any) -> Any:
            with self._traceable.suspended():
                return function(*args, **kwargs)

        return call_unpatched

    @contextlib.contextmanager
    def _meeting_dynamo(self, stack: contextlib.ExitStack) -> Iterator[None]:
        """As it is imported, Dynamo notes which functions are PyTorch's own."""
        with self._traceable.suspended():
            yield
        if switch := internals.patch_switch(self._on_switch):
            self._switch = switch
            stack.enter_context(switch)

    def _on_switch(self, frame: FrameType, compiler: Any) -> None:
        if self._compiled is None:
            if compiler is not None and self._scope.on_own_thread() and not own_recorder():
                self._enter_compiled(frame)
        elif self._compiled[0] is frame:
            (_, stack), self._compiled = self._compiled, None
            stack.close()

    def _enter_compiled(self, frame: FrameType) -> None:
        self._run.compiled = True
        stack = contextlib.ExitStack()
        if self._scope.tapes() and (call := internals.compiled_call_in(frame)):
            results = stack.enter_context(self._hiding(*call))
            stack.callback(lambda: results.append(internals.compiled_result_in(frame)))
        stack.enter_context(self._scope)
        stack.enter_context(self._traceable.suspended())
        self._compiled = frame, stack
