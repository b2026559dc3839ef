"""The detours that bring MindSpore's ops, cells and compiled regions to the recorder."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import mindspore as ms
from mindspore import nn, ops
from mindspore._c_expression import MixedPrecisionType
from mindspore._c_expression.amp import get_curr_amp_strategy
from mindspore.graph import api, jit_trace
from mindspore.graph.jit_context import jit_context

from opscope.hooks.adapters.mindspore import op_catalog
from opscope.hooks.adapters.mindspore.code_patch import (
    Args,
    Detour,
    Detours,
    Function,
    Kwargs,
    detour,
)
from opscope.hooks.adapters.mindspore.primitives import settings_of
from opscope.hooks.frameworks.interceptor import Interceptor, Op
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.recording.forward import describe_error
from opscope.hooks.recording.recorder import Recorder, running_recorder

_executor = api._pynative_executor
_LOWERED = {MixedPrecisionType.FP16: ms.float16, MixedPrecisionType.BF16: ms.bfloat16}


class _ThreadState(threading.local):
    lowered: Any = None
    """The dtype that the innermost cell with `to_float` casts its ops' inputs to."""


_thread = _ThreadState()


def lowered_dtype() -> Any:
    """The dtype that MindSpore may cast an op's inputs to now, without a call that could be seen."""
    strategy = get_curr_amp_strategy()
    return _thread.lowered if strategy is None else strategy.get_amp_dtype()


def in_backward() -> bool:
    return bool(_executor.get_current_autodiff_engine_id() >= 0)


def _listening() -> Recorder | None:
    """The recorder that wants an op now. A gradient written in Python is part of its op's backward."""
    recorder = running_recorder()
    if recorder is None or not recorder.sees_ops() or jit_context():
        return None
    return None if in_backward() and not _executor.requires_grad() else recorder


def _call_function(op: Op, function: Function, args: Args, kwargs: Kwargs) -> Any:
    recorder = _listening()
    return function(*args, **kwargs) if recorder is None else recorder.call(op, function, args, kwargs)


def _call_primitive(call: Function, args: Args, kwargs: Kwargs) -> Any:
    """The record has the call's arguments by position, and the constructor's by name."""
    primitive, recorder = args[0], _listening()
    if recorder is None or (op := op_catalog.primitive_op(primitive.__class__)) is None:
        return call(*args, **kwargs)
    if isinstance(primitive, ops.Custom):
        op = op_catalog.custom_op(type(primitive), primitive.func_name)
    if kwargs:
        bound = inspect.signature(call).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, bound.kwargs
    settings = settings_of(primitive) if op.kind != "custom" else {}
    return recorder.call(op, lambda *given, **_: call(primitive, *given, **kwargs), args[1:], settings)


def _call_custom(call: Function, args: Args, kwargs: Kwargs) -> Any:
    """For a `_Function`, or a cell with a `bprop`. MindSpore's own serve recomputation."""
    cls = args[0] if isinstance(args[0], type) else type(args[0])
    if op_catalog.is_mindspores(cls):
        return call(*args, **kwargs)
    return _call_function(
        op_catalog.custom_op(cls, shows_inside=True), partial(call, args[0]), args[1:], kwargs
    )


def _call_cell(call: Function, args: Args, kwargs: Kwargs) -> Any:
    cell, recorder = args[0], running_recorder()
    if recorder is None or jit_context():
        return call(*args, **kwargs)
    outer = _thread.lowered
    if cell.mixed_precision_type is not None:
        _thread.lowered = _LOWERED.get(cell.mixed_precision_type)
    try:
        if op_catalog.is_scaffolding(cell):
            return call(*args, **kwargs)
        return recorder.call_module(
            adapter("mindspore", Interceptor), cell, partial(call, cell), args[1:], kwargs
        )
    finally:
        _thread.lowered = outer


def _run_backward(call: Function, args: Args, kwargs: Kwargs) -> Any:
    try:
        return call(*args, **kwargs)
    except Exception as error:
        if recorder := running_recorder():
            recorder.end_backward(describe_error(error))
        raise


def _op_detours() -> Iterator[Detour]:
    for owner, name, op in op_catalog.functions():
        yield detour(owner, name, partial(_call_function, op))
    for cls in op_catalog.primitive_classes():
        yield detour(cls, "__call__", _call_primitive)
    yield detour(ms._Function, "apply", _call_custom)
    yield detour(nn.Cell, "_call_custom_bprop", _call_custom)
    yield detour(nn.Cell, "__call__", _call_cell)
    yield detour(type(_executor), "grad", _run_backward)


OPS = Detours(_op_detours)


def _note_compiled(name: str, how: str) -> None:
    if recorder := running_recorder():
        recorder.unseen(f"{name} ran {how}; its ops are not seen", "Run it in PyNative mode, without jit")


def _name(function: Any) -> str:
    return str(getattr(function, "__qualname__", type(function).__name__))


def _run_compiled(name: str, how: str, call: Function, args: Args, kwargs: Kwargs) -> Any:
    _note_compiled(name, how)
    with OPS.lifted():  # The compiler reads each function's source, which must be its own.
        return call(*args, **kwargs)


def _call_jit(call: Function, args: Args, kwargs: Kwargs) -> Any:
    how = "in graph mode" if ms.context._get_mode() == ms.GRAPH_MODE else "under ms.jit"
    return _run_compiled(_name(args[0].fn), how, call, args, kwargs)


def _call_graph(call: Function, args: Args, kwargs: Kwargs) -> Any:
    return _run_compiled(_name(args[0]), "in graph mode", call, args, kwargs)


def _compile(call: Function, args: Args, kwargs: Kwargs) -> Any:
    with OPS.lifted():
        return call(*args, **kwargs)


def _begin_trace(call: Function, args: Args, kwargs: Kwargs) -> Any:
    _note_compiled(args[0].partition("#")[0], "under ms.jit")
    return call(*args, **kwargs)


_bytecode_regions: list[ExitStack] = []


def _enter_bytecode(call: Function, args: Args, kwargs: Kwargs) -> Any:
    _note_compiled(_name(args[0].fn), "under ms.jit")
    _bytecode_regions.append(ExitStack())
    _bytecode_regions[-1].enter_context(OPS.lifted())
    return call(*args, **kwargs)


def _exit_bytecode(call: Function, args: Args, kwargs: Kwargs) -> Any:
    with _bytecode_regions.pop() if _bytecode_regions else ExitStack():
        return call(*args, **kwargs)


class _Synchronous:
    """Prepares each op in the thread that calls it. Each result is read at once, so a queue only delays."""

    def lay(self) -> None:
        self._was_already = _executor.disable_frontend_and_bprop_pipeline()

    def lift(self) -> None:
        if not self._was_already:
            _executor.enable_frontend_and_bprop_pipeline()


REGIONS = Detours(
    lambda: [
        _Synchronous(),
        detour(api._JitExecutor, "__call__", _call_jit),
        detour(nn.Cell, "compile_and_run", _call_graph),
        detour(api._JitExecutor, "compile_frontend", _compile),
        detour(api._CellGraphExecutor, "compile", _compile),
        detour(jit_trace, "_jit_trace_begin", _begin_trace),
        detour(api.PIJitCaptureContext, "__enter__", _enter_bytecode),
        detour(api.PIJitCaptureContext, "__exit__", _exit_bytecode),
    ]
)
