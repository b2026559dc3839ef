"""The patches that bring MindSpore's ops, cells and compiled regions to the recorder."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import mindspore as ms
from mindspore import nn, ops
from mindspore.graph import api, jit_trace
from mindspore.graph.jit_context import jit_context

from opscope.hooks.adapters.mindspore import op_catalog, precision
from opscope.hooks.adapters.mindspore.autograd import AUTOGRAD
from opscope.hooks.adapters.mindspore.code_patch import Args, Function, Kwargs, patch_calls
from opscope.hooks.adapters.mindspore.primitives import settings_of
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.ops.op import Op
from opscope.hooks.recording.patch import PatchSet, Reversible
from opscope.hooks.recording.recorder import Interceptor, Recorder, running_recorder

_executor = api._pynative_executor


def _listening() -> Recorder | None:
    """The recorder that wants an op now. A gradient written in Python is part of its op's backward."""
    recorder = running_recorder()
    if recorder is None or not recorder.sees_ops() or jit_context():
        return None
    return None if AUTOGRAD.in_backward() and not _executor.requires_grad() else recorder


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
    with precision.inside(cell):
        if op_catalog.is_scaffolding(cell):
            return call(*args, **kwargs)
        return recorder.call_module(
            adapter("mindspore", Interceptor), cell, partial(call, cell), args[1:], kwargs
        )


def _run_backward(call: Function, args: Args, kwargs: Kwargs) -> Any:
    try:
        return call(*args, **kwargs)
    except Exception as error:
        if recorder := running_recorder():
            recorder.backward_failed(error)
        raise


def _op_patches() -> Iterator[Reversible]:
    for owner, name, op in op_catalog.functions():
        yield patch_calls(owner, name, partial(_call_function, op))
    for cls in op_catalog.primitive_classes():
        yield patch_calls(cls, "__call__", _call_primitive)
    yield patch_calls(ms._Function, "apply", _call_custom)
    yield patch_calls(nn.Cell, "_call_custom_bprop", _call_custom)
    yield patch_calls(nn.Cell, "__call__", _call_cell)
    yield patch_calls(type(_executor), "grad", _run_backward)


OPS = PatchSet(_op_patches)


def _note_compiled(name: str, how: str) -> None:
    if recorder := running_recorder():
        recorder.unseen(f"{name} ran {how}; its ops are not seen", "Run it in PyNative mode, without jit")


def _name(function: Any) -> str:
    return str(getattr(function, "__qualname__", type(function).__name__))


def _run_compiled(name: str, how: str, call: Function, args: Args, kwargs: Kwargs) -> Any:
    _note_compiled(name, how)
    with OPS.suspended():  # The compiler reads each function's source, which must be its own.
        return call(*args, **kwargs)


def _call_jit(call: Function, args: Args, kwargs: Kwargs) -> Any:
    how = "in graph mode" if ms.context._get_mode() == ms.GRAPH_MODE else "under ms.jit"
    return _run_compiled(_name(args[0].fn), how, call, args, kwargs)


def _call_graph(call: Function, args: Args, kwargs: Kwargs) -> Any:
    return _run_compiled(_name(args[0]), "in graph mode", call, args, kwargs)


def _compile(call: Function, args: Args, kwargs: Kwargs) -> Any:
    with OPS.suspended():
        return call(*args, **kwargs)


def _begin_trace(call: Function, args: Args, kwargs: Kwargs) -> Any:
    _note_compiled(args[0].partition("#")[0], "under ms.jit")
    return call(*args, **kwargs)


_bytecode_regions: list[ExitStack] = []


def _enter_bytecode(call: Function, args: Args, kwargs: Kwargs) -> Any:
    _note_compiled(_name(args[0].fn), "under ms.jit")
    _bytecode_regions.append(ExitStack())
    _bytecode_regions[-1].enter_context(OPS.suspended())
    return call(*args, **kwargs)


def _exit_bytecode(call: Function, args: Args, kwargs: Kwargs) -> Any:
    with _bytecode_regions.pop() if _bytecode_regions else ExitStack():
        return call(*args, **kwargs)


class _Synchronous:
    """Prepares each op in the thread that calls it. Each result is read at once, so a queue only delays."""

    def apply(self) -> None:
        self._was_already = _executor.disable_frontend_and_bprop_pipeline()

    def undo(self) -> None:
        if not self._was_already:
            _executor.enable_frontend_and_bprop_pipeline()


REGIONS = PatchSet(
    lambda: [
        _Synchronous(),
        patch_calls(api._JitExecutor, "__call__", _call_jit),
        patch_calls(nn.Cell, "compile_and_run", _call_graph),
        patch_calls(api._JitExecutor, "compile_frontend", _compile),
        patch_calls(api._CellGraphExecutor, "compile", _compile),
        patch_calls(jit_trace, "_jit_trace_begin", _begin_trace),
        patch_calls(api.PIJitCaptureContext, "__enter__", _enter_bytecode),
        patch_calls(api.PIJitCaptureContext, "__exit__", _exit_bytecode),
    ]
)
