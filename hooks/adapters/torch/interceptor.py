"""What the recorder needs from PyTorch."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.checkpoint import _StopRecomputationError

from opscope.hooks.adapters.torch.capture import autograd, collectives, dynamo, function_mode, patches
from opscope.hooks.adapters.torch.capture.precision import settings_in_force
from opscope.hooks.adapters.torch.device import async_read
from opscope.hooks.frameworks.interceptor import Interceptor
from opscope.hooks.ops.arguments import Constant
from opscope.hooks.ops.record import TensorEntry
from opscope.hooks.recording.patch import Patch
from opscope.hooks.recording.recorder import Recorder, own_recorder
from opscope.hooks.recording.tensor_reader import Read
from opscope.hooks.tensors.dtypes import numpy_dtype
from opscope.hooks.tensors.layout import Layout, layout_of, memory_at

_STEP_IN_BACKWARD = "an optimizer's step inside a backward pass ends no step; call step() to end one"
_CONSTANTS = {
    torch.dtype: "dtype",
    torch.device: "device",
    torch.layout: "layout",
    torch.memory_format: "memory_format",
}
_NO_DISPATCH = torch.Tensor.__torch_dispatch__
_STOCK_TYPES = (torch.Tensor, torch.nn.Parameter)
_SURELY_REAL = 1 << 40
"""A tensor that has given up its memory has its offset for an address, and no offset is this large."""


class TorchInterceptor(Interceptor):
    framework = "torch"
    tensor_types = (torch.Tensor,)
    folders = (os.path.dirname(torch.__file__),)

    def describe(self, tensor: Any) -> TensorEntry:
        shape: tuple[int, ...] = ()
        strides: tuple[int, ...] = ()
        with suppress(RuntimeError):  # A nested or lazy tensor has no shape, and a compressed one no strides.
            shape = tuple(tensor.shape)
            strides = tensor.stride()
        if type(tensor) not in _STOCK_TYPES and not all(type(length) is int for length in shape + strides):
            shape, strides = tuple(length if type(length) is int else -1 for length in shape), ()
        device = "cpu" if tensor.is_cpu else str(tensor.device)
        return TensorEntry(shape, strides, _name(tensor.dtype), device, tensor.requires_grad)

    def describe_fast(self, tensor: Any) -> tuple[TensorEntry, Layout | None, int]:
        if type(tensor) not in _STOCK_TYPES or tensor.is_neg():
            return self.describe(tensor), None, 0
        try:
            layout, address = _layout(tensor.shape, tensor.stride(), tensor.dtype), tensor.data_ptr()
        except (RuntimeError, NotImplementedError, TypeError):  # A symbolic shape cannot be hashed.
            return self.describe(tensor), None, 0
        if layout is None or (address < _SURELY_REAL and (tensor.is_meta or not _has_memory(tensor))):
            return self.describe(tensor), None, 0
        device = "cpu" if tensor.is_cpu else _name(tensor.device)
        return (
            TensorEntry(layout.shape, layout.strides, layout.dtype, device, tensor.requires_grad),
            layout,
            address,
        )

    def speed_up(self, read: Read, in_one_pass: Callable[[int, bytes], bytes | None]) -> Read:
        try:
            from opscope.hooks.adapters.torch.capture.quick_read import read as read_quickly
        except ImportError:  # It was installed where there is no C compiler.
            return read
        return functools.partial(read_quickly, (*_STOCK_TYPES, _layout, in_one_pass, TensorEntry, read))

    def host_array(self, tensor: Any) -> NDArray[Any] | None:
        # `.numpy()` is slower, is seen by dispatch modes, and forbids resizing the storage ever after.
        dtype = _numpy_dtype(tensor.dtype)
        if dtype is None or not tensor.is_cpu or not _has_memory(tensor):
            return None
        strides = [stride * dtype.itemsize for stride in tensor.stride()]
        array: NDArray[Any] = np.ndarray(tensor.shape, dtype, memory_at(tensor.data_ptr()), 0, strides)
        if dtype.kind == "c" and tensor.is_conj():
            array = np.asarray(array.conj())
        return np.asarray(-array) if tensor.is_neg() else array

    def kind_of(self, tensor: Any) -> str:
        if _has_memory(tensor) and async_read.is_in_a_graph(tensor):
            return "a CUDA graph's"
        if tensor.is_nested or tensor.is_quantized:
            return "nested" if tensor.is_nested else "quantized"
        if tensor.layout is not torch.strided:
            return _name(tensor.layout)
        if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return "torch.func"
        if torch._C._functorch.is_legacy_batchedtensor(tensor):
            return "vectorized"
        return f"{_name(tensor.dtype)} {type(tensor).__name__}"

    def memory(self, tensor: Any) -> Any:
        try:
            return tensor.untyped_storage()
        except (RuntimeError, NotImplementedError):
            return tensor

    @contextmanager
    def attach(self, recorder: Recorder) -> Iterator[None]:
        def end_step(*_: object) -> None:
            if self.in_backward():
                recorder.note(_STEP_IN_BACKWARD)
            elif recorder.on_own_thread and not _is_called_by_itself(sys._getframe(1)):
                recorder.step()

        with (
            register_optimizer_step_post_hook(end_step),
            dynamo.step_aside(),
            collectives.watch(recorder),
            _SWAP,
        ):
            try:
                yield
            finally:
                function_mode.remove_mode(
                    recorder
                )  # PyTorch puts it back if it was removed from inside a hook.

    @contextmanager
    def intercept(self, recorder: Recorder) -> Iterator[None]:
        with patches.applied(), function_mode.intercept(recorder):
            yield

    unseen = torch._C.DisableTorchFunction

    def works_for(self, recorder: Recorder) -> bool:
        return function_mode.has_mode(recorder)

    def constant(self, value: Any) -> Constant | None:
        kind = _CONSTANTS.get(type(value))
        return None if kind is None else Constant(kind, _name(value))

    precision = staticmethod(settings_in_force)

    def submodules(self, module: Any) -> Iterable[tuple[str, Any]]:
        if not issubclass(type(module), torch.nn.Module) or "_modules" not in vars(module):
            return ()
        return _descendants(module, "", {id(module)})

    before_call = staticmethod(autograd.before_call)  # type: ignore[assignment]
    watch_backward = staticmethod(autograd.watch_backward)

    def in_backward(self) -> bool:
        return torch._C._current_graph_task_id() >= 0

    def is_control_flow(self, error: BaseException) -> bool:
        return isinstance(error, _StopRecomputationError)

    def version(self, tensor: Any) -> int | None:
        return None if tensor.is_inference() else int(tensor._version)

    def summarize_on_device(self, tensor: Any, layout: Layout | None) -> Callable[[], bytes | None] | None:
        return async_read.summarize(tensor, layout) if layout or _is_on_accelerator(tensor) else None

    def copy_from_device(self, tensor: Any) -> Callable[[], NDArray[Any]] | None:
        return async_read.copy_to_host(tensor) if _is_on_accelerator(tensor) else None

    def versions(self) -> dict[str, str]:
        return {"torch": str(torch.__version__), **async_read.versions()}

    def rank(self) -> int | None:
        joined = torch.distributed.is_available() and torch.distributed.is_initialized()
        return torch.distributed.get_rank() if joined else None


@functools.cache
def _name(constant: Any) -> str:
    return str(constant).removeprefix("torch.")


@functools.cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any] | None:
    try:
        return numpy_dtype(_name(dtype))
    except ValueError:
        return None


@functools.lru_cache(maxsize=4096)
def _layout(shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype) -> Layout | None:
    return layout_of(tuple(shape), strides, _name(dtype))


def _has_memory(tensor: Any) -> bool:
    """Whether it is dense and has memory of its own, which it has not given up."""
    if type(tensor).__torch_dispatch__ is not _NO_DISPATCH or tensor.is_nested or is_lazy(tensor):
        return False
    try:
        return bool(tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize or not tensor.numel())
    except (RuntimeError, NotImplementedError):
        return False


def _is_on_accelerator(tensor: Any) -> bool:
    return not tensor.is_meta and _numpy_dtype(tensor.dtype) is not None and _has_memory(tensor)


def _descendants(module: torch.nn.Module, prefix: str, ancestors: set[int]) -> Iterator[tuple[str, Any]]:
    """As `named_modules(remove_duplicate=False)`, which never ends if a module refers to its parent."""
    for name, child in module._modules.items():
        if child is not None and id(child) not in ancestors:
            yield prefix + name, child
            yield from _descendants(child, f"{prefix}{name}.", ancestors | {id(child)})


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
            recorder.origins.forget(t1)
            recorder.origins.forget(t2)
        swap(t1, t2)

    return swap_tensors


_SWAP = Patch(torch.utils, "swap_tensors", _letting_go)
ADAPTER = TorchInterceptor()
