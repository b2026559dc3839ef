"""Routes PyTorch's functions, modules and autograd functions to the recorder.

A function mode sees every public function under the name that the user called it by, on any device. It is
on the stack only while records are wanted.
"""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch._C import _current_graph_task_id, _is_tracing
from torch.autograd.function import BackwardCFunction, Function, _SingleLevelFunction
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils.checkpoint import CheckpointFunction

from opscope.hooks.adapters import adapter
from opscope.hooks.adapters.interceptor import Interceptor, Op
from opscope.hooks.adapters.torch import accelerator
from opscope.hooks.adapters.torch.functions import Ops, Role, classify
from opscope.hooks.adapters.torch.graph import is_inside_an_op
from opscope.hooks.forward import describe_error, record_call
from opscope.hooks.patch import Patch
from opscope.hooks.recorder import Recorder, running_recorder
from opscope.hooks.source_line import OWN_FOLDERS

_FAST_PATH = (
    "capture turns off the fused inference path of nn.MultiheadAttention and nn.TransformerEncoder, "
    "so their results may differ from a plain run's, most at padded positions"
)
_SCRIPTED = "ops inside TorchScript are not seen"
_REPLAYED = "ops inside the replay of a CUDA graph are not seen"
_ESCAPED = (
    "{0} is not seen as an op, nor is its backward: it was called by a name that was bound to {0}.apply "
    "before the capture. Call {0}.apply itself, or give the name to wrap_primitive"
)
_SECOND_ORDER = "the ops that differentiate a gradient (create_graph=True) are not seen"
_NO_FORWARD = "a backward pass is not seen, because its forward pass ran outside the capture"

_HAS_FAST_PATH = (torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer, torch.nn.TransformerEncoder)
_PLUMBING = (
    "torch.utils.checkpoint",
    "torch.nn.modules._functions.BackwardHook",
    "torch.nn.parallel.distributed",
)
_PASSIVE = Role.PASSIVE  # An enumeration is slow to look into, and most calls are of this kind.
_STOCK_TYPES = {torch.Tensor, torch.nn.Parameter}
_MOST_FUNCTIONS = 8192  # Functions that are made at run time would otherwise be kept for ever.
_known: dict[Any, Role | Ops] = {}


class Mode(TorchFunctionMode):
    def __init__(self, recorder: Recorder, starting_in: int | None = None) -> None:
        super().__init__()
        self.recorder = recorder
        self._starting_in = starting_in
        """In `backward()`, the pass around it or -1. What runs there only prepares the new pass."""

    def __torch_function__(
        self, function: Any, kinds: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if kwargs is None:
            kwargs = {}
        known = _known.get(function) or _learn(function)
        if known is _PASSIVE or not _sees(self.recorder):
            return function(*args, **kwargs)
        if type(known) is Ops:
            if self._starting_in is not None and self._starting_in == _current_graph_task_id():
                return function(*args, **kwargs)
            if known.transfers:
                function = functools.partial(accelerator.transfer, function)
            in_place = kwargs and (kwargs.get("inplace") or kwargs.get("out") is not None)
            return record_call(
                self.recorder, known.in_place if in_place else known.plain, function, args, kwargs
            )
        if known is Role.GRADIENT:
            return self._gradient(function, *args)
        if not _STOCK_TYPES.issuperset(kinds):  # A subclass must get its own turn at the function.
            if known is Role.BACKWARD:
                return function(*args, **kwargs)
            op = Op(function.__name__, f"{function.__module__}.{function.__name__}", "torch")
            return record_call(self.recorder, op, function, args, kwargs)
        if known is Role.BACKWARD and kwargs.get("create_graph"):
            self.recorder.note(_SECOND_ORDER)
        if known is Role.BACKWARD and not (self.recorder.step_number or self.recorder.counts):
            self.recorder.note(_NO_FORWARD)
        try:
            with _stack([Mode(self.recorder, _current_graph_task_id()) if known is Role.BACKWARD else self]):
                return _undispatched(function)(*args, **kwargs)
        except Exception as error:
            if known is Role.BACKWARD:
                self.recorder.end_backward(describe_error(error))
            raise

    def _gradient(self, read: Callable[[Any], Any], tensor: torch.Tensor) -> Any:
        gradient = read(tensor)
        if gradient is not None:
            with torch._C.DisableTorchFunction():
                self.recorder.origins.hand_over_gradient(tensor, gradient)
        return gradient


@contextmanager
def intercept(recorder: Recorder) -> Iterator[None]:
    with _MODULE_CALL, _FUNCTION_APPLY, _NEW_CONTEXT, _SCRIPT_CALL, _GRAPH_REPLAY:
        if recorder.filters.level == "op":
            # Below the user's own modes, which they will pop. PyTorch keeps the default device lowest.
            others = _without(recorder)
            lowest = sum(isinstance(mode, DeviceContext) for mode in others[:1])
            _set_stack([*others[:lowest], Mode(recorder), *others[lowest:]])
        try:
            yield
        finally:
            remove_mode(recorder)


def remove_mode(recorder: Recorder) -> None:
    _set_stack(_without(recorder))


def has_mode(recorder: Recorder) -> bool:
    """The engine's threads inherit the modes of the thread that started their pass."""
    return len(_without(recorder)) < torch._C._len_torch_function_stack()


def _without(recorder: Recorder) -> list[Any]:
    modes = _get_current_function_mode_stack()
    return [mode for mode in modes if not (isinstance(mode, Mode) and mode.recorder is recorder)]


def _set_stack(modes: list[Any]) -> list[Any]:
    before = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)
    return before[::-1]


@contextmanager
def _stack(modes: list[Any]) -> Iterator[None]:
    before = _set_stack(modes)
    try:
        yield
    finally:
        _set_stack(before)


def _sees(recorder: Recorder) -> bool:
    return (
        recorder.sees_ops() and not _is_tracing() and (_current_graph_task_id() < 0 or not is_inside_an_op())
    )


def _learn(function: Any) -> Role | Ops:
    if len(_known) > _MOST_FUNCTIONS:
        _known.clear()
    known = _known[function] = classify(function)
    return known


def _undispatched(function: Any) -> Callable[..., Any]:
    """A twin of a Python function that does not hand itself to the mode, so the mode may stay on inside."""
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = function.__globals__ | dict.fromkeys(checks, lambda *_: False)
    twin = types.FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _watching_modules(call: Callable[..., Any]) -> Callable[..., Any]:
    interceptor = adapter("torch", Interceptor)

    @functools.wraps(call)
    def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        recorder = None if torch.compiler.is_compiling() else running_recorder()
        if recorder is None or _is_tracing():
            return call(module, *args, **kwargs)
        if isinstance(module, _NOTEWORTHY) and recorder.sees_ops():
            if isinstance(module, torch.jit.ScriptModule):
                recorder.note(_SCRIPTED)
            elif not module.training and torch.backends.mha.get_fastpath_enabled() and _needs_no_grad(module):
                recorder.note(_FAST_PATH)
        return recorder.call_module(interceptor, module, types.MethodType(call, module), args, kwargs)

    return call_module


def _needs_no_grad(module: torch.nn.Module) -> bool:
    return not (torch.is_grad_enabled() and any(each.requires_grad for each in module.parameters()))


def _watching_functions(apply: Any) -> Any:
    def call_function(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        function = apply.__get__(None, cls)
        recorder = running_recorder()
        path = f"{cls.__module__}.{cls.__qualname__}"
        if recorder is not None and cls is CheckpointFunction:
            args = (recorder.modules.pinned(args[0]), *args[1:])
        if recorder is None or path.startswith(_PLUMBING) or not _sees(recorder):
            return function(*args, **kwargs)
        op = Op(cls.__name__, f"{path}.apply", "torch", "custom", shows_inside=True)
        return record_call(recorder, op, function, args, kwargs)

    return classmethod(call_function)


def _noting_escapes(start: Callable[..., None]) -> Callable[..., None]:
    def start_context(context: Any, /, *args: Any) -> None:
        start(context, *args)
        recorder, cls = running_recorder(), getattr(context, "_forward_cls", Function)
        came_through_us = sys._getframe(1).f_code.co_filename.startswith(OWN_FOLDERS)
        if recorder and not came_through_us and not cls.__module__.startswith("torch.") and _sees(recorder):
            recorder.note(_ESCAPED.format(cls.__name__))

    return start_context


def _noting(note: str, call: Any) -> Callable[..., Any]:
    def call_unseen(program: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorder = running_recorder()
        if recorder is not None and recorder.sees_ops():
            recorder.note(note)
        return call(program, *args, **kwargs)

    return call_unseen


_NOTEWORTHY = (*_HAS_FAST_PATH, torch.jit.ScriptModule)
_MODULE_CALL = Patch(torch.nn.Module, "_call_impl", _watching_modules)
_NEW_CONTEXT: AbstractContextManager[None] = nullcontext()
if isinstance(vars(Function)["apply"], classmethod):
    # `Function.apply` calls this one, so it also serves an `apply` that was bound to a name before the capture.
    _FUNCTION_APPLY = Patch(_SingleLevelFunction, "apply", _watching_functions)
else:  # From PyTorch 2.14 on it is compiled, and such a name leads straight there.
    _FUNCTION_APPLY = Patch(Function, "apply", _watching_functions)
    _NEW_CONTEXT = Patch(BackwardCFunction, "__init__", _noting_escapes)
_SCRIPT_CALL = Patch(torch._C.ScriptFunction, "__call__", functools.partial(_noting, _SCRIPTED))
_GRAPH_REPLAY = Patch(torch.cuda.CUDAGraph, "replay", functools.partial(_noting, _REPLAYED))
