"""One capture, as an adapter sees it: `Interceptor` says what the adapter does, `Recorder` what it may call.

    Interceptor ──► Recorder.call ──► ForwardRecorder ──► Emitter ──► Sink
    Autograd ───────────────────────► Backward ─────────► Emitter ──► Sink

A recorder belongs to the thread that entered it. A capture inside another hides its region from the outer.
"""

from __future__ import annotations

import importlib.metadata
import os
import platform
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from threading import get_ident
from typing import Any

from opscope.hooks.frameworks.reader import TensorReader
from opscope.hooks.frameworks.registry import FRAMEWORKS, Part, adapter, provides
from opscope.hooks.frameworks.runtime import Runtime
from opscope.hooks.import_watch import when_imported
from opscope.hooks.ops.op import Op, Site
from opscope.hooks.ranks import own_rank
from opscope.hooks.recording import thread_watch
from opscope.hooks.recording.autograd import Autograd
from opscope.hooks.recording.bypass import Bypass
from opscope.hooks.recording.emitter import Emitter
from opscope.hooks.recording.filters import Filters
from opscope.hooks.recording.forward import ForwardRecorder, Framework, describe_error
from opscope.hooks.recording.gc_tuning import fewer_collections
from opscope.hooks.recording.parameter_gradients import ParameterGradient, record_gradients
from opscope.hooks.recording.rank_watch import RankWatch
from opscope.hooks.recording.sink import Sink


class Interceptor(Part):
    """The part of an adapter that brings the framework's ops, modules and optimizer steps to a recorder."""

    module = "interceptor"

    folders: tuple[str, ...]
    """Where the framework's source is. A record's `file` is the innermost frame outside these."""
    reader: TensorReader
    autograd = Autograd()

    def intercept(self, recorder: Recorder) -> AbstractContextManager[object]:
        """Entered while records are wanted, and left while paused and in steps that are filtered out."""
        return nullcontext()

    def attach(self, recorder: Recorder) -> AbstractContextManager[object]:
        """Entered for the whole capture, so it must cost nothing per op: the place to watch optimizers."""
        return nullcontext()

    def submodules(self, module: Any) -> Iterable[tuple[str, Any]]:
        """Each module inside `module` with its dotted path, once per path. Nothing for other objects."""
        return ()

    def works_for(self, recorder: Recorder) -> bool:
        """Whether this thread is the framework's own, running a backward pass of `recorder`'s thread."""
        return False


_running: dict[int, Recorder] = {}


def own_recorder() -> Recorder | None:
    """The recorder that this thread has entered."""
    return _running.get(get_ident())


def running_recorder() -> Recorder | None:
    """The recorder of this thread's work. If there are only other threads' recorders, they note the gap."""
    if not _running:
        return None
    if recorder := _running.get(get_ident()):
        return recorder
    others = list(_running.values())
    for recorder in others:
        if any(each.works_for(recorder) for each in recorder.interceptors):
            return recorder
    for recorder in others:
        recorder.note_thread(threading.current_thread().name)
    return None


def _forget_after_fork() -> None:
    """A data loader's processes must not write to their parent's trace."""
    for recorder in _running.values():
        recorder.abandon()
    _running.clear()


os.register_at_fork(after_in_child=_forget_after_fork)


class Recorder:
    def __init__(
        self,
        sink: Sink,
        filters: Filters | None = None,
        *,
        device: str | None = None,
        bypass: Sequence[str] = (),
    ) -> None:
        self.sink = sink
        self.filters = filters or Filters()
        self.recording = False
        """Whether forward calls are wanted now."""
        self.rank, self._world_size = own_rank()
        """As a launcher such as torchrun gave it, until a framework knows better."""
        self.interceptors: list[Interceptor] = []
        self._emitter = Emitter(sink)
        self._forward = ForwardRecorder(self._emitter, self.filters)
        self.bypass = Bypass(bypass, self._forward) if bypass else None
        self.record = (self.bypass or self._forward).record
        """As `call`, for a caller that has just asked `sees_ops`."""
        self.modules, self.provenance = self._forward.modules, self._forward.provenance
        self.rank_watch = RankWatch(self._forward, sink.rank_listener) if sink.rank_listener else None
        self._hidden_threads = self._emitter.hidden_threads
        self._device = device
        self._unseen: dict[str, str] = {}
        self._thread: int | None = None
        self._paused = self._suspended = self._aside = self._noted_threads = self._is_bypassing = False
        self._attachments = ExitStack()
        self._interceptions: dict[Interceptor, ExitStack] = {}

    def __enter__(self) -> Recorder:
        self._thread, self._emitter.is_open = get_ident(), True
        if outer := _running.get(self._thread):
            self._attachments.enter_context(
                outer.suspended("a capture or an audit ran inside this one, and took its ops")
            )
        _running[self._thread] = self
        try:
            self._attachments.enter_context(fewer_collections())
            self._attachments.enter_context(thread_watch.watch(self._work_handed_on))
            for framework in FRAMEWORKS:
                if provides(framework, Interceptor):
                    self._attachments.callback(when_imported(framework, partial(self._attach, framework)))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._emitter.is_open:  # In a forked child.
            return
        with self._attachments:
            try:
                self._end_backward()
                self._emitter.run_hidden(self._emitter.entries.pending_copies.finish)
            finally:
                self._emitter.is_open = False
                self._switch()
                del _running[get_ident()]
        self.provenance.clear()
        self._note_steps_never_reached()
        if self.bypass and not any(exception):
            self.bypass.finish()
        self.sink.describe(self.header)

    @property
    def header(self) -> dict[str, Any]:
        versions = {"opscope": _own_version(), "python": platform.python_version()}
        for framework in self._forward.frameworks.values():
            versions.update(framework.runtime.versions())
        header = {
            "device": self._device or next(iter(self.devices), "cpu"),
            "host": platform.node(),
            "rank": self.rank,
            **({"world_size": self._world_size} if self._world_size > 1 else {}),
            "versions": versions,
            "tensors": self.sink.values,
            "filters": self.filters.as_dict(),
            "module_types": dict(self._forward.modules.caller_types),
        }
        return {**header, "unseen": dict(self._unseen)} if self._unseen else header

    @property
    def on_own_thread(self) -> bool:
        return get_ident() == self._thread

    @property
    def devices(self) -> list[str]:
        """The accelerators that the work ran on, or else `cpu`. Empty if too little was seen to tell."""
        saw_all = self.has_seen_calls and not self._unseen and self.filters == Filters()
        return [*self._emitter.entries.accelerators] or (["cpu"] if saw_all else [])

    @property
    def has_seen_calls(self) -> bool:
        return bool(self._forward.step or self._forward.counts)

    def step(self) -> None:
        self._forward.next_step()
        self._switch()

    def before_update(self, reader: TensorReader, gradients: Iterable[ParameterGradient]) -> None:
        """An optimizer is about to use `gradients`, which are only looked at if they are wanted."""
        if self.recording and self.sink.parameter_gradients and self._forward.keeps_backward:
            self._emitter.run_hidden(record_gradients, self._forward, reader, gradients)
        elif self.recording and self.rank_watch:
            self.rank_watch.updating(reader, gradients)

    def joined(self, rank: int, world_size: int) -> None:
        """This process has joined a distributed job."""
        self.rank, self._world_size = rank, world_size
        self.sink.describe(self.header)
        self._switch()

    def pause(self) -> None:
        self._paused = True
        self._switch()

    def resume(self) -> None:
        self._paused = False
        self._switch()

    def call(
        self, op: Op, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Calls `function`, and records the call if it is wanted and is not inside another op."""
        if not (self.sees_ops() or self.bypasses_ops()):
            return function(*args, **kwargs)
        return self.record(op, function, args, kwargs)

    def sees_ops(self) -> bool:
        return self.recording and self.filters.level == "op" and get_ident() not in self._hidden_threads

    def bypasses_ops(self) -> bool:
        """Whether `record` wants this thread's calls even if it keeps no record of them."""
        return self._is_bypassing and get_ident() not in self._hidden_threads

    def is_inside_an_op(self) -> bool:
        return self.recording and self.filters.level == "op" and get_ident() in self._hidden_threads

    def call_module(
        self,
        interceptor: Interceptor,
        module: Any,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Calls `function`, which runs `module`."""
        if not self.recording or get_ident() in self._hidden_threads:
            return function(*args, **kwargs)
        self.modules.running.append(self.modules.place_of(interceptor.submodules, module))
        try:
            if self.rank_watch and len(self.modules.running) == 2:
                self.rank_watch.model_called(interceptor.reader, module)
            if self.filters.level == "op":
                return function(*args, **kwargs)
            return self.record(_module_op(type(module), interceptor.reader.framework), function, args, kwargs)
        finally:
            self.modules.running.pop()

    @contextmanager
    def suspended(self, what: str, advice: str = "") -> Iterator[None]:
        """Inside it, all is as if there were no capture. The gap is reported as by `unseen`."""
        if self.recording:
            self.unseen(what, advice)
        self._suspended = True
        self._switch()
        del _running[get_ident()]
        try:
            yield
        finally:
            _running[get_ident()] = self
            self._suspended = False
            self._switch()

    @contextmanager
    def stepped_aside(self, aside: bool = True) -> Iterator[None]:
        """Inside it nothing is intercepted, so a compiler sees the program as it is. `record` works."""
        was_aside = self._aside
        self._step_aside(aside)
        try:
            yield
        finally:
            self._step_aside(was_aside)

    @contextmanager
    def node(self, site: Site) -> Iterator[None]:
        """The calls inside it are a graph's node. They are recorded at `site`, even inside an op."""
        outer, self._forward.site = self._forward.site, site
        was_hidden = get_ident() in self._hidden_threads
        self._hidden_threads.discard(get_ident())
        try:
            yield
        finally:
            self._forward.site = outer
            if was_hidden:
                self._hidden_threads.add(get_ident())

    def map_source(self, file: str, sites: Mapping[int, Site]) -> None:
        """As `node`, for a graph that runs as generated code: `sites` has the node of each line of `file`."""
        self._forward.generated[file] = sites

    def backward_failed(self, error: BaseException) -> None:
        """A backward pass has raised `error`, so the calls whose backward has begun will not end."""
        self._end_backward(describe_error(error))

    def note(self, text: str) -> None:
        """Tells the sink, once, that something ran differently under capture."""
        self._emitter.tell_once(self.sink.note, text)

    def unseen(self, what: str, advice: str = "") -> None:
        """Tells the sink, once, of a region that ran unrecorded. An audit with one is incomplete."""
        self._unseen[what] = advice
        self._emitter.tell_once(self.sink.unseen, what, advice)

    def note_thread(self, name: str) -> None:
        if self.recording and not self._noted_threads:
            self._noted_threads = True
            self.unseen(
                f"work ran on other threads, such as {name!r}; ops there are not seen",
                "If that work runs ops, call it on the thread that is being recorded",
            )

    def abandon(self) -> None:
        """Stops at once, and tells neither the sink nor the frameworks."""
        self.recording = self._emitter.takes_gradients = self._emitter.is_open = self._is_bypassing = False

    def _end_backward(self, error: str | None = None) -> None:
        for call in [*self._emitter.unfinished]:
            call.end_early(error)

    def _attach(self, framework: str) -> None:
        if not self.on_own_thread:
            self.unseen(
                f"{framework} was first imported on another thread, so its ops are not seen",
                f"Import {framework} before that thread starts",
            )
            return
        runtime = adapter(framework, Runtime)
        if problem := runtime.too_old():
            self.unseen(problem, "Upgrade it")
            return
        interceptor = adapter(framework, Interceptor)
        self.interceptors.append(interceptor)
        self._forward.add_framework(Framework(interceptor.reader, runtime, interceptor.autograd))
        self._forward.source_lines.skip(interceptor.folders)
        self._attachments.enter_context(interceptor.attach(self))
        self.joined(self.rank, self._world_size)

    def _step_aside(self, aside: bool) -> None:
        self._aside = aside
        if aside:
            _running.pop(get_ident(), None)
        elif self._emitter.is_open:
            _running[get_ident()] = self
        self._switch()

    def _switch(self) -> None:
        filters = self.filters
        self._emitter.takes_gradients = self._emitter.is_open and not (self._paused or self._suspended)
        self.recording = (
            self._emitter.takes_gradients
            and filters.keeps_step(self._forward.step)
            and filters.keeps_rank(self.rank)
        )
        if self.bypass:
            self.bypass.recording = self.recording
            self._is_bypassing = self._emitter.is_open and not self._suspended
        if not self.on_own_thread:  # Interception belongs to one thread. The flags hold meanwhile.
            return
        if not (self.recording or self._is_bypassing) or self._aside:
            while self._interceptions:
                self._interceptions.popitem()[1].close()
            return
        for interceptor in self.interceptors:
            if interceptor not in self._interceptions:
                self._interceptions[interceptor] = ExitStack()
                self._interceptions[interceptor].enter_context(interceptor.intercept(self))

    def _work_handed_on(self, thread_name: str, file: str) -> None:
        # A compiler has threads of its own, which run none of the program's ops.
        is_compilers = not self._forward.source_lines.is_users(file) and (
            self._aside or self._emitter.unfinished
        )
        if self.on_own_thread and self._thread not in self._hidden_threads and not is_compilers:
            self.note_thread(thread_name)

    def _note_steps_never_reached(self) -> None:
        missed = [step for step in self.filters.steps or () if step > self._forward.step]
        if missed:
            self.unseen(
                f"the run ended in step {self._forward.step}, before step {min(missed)}",
                "Steps count from 0, and each ends at an optimizer's step or at opscope.hooks.step()",
            )


def _module_op(kind: type, framework: str) -> Op:
    return Op(kind.__name__, f"{kind.__module__}.{kind.__qualname__}", framework, "module", shows_inside=True)


@cache
def _own_version() -> str:
    return importlib.metadata.version("opscope")
