"""Sees MindSpore's ops in PyNative mode, however they are called."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import mindspore as ms
import numpy as np
from mindspore.communication.management import GlobalComm, get_rank
from mindspore.experimental import optim
from numpy.typing import NDArray

from opscope.hooks.adapters.mindspore import op_catalog, patches
from opscope.hooks.adapters.mindspore.autograd import AUTOGRAD
from opscope.hooks.adapters.mindspore.tensors import ADAPTER as TENSORS
from opscope.hooks.frameworks.reader import TensorReader, Unreadable
from opscope.hooks.recording.patch import Patch
from opscope.hooks.recording.recorder import Interceptor, Recorder, running_recorder
from opscope.hooks.tensors.layout import memory_order


class MindSporeReader(TensorReader):
    def host_array(self, tensor: Any) -> NDArray[Any]:
        if tensor.has_init or tensor.is_meta:  # To read an unfilled tensor would draw its random values.
            raise Unreadable("uninitialised")
        try:
            array = TENSORS.to_numpy(tensor)
        except ValueError:
            raise Unreadable(str(tensor.dtype)) from None
        if tensor.is_contiguous():
            return array
        order = memory_order(tensor.stride())  # MindSpore has copied it into row-major order.
        return np.ascontiguousarray(array.transpose(order)).transpose(np.argsort(order))


class MindSporeInterceptor(Interceptor):
    folders = (os.path.dirname(ms.__file__),)
    reader = MindSporeReader(TENSORS)
    autograd = AUTOGRAD

    @contextlib.contextmanager
    def intercept(self, recorder: Recorder) -> Iterator[None]:
        with patches.REGIONS, patches.OPS:
            yield

    @contextlib.contextmanager
    def attach(self, recorder: Recorder) -> Iterator[None]:
        with _CLASSIC_STEP, _EXPERIMENTAL_STEP:
            if GlobalComm.INITED:
                recorder.rank = int(get_rank())
            yield

    def submodules(self, module: Any) -> Iterable[tuple[str, Any]]:
        is_model = isinstance(module, ms.nn.Cell) and not op_catalog.is_scaffolding(module)
        return _cells_in(module, "", (module,)) if is_model else ()

    def works_for(self, recorder: Recorder) -> bool:
        return AUTOGRAD.in_backward()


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
