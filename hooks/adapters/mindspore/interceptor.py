"""Sees MindSpore's ops in PyNative mode, however they are called."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import mindspore as ms
import numpy as np
from mindspore._c_expression import TensorPy
from mindspore.common.recompute import _StopRecomputationError
from mindspore.communication.management import GlobalComm, get_rank
from mindspore.experimental import optim
from mindspore.graph.api import _pynative_executor as executor
from numpy.typing import NDArray

from opscope.hooks.adapters.mindspore import autograd, op_catalog, patches
from opscope.hooks.adapters.mindspore.runtime import ADAPTER as RUNTIME
from opscope.hooks.adapters.mindspore.runtime import device_of
from opscope.hooks.adapters.mindspore.tensors import ADAPTER as TENSORS
from opscope.hooks.adapters.mindspore.tensors import can_have_gradient
from opscope.hooks.frameworks.interceptor import Interceptor
from opscope.hooks.ops.arguments import Constant
from opscope.hooks.ops.record import TensorEntry, memory_order
from opscope.hooks.recording.patch import Patch
from opscope.hooks.recording.recorder import Recorder, running_recorder

if TYPE_CHECKING:
    from opscope.hooks.recording.backward import Backward


class MindSporeInterceptor(Interceptor):
    framework = "mindspore"
    tensor_types = (TensorPy,)
    folders = (os.path.dirname(ms.__file__),)

    def describe(self, tensor: Any) -> TensorEntry:
        dtype = str(TENSORS.dtype_name(tensor.dtype))
        requires_grad = tensor._requires_grad and can_have_gradient(tensor)
        return TensorEntry(
            tensor.shape, tuple(tensor.stride()), dtype, device_of(tensor.device), requires_grad
        )

    def host_array(self, tensor: Any) -> NDArray[Any] | None:
        if (
            tensor.has_init or tensor.is_meta
        ):  # Reading one that is not filled yet would draw its random values.
            return None
        try:
            array = TENSORS.to_numpy(tensor)
        except ValueError:
            return None
        if tensor.is_contiguous():
            return array
        order = memory_order(tensor.stride())  # MindSpore has copied it into row-major order.
        return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))

    def kind_of(self, tensor: Any) -> str:
        return "uninitialised" if tensor.has_init else str(tensor.dtype)

    @contextlib.contextmanager
    def attach(self, recorder: Recorder) -> Iterator[None]:
        with _CLASSIC_STEP, _EXPERIMENTAL_STEP:
            yield

    @contextlib.contextmanager
    def intercept(self, recorder: Recorder) -> Iterator[None]:
        with patches.REGIONS, patches.OPS:
            yield

    def works_for(self, recorder: Recorder) -> bool:
        return patches.in_backward()

    def constant(self, value: Any) -> Constant | None:
        name = TENSORS.dtype_name(value)
        return Constant("dtype", name) if name else None

    def precision(self, inputs: list[Any]) -> Mapping[str, Any]:
        lowered = patches.lowered_dtype()
        return {} if lowered is None else {"autocast": TENSORS.dtype_name(lowered)}

    def submodules(self, module: Any) -> Iterable[tuple[str, Any]]:
        is_model = isinstance(module, ms.nn.Cell) and not op_catalog.is_scaffolding(module)
        return _cells_in(module, "", (module,)) if is_model else ()

    def before_call(self, inputs: list[Any], may_write: bool) -> Any:
        return autograd.Inputs(inputs) if executor.requires_grad() else None

    def watch_backward(self, before: Any, outputs: list[Any], backward: Backward) -> bool:
        return autograd.watch_backward(before, outputs, backward)

    def in_backward(self) -> bool:
        return patches.in_backward()

    def is_control_flow(self, error: BaseException) -> bool:
        return isinstance(error, _StopRecomputationError)

    def versions(self) -> dict[str, str]:
        return RUNTIME.versions()

    def rank(self) -> int | None:
        return int(get_rank()) if GlobalComm.INITED else None


def _cells_in(cell: Any, prefix: str, around: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    """Not `cells_and_names`, which gives a shared cell only once."""
    for name, child in vars(cell).get("_cells", {}).items():  # It has none early in its `__init__`.
        if child is not None and child not in around and name != "_recompute_cell":
            yield prefix + name, child
            yield from _cells_in(child, f"{prefix}{name}.", (*around, child))


def _ending_step(call: Callable[..., Any]) -> Callable[..., Any]:
    running: list[Any] = []

    @functools.wraps(call)
    def step(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        running.append(optimizer)
        try:
            result = call(optimizer, *args, **kwargs)
        finally:
            running.pop()
        if not running and (recorder := running_recorder()):  # An optimizer may wrap another, as LARS does.
            recorder.step()
        return result

    return step


_CLASSIC_STEP = Patch(ms.nn.Optimizer, "__call__", _ending_step)
_EXPERIMENTAL_STEP = Patch(optim.Optimizer, "__call__", _ending_step)
ADAPTER = MindSporeInterceptor()
