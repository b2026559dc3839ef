"""Brings PyTorch's functions to the recorder.

A function mode sees every public function under the name that the user called it by, on any device. It is
on the stack only while records are wanted.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import _current_graph_task_id, _is_tracing
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from opscope.hooks.adapters.torch.capture.autograd import is_inside_an_op
from opscope.hooks.adapters.torch.capture.op_catalog import Ops, Role, classify
from opscope.hooks.adapters.torch.device import async_read
from opscope.hooks.ops.op import Op
from opscope.hooks.recording.recorder import Recorder

_SECOND_ORDER = (
    "the ops that differentiate a gradient (create_graph=True) are not seen",
    "torch.autograd.gradgradcheck can check those",
)
_NO_FORWARD = (
    "a backward pass is not seen, because its forward pass ran outside the capture",
    "Run the forward pass inside it too",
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
        if known is _PASSIVE or not sees(self.recorder):
            return function(*args, **kwargs)
        if type(known) is Ops:
            if self._starting_in is not None and self._starting_in == _current_graph_task_id():
                return function(*args, **kwargs)
            if known.transfers:
                function = functools.partial(async_read.transfer, function)
            in_place = kwargs and (kwargs.get("inplace") or kwargs.get("out") is not None)
            return self.recorder.record(known.in_place if in_place else known.plain, function, args, kwargs)
        if known is Role.GRADIENT:
            return self._gradient(function, *args)
        if not _STOCK_TYPES.issuperset(kinds):  # A subclass must get its own turn at the function.
            if known is Role.BACKWARD:
                return function(*args, **kwargs)
            op = Op(function.__name__, f"{function.__module__}.{function.__name__}", "torch")
            return self.recorder.record(op, function, args, kwargs)
        if known is Role.BACKWARD and self.recorder.sees_ops():
            if kwargs.get("create_graph"):
                self.recorder.unseen(*_SECOND_ORDER)
            if not self.recorder.has_seen_calls:
                self.recorder.unseen(*_NO_FORWARD)
        try:
            with _stack([Mode(self.recorder, _current_graph_task_id()) if known is Role.BACKWARD else self]):
                return undispatched(function)(*args, **kwargs)
        except Exception as error:
            if known is Role.BACKWARD:
                self.recorder.backward_failed(error)
            raise

    def _gradient(self, read: Callable[[Any], Any], tensor: torch.Tensor) -> Any:
        gradient = read(tensor)
        if gradient is not None:
            self.recorder.provenance.hand_over_gradient(tensor, gradient)
        return gradient


@contextmanager
def intercept(recorder: Recorder) -> Iterator[None]:
    if recorder.filters.level == "op" or recorder.bypass:
        remove_mode(recorder)
        put_lowest(Mode(recorder))
    try:
        yield
    finally:
        remove_mode(recorder)


def put_lowest(mode: TorchFunctionMode) -> None:
    """Below the user's own modes, which they will pop. PyTorch keeps the default device lowest."""
    if not torch._C._len_torch_function_stack():
        torch._C._push_on_torch_function_stack(mode)
        return
    others = _set_stack([])
    lowest = 1 if others and isinstance(others[0], DeviceContext) else 0
    _set_stack([*others[:lowest], mode, *others[lowest:]])


def drop_mode(mode: TorchFunctionMode) -> bool:
    """Says whether it was on the stack."""
    if not torch._C._len_torch_function_stack():
        return False
    top = torch._C._pop_torch_function_stack()
    if top is mode:
        return True
    was_there = drop_mode(mode)
    torch._C._push_on_torch_function_stack(top)
    return was_there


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


def sees(recorder: Recorder) -> bool:
    return (
        (recorder.sees_ops() or recorder.bypasses_ops())
        and not _is_tracing()
        and (_current_graph_task_id() < 0 or not is_inside_an_op())
    )


def role_of(function: Any) -> Role | Ops:
    return _known.get(function) or _learn(function)


def _learn(function: Any) -> Role | Ops:
    if len(_known) > _MOST_FUNCTIONS:
        _known.clear()
    known = _known[function] = classify(function)
    return known


def undispatched(function: Any) -> Callable[..., Any]:
    """A twin of a Python function that does not hand itself to the mode, so the mode may stay on inside."""
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    names = function.__globals__ | dict.fromkeys(checks, lambda *_: False)
    twin = types.FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin
