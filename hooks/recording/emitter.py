"""What forward and backward records share on their way to a sink."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any

from opscope.hooks.recording.entries import entry_maker
from opscope.hooks.recording.sink import Sink


class Emitter:
    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self.sink_watches = type(sink).before is not Sink.before or type(sink).after is not Sink.after
        self.sink_releases = type(sink).release is not Sink.release
        self.is_open = False
        self.takes_gradients = False
        self.ids = itertools.count()
        self.unfinished: dict[Any, None] = {}
        """Backward passes of single calls that have begun. Each has `end_early(error)`."""
        self.hidden_threads: set[int] = set()
        """Those that are inside an op or the recorder's own code, where no op is recorded."""
        self.lock = threading.RLock()
        """Held while `entries` or the sink is in use, since each device's backward has its own thread."""
        # No method: `entries` holds it, and a cycle would keep a dropped trace's tensors until a collection.
        self.tell_once: Callable[..., None] = partial(_tell_once, self.lock, set())
        """`tell_once(tell, text, *more)` calls `tell(text, *more)`, unless `text` has been told."""
        self.entries = entry_maker(sink, partial(self.tell_once, sink.note))

    def run_hidden(self, work: Callable[..., None], *args: Any) -> None:
        """Calls `work`, which may use `entries` and the sink. Its ops are not recorded."""
        hidden, thread = self.hidden_threads, get_ident()
        was_hidden = thread in hidden
        hidden.add(thread)
        try:
            with self.lock:
                work(*args)
        finally:
            if not was_hidden:
                hidden.discard(thread)

    def release(self, forward_id: int) -> None:
        if self.is_open:
            self.sink.release(forward_id)


def _tell_once(
    lock: threading.RLock, told: set[str], tell: Callable[..., None], text: str, *more: str
) -> None:
    with lock:
        if text not in told:
            told.add(text)
            tell(text, *more)
