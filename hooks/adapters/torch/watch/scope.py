"""Knows whether what runs now is the watched program's own work, and lifts the function mode off the rest."""

from __future__ import annotations

import os
from threading import get_ident

import torch
from torch._C import _are_functorch_transforms_active, _current_graph_task_id, _is_tracing
from torch.overrides import TorchFunctionMode

from opscope.hooks.adapters.torch.capture.function_mode import drop_mode, put_lowest
from opscope.hooks.adapters.torch.watch.tape import Call
from opscope.hooks.recording.recorder import own_recorder

_forks: list[None] = []  # Counting them spares each op a system call.
os.register_at_fork(after_in_child=lambda: _forks.append(None))


class Scope:
    """As a context manager it marks the inside of a call, where nothing is taped and the mode is lifted."""

    def __init__(self, mode: TorchFunctionMode) -> None:
        self.mode = mode
        self.inside: list[bool] = []
        """For each time that it was entered: whether that lifted the mode."""
        self.hiding: Call | None = None
        """The taped call that is running, if it hides others."""
        self.is_aside = False
        self._thread, self._forks = get_ident(), len(_forks)

    def __enter__(self) -> None:
        self.inside.append(drop_mode(self.mode))

    def __exit__(self, *exception: object) -> None:
        if self.inside.pop():
            put_lowest(self.mode)

    def on_own_thread(self) -> bool:
        """A forked child, such as a data loader's worker, has inherited the patches."""
        return get_ident() == self._thread and len(_forks) == self._forks

    def follows(self) -> bool:
        """An audit or a capture inside the watch takes its ops, and a tracer's run computes nothing."""
        if self.is_aside or not self.on_own_thread() or own_recorder() or _current_graph_task_id() >= 0:
            return False
        if torch.compiler.is_compiling() or _is_tracing() or _are_functorch_transforms_active():
            return False
        return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())

    def tapes(self) -> bool:
        return not self.inside and not torch.is_inference_mode_enabled() and self.follows()
