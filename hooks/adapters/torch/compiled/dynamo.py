"""Follows a thread in and out of `torch.compile`.

Dynamo would trace the capture's own code, and so compile something else. While it is on, the recorder
steps aside, and is told only of each call of a compiled graph. It steps in again inside a disabled function.
"""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, wraps
from types import FrameType
from typing import Any

import torch
from torch import fx

from opscope.hooks.adapters.torch.compiled import internals
from opscope.hooks.import_watch import when_imported
from opscope.hooks.ops.traits import STORAGE_VIEW, UNINITIALISED, traits_of
from opscope.hooks.recording import autograd_hooks
from opscope.hooks.recording.patch import Patch, PatchSet
from opscope.hooks.recording.recorder import Interceptor, Recorder, own_recorder

_NOT_SEEN = "ops inside torch.compile are not seen"
_RUN_EAGERLY = "Set TORCH_COMPILE_DISABLE=1 to audit them as eager code"
_BOOKKEEPING = ("item", "_local_scalar_dense", "is_nonzero", "lift_fresh", "result_type", "_assert_async")

_traced: dict[str, tuple[fx.GraphModule, list[torch.Tensor]]] = {}
"""Copies of the graphs that have been compiled and not yet called, by their ids."""


class _Thread(threading.local):
    watch: _Watch | None = None


_thread = _Thread()


@contextmanager
def watch(recorder: Recorder, interceptor: Interceptor, step_hook: PatchSet) -> Iterator[None]:
    """`step_hook` is the one on optimizers, which Dynamo would trace too."""
    outer, _thread.watch = _thread.watch, _Watch(recorder, interceptor, step_hook)
    with ExitStack() as stack:
        stack.callback(setattr, _thread, "watch", outer)
        stack.callback(when_imported(internals.DYNAMO, lambda: _attach(recorder, stack)))
        stack.enter_context(_EXPORT)
        stack.enter_context(_MODULE_COMPILE)
        yield


def _attach(recorder: Recorder, stack: ExitStack) -> None:
    if not (patches := _patches()):
        recorder.unseen(_unsupported("if the program calls torch.compile, its ops"), _RUN_EAGERLY)
    for patch in patches:
        stack.enter_context(patch)


@cache
def _patches() -> list[PatchSet]:
    switch = internals.patch_switch(_on_switch)
    if switch is None or internals.missing():
        return [switch] if switch else []
    for hook in autograd_hooks.HOOKS:
        internals.never_compile(hook)
    return [switch, internals.patch_backend_call(_copying), internals.patch_frame_compiler(_unlogged)]


def _unsupported(what: str) -> str:
    return f"PyTorch {torch.__version__} lacks {internals.missing()[0]}, so {what} are not seen"


class _Watch:
    def __init__(self, recorder: Recorder, interceptor: Interceptor, step_hook: PatchSet) -> None:
        self._recorder, self._interceptor, self._step_hook = recorder, interceptor, step_hook
        self._frames: dict[FrameType, ExitStack] = {}
        """The wrappers that have switched the compiler, each with what undoes our part when it ends."""
        self._aside: ExitStack | None = None
        self._compiler: Any = None
        self._is_logging = self._is_compiled = self._has_updated = False
        self.busy_depth = 0

    def switch(self, frame: FrameType, compiler: Any) -> None:
        if (undo := self._frames.pop(frame, None)) is not None:
            undo.close()
            return
        undo = self._frames[frame] = ExitStack()
        if self.busy_depth or (compiler is None and not self._aside):
            return
        if internals.missing():
            if not self._aside:
                self._recorder.unseen(_unsupported("ops inside torch.compile"), _RUN_EAGERLY)
                undo.enter_context(self._set_aside(True))
        elif internals.is_compiling():
            return
        elif compiler is not None:
            if self._aside or own_recorder() is self._recorder:
                undo.enter_context(self._compiling(compiler))
        elif found := internals.compiled_graph_in(frame):
            name, cell = found
            if not isinstance(cell.cell_contents, _Recorded):
                self._wrap(name, cell)
        elif torch._C._current_graph_task_id() < 0:
            undo.enter_context(self._set_aside(False))

    def call(self, code: _Recorded, args: tuple[Any, ...]) -> Any:
        if self.busy_depth or not self._aside:
            return code.compiled(*args)
        parameters = [each for each in (*args, *code.region.held) if isinstance(each, torch.nn.Parameter)]
        versions = [each._version for each in parameters]
        with self.busy():
            if not self._recorder.sees_ops():
                result = code.compiled(*args)
            elif internals.compiles_autograd():
                self._recorder.unseen(f"{_NOT_SEEN} with compiled autograd", "Turn compiled_autograd off")
                result = code.compiled(*args)
            else:
                caller = internals.compiled_frame_above(sys._getframe())
                result = code.region.record(self._recorder, self._interceptor, code.compiled, args, caller)
        self._has_updated |= versions != [each._version for each in parameters]
        return result

    @contextmanager
    def busy(self) -> Iterator[None]:
        """While a graph is compiled or called, its ops are not the program's eager ones."""
        self.busy_depth += 1
        self._update_log()
        try:
            yield
        finally:
            self.busy_depth -= 1
            self._update_log()

    @contextmanager
    def _compiling(self, compiler: Any) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(setattr, self, "_compiler", self._compiler)
            self._compiler = compiler
            if not self._is_compiled:
                stack.enter_context(self._outermost())
            stack.enter_context(self._set_aside(True))
            yield

    @contextmanager
    def _outermost(self) -> Iterator[None]:
        recorder = self._recorder
        if recorder.recording and recorder.filters.level != "op":
            recorder.unseen("modules inside torch.compile are not seen", "Record at the level of ops")
        elif recorder.sees_ops():
            self._is_logging = internals.start_op_log()
            if not self._is_logging:
                recorder.unseen("ops at graph breaks are not seen under a profiler", "Turn the profiler off")
        self._is_compiled = True
        try:
            yield
        finally:
            self._is_compiled = False
            if self._is_logging:
                self._is_logging = False
                self._report_eager_ops(Counter(filter(_computes, internals.finish_op_log())))
            if self._has_updated:  # An optimizer has stepped.
                self._has_updated = False
                recorder.step()

    @contextmanager
    def _set_aside(self, aside: bool) -> Iterator[None]:
        was_aside = self._aside is not None
        self._move(aside)
        try:
            yield
        finally:
            self._move(was_aside)

    def _move(self, aside: bool) -> None:
        if aside and self._aside is None:
            self._aside = ExitStack()
            self._aside.enter_context(self._recorder.stepped_aside())
            self._aside.enter_context(self._step_hook.suspended())
        elif not aside and self._aside is not None:
            self._aside.close()
            self._aside = None
        self._update_log()

    def _update_log(self) -> None:
        if self._is_logging:
            internals.set_op_log(self._aside is not None and not self.busy_depth)

    def _wrap(self, name: str, cell: Any) -> None:
        from opscope.hooks.adapters.torch.compiled.graph import copied
        from opscope.hooks.adapters.torch.compiled.region import Region

        backend = internals.backend_of(self._compiler)
        advice = "Call torch.compiler.reset() first"
        with self.busy():
            has_run = name not in _traced
            if has_run and (earlier := internals.find_graph(name)):
                _traced[name] = copied(earlier)
                if self._recorder.sink.opens_regions and not isinstance(backend.function, str):
                    what = f"how {backend.name} changed a graph that it compiled beforehand is not seen"
                    self._recorder.unseen(what, advice)
            if name in _traced:
                cell.cell_contents = _Recorded(
                    cell.cell_contents, Region(*_traced.pop(name), backend, has_run)
                )
            else:
                self._recorder.unseen("ops inside a graph that was compiled beforehand are not seen", advice)

    def _report_eager_ops(self, ops: Counter[str]) -> None:
        if ops:
            names = ", ".join(name for name, _ in ops.most_common(6)) + (
                " and others" if len(ops) > 6 else ""
            )
            self._recorder.unseen(
                f"ops that torch.compile left to eager execution are not seen: {names}",
                "Put them under torch.compiler.disable. TORCH_LOGS=graph_breaks shows where they are",
            )


def _computes(op: str) -> bool:
    traits = traits_of(op)
    return not (op in _BOOKKEEPING or traits.moves or traits.skip in (UNINITIALISED, STORAGE_VIEW))


class _Recorded:
    """A graph's compiled code. It stays in place, and outside a capture it only passes the call on."""

    def __init__(self, compiled: Callable[..., Any], region: Any) -> None:
        self.compiled, self.region = compiled, region

    def __call__(self, *args: Any) -> Any:
        watch = _thread.watch
        return watch.call(self, args) if watch else self.compiled(*args)


def _on_switch(frame: FrameType, compiler: Any) -> None:
    if watch := _thread.watch:
        watch.switch(frame, compiler)


def _copying(call_backend: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(call_backend)
    def copy_and_compile(output: Any, graph: fx.GraphModule, inputs: Any) -> Any:
        from opscope.hooks.adapters.torch.compiled.graph import copied

        name, watch = internals.graph_id(graph), _thread.watch
        copy = copied(graph) if name and watch and watch.busy_depth == 1 else None
        compiled = call_backend(output, graph, inputs)
        if name and copy:
            _traced[name] = copy
        return compiled

    return copy_and_compile


def _unlogged(compile_frame: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(compile_frame)
    def compile_unlogged(*args: Any, **kwargs: Any) -> Any:
        with _thread.watch.busy() if _thread.watch else nullcontext():
            return compile_frame(*args, **kwargs)

    return compile_unlogged


def _unwatched(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def call_unwatched(*args: Any, **kwargs: Any) -> Any:
        recorder, watch = own_recorder(), _thread.watch
        with ExitStack() as stack:
            if recorder and watch:
                stack.enter_context(recorder.stepped_aside())
                stack.enter_context(watch.busy())
            return function(*args, **kwargs)

    return call_unwatched


_EXPORT = Patch(torch.export, "export", _unwatched)
"""It only traces. The program that it gives is seen when it is run."""
_MODULE_COMPILE = Patch(torch.nn.Module, "compile", _unwatched)
"""It would keep the recorder's patch of the module's call, for Dynamo to trace."""
