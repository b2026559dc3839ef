"""The state of one capture: what is switched on, the step, the notes and the header.

    interceptor ──► Recorder.call ──► forward.record_call ──► Sink
    autograd ─────────────────────────► Backward ───────────► Sink

A recorder belongs to the thread that entered it. A capture inside another hides its region from the outer.
"""

from __future__ import annotations

import importlib.metadata
import itertools
import os
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from threading import get_ident
from typing import Any

from opscope.hooks.frameworks.interceptor import Interceptor, Op
from opscope.hooks.frameworks.registry import FRAMEWORKS, adapter, provides
from opscope.hooks.import_watch import when_imported
from opscope.hooks.ops.record import BACKWARD, FORWARD
from opscope.hooks.recording import thread_watch
from opscope.hooks.recording.filters import Filters
from opscope.hooks.recording.flatten import Templates
from opscope.hooks.recording.forward import record_call
from opscope.hooks.recording.gc_tuning import fewer_collections
from opscope.hooks.recording.module_paths import ModulePaths
from opscope.hooks.recording.provenance import Origins
from opscope.hooks.recording.sink import Sink
from opscope.hooks.recording.source_line import SourceLines
from opscope.hooks.recording.tensor_reader import Read, Reader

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
        if any(each.works_for(recorder) for each in recorder.templates.interceptors):
            return recorder
    for recorder in others:
        recorder.note_thread(threading.current_thread().name)
    return None


def _forget_after_fork() -> None:
    """A data loader's processes must not write to their parent's trace."""
    for recorder in _running.values():
        recorder.recording = recorder.takes_gradients = recorder._open = False
    _running.clear()


os.register_at_fork(after_in_child=_forget_after_fork)


class Recorder:
    def __init__(self, sink: Sink, filters: Filters | None = None, *, device: str | None = None) -> None:
        self.sink = sink
        self.sink_watches = type(sink).before is not Sink.before or type(sink).after is not Sink.after
        self.sink_releases = type(sink).release is not Sink.release
        self.filters = filters or Filters()
        self.keeps_every_call = self.filters.ops is None and self.filters.modules is None
        self.keeps_forward, self.keeps_backward = map(self.filters.keeps_phase, (FORWARD, BACKWARD))
        self.recording = False
        """Whether forward calls are wanted now."""
        self.takes_gradients = False
        self.step_number = 0
        self.rank = int(rank) if (rank := os.environ.get("RANK", "")).isdecimal() else 0
        """As a launcher such as torchrun gave it, until a framework knows better."""
        self.ids = itertools.count()
        self.counts: dict[str, int] = {}
        """Of each op's calls in this step."""
        self.unfinished: dict[Any, None] = {}
        """Backward passes of single calls that have begun. Each has `end_early(error)`."""
        self.hidden_threads: set[int] = set()
        self.modules = ModulePaths()
        self.origins = Origins()
        self.source_lines = SourceLines()
        self.templates = Templates()
        self.lock = threading.RLock()
        """Held while the reader or the sink is in use, since each device's backward has its own thread."""
        self._notes: set[str] = set()
        # No method: the reader holds it, and a cycle would keep a dropped trace's tensors until a collection.
        self.note: Callable[[str], None] = partial(_note_once, sink, self.lock, self._notes)
        self.reader = Reader(sink, self.note)
        self.read: Read = self.reader.read
        self._device = device
        self._thread: int | None = None
        self._open = self._paused = self._suspended = False
        self._attachments = ExitStack()
        self._interceptions: dict[Interceptor, ExitStack] = {}

    def __enter__(self) -> Recorder:
        self._thread, self._open = get_ident(), True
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
        if not self._open:  # In a forked child.
            return
        with self._attachments:
            try:
                self.end_backward()
                self.at_work(self.reader.arrivals.finish)
            finally:
                self._open = False
                self._switch()
                del _running[get_ident()]
        self.origins.clear()
        self._note_steps_never_reached()
        self.sink.describe(self.header)

    @property
    def header(self) -> dict[str, Any]:
        versions = {"opscope": _own_version(), "python": platform.python_version()}
        for interceptor in self.templates.interceptors:
            versions.update(interceptor.versions())
        return {
            "device": self._device or self.reader.accelerator or "cpu",
            "host": platform.node(),
            "rank": self.rank,
            "versions": versions,
            "tensors": self.sink.values,
            "filters": self.filters.as_dict(),
        }

    @property
    def on_own_thread(self) -> bool:
        return get_ident() == self._thread

    def step(self) -> None:
        self.step_number += 1
        self.counts = {}
        self._switch()

    def joined(self, rank: int) -> None:
        """This process has joined a distributed job."""
        self.rank = rank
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
        if not self.sees_ops():
            return function(*args, **kwargs)
        return record_call(self, op, function, args, kwargs)

    def sees_ops(self) -> bool:
        return self.recording and self.filters.level == "op" and get_ident() not in self.hidden_threads

    def call_module(
        self,
        interceptor: Interceptor,
        module: Any,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Calls `function`, which runs `module`."""
        if not self.recording or get_ident() in self.hidden_threads:
            return function(*args, **kwargs)
        self.modules.running.append(self.modules.place_of(interceptor, module))
        try:
            if self.filters.level == "op":
                return function(*args, **kwargs)
            return record_call(self, _module_op(type(module), interceptor.framework), function, args, kwargs)
        finally:
            self.modules.running.pop()

    def at_work(self, work: Callable[..., None], *args: Any) -> None:
        """Calls `work`, which may use the reader and the sink. Its ops are not recorded."""
        hidden, thread = self.hidden_threads, get_ident()
        was_hidden = thread in hidden
        hidden.add(thread)
        try:
            with self.lock:
                work(*args)
        finally:
            if not was_hidden:
                hidden.discard(thread)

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

    def end_backward(self, error: str | None = None) -> None:
        """Records the calls whose backward has begun and will not end, since the pass raised `error`."""
        for call in [*self.unfinished]:
            call.end_early(error)

    def unseen(self, what: str, advice: str = "") -> None:
        """Tells the sink, once, of a region that ran unrecorded. An audit with one is incomplete."""
        with self.lock:
            if what not in self._notes:
                self._notes.add(what)
                self.sink.unseen(what, advice)

    def note_thread(self, name: str) -> None:
        if self.recording and "threads" not in self._notes:
            self._notes.add("threads")
            self.unseen(
                f"work ran on other threads, such as {name!r}; ops there are not seen",
                "If that work runs ops, call it on the thread that is being recorded",
            )

    def release(self, forward_id: int) -> None:
        if self._open:
            self.sink.release(forward_id)

    def _attach(self, framework: str) -> None:
        if not self.on_own_thread:
            self.unseen(
                f"{framework} was first imported on another thread, so its ops are not seen",
                f"Import {framework} before that thread starts",
            )
            return
        interceptor = adapter(framework, Interceptor)
        self.templates.add(interceptor)
        self.read = self.reader.sped_up(self.read, interceptor)
        self.source_lines.skip(interceptor.folders)
        self._attachments.enter_context(interceptor.attach(self))
        rank = interceptor.rank()
        self.joined(self.rank if rank is None else rank)

    def _switch(self) -> None:
        filters = self.filters
        self.takes_gradients = self._open and not (self._paused or self._suspended)
        self.recording = (
            self.takes_gradients and filters.keeps_step(self.step_number) and filters.keeps_rank(self.rank)
        )
        if not self.on_own_thread:  # Interception belongs to one thread. The flags hold meanwhile.
            return
        if not self.recording:
            while self._interceptions:
                self._interceptions.popitem()[1].close()
            return
        for interceptor in self.templates.interceptors:
            if interceptor not in self._interceptions:
                self._interceptions[interceptor] = ExitStack()
                self._interceptions[interceptor].enter_context(interceptor.intercept(self))

    def _work_handed_on(self, thread_name: str) -> None:
        if self.on_own_thread and self._thread not in self.hidden_threads:
            self.note_thread(thread_name)

    def _note_steps_never_reached(self) -> None:
        missed = [step for step in self.filters.steps or () if step > self.step_number]
        if missed:
            self.unseen(
                f"the run ended in step {self.step_number}, before step {min(missed)}",
                "Steps count from 0, and each ends at an optimizer's step or at opscope.hooks.step()",
            )


def _note_once(sink: Sink, lock: threading.RLock, noted: set[str], text: str) -> None:
    with lock:
        if text not in noted:
            noted.add(text)
            sink.note(text)


def _module_op(kind: type, framework: str) -> Op:
    return Op(kind.__name__, f"{kind.__module__}.{kind.__qualname__}", framework, "module", shows_inside=True)


@cache
def _own_version() -> str:
    return importlib.metadata.version("opscope")
