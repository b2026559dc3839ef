"""Frameworks that have no adapter. An audit sees none of their ops, and says so."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from opscope.hooks.auditing.findings_log import FindingsLog
from opscope.hooks.import_watch import when_imported
from opscope.hooks.recording.patch import AttributePatch, PatchSet
from opscope.hooks.recording.recorder import own_recorder

_NAMES = {"jax": "JAX", "onnxruntime": "ONNX Runtime", "tensorflow": "TensorFlow"}
_ADVICE = "opscope audits PyTorch and MindSpore, and functions that are given to wrap_primitive"


@contextlib.contextmanager
def watching_unsupported(log: FindingsLog) -> Iterator[None]:
    """ONNX Runtime's runs are noticed. Of the others, all that shows is that something has imported them."""
    with contextlib.ExitStack() as stack:
        stack.callback(when_imported("onnxruntime", lambda: stack.enter_context(_SESSION_RUNS)))
        yield
    for module, name in _NAMES.items():
        if module in sys.modules and not log.checked:
            log.unseen(_not_seen(module), _ADVICE)
        elif module in sys.modules and module != "onnxruntime":
            log.note(
                f"{name} is loaded in this process and is not supported: any op that it ran went unseen."
            )


def _not_seen(module: str) -> str:
    return f"{_NAMES[module]} is not supported, so its ops are not seen"


def _reporting(run: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run)
    def run_unseen(*args: Any, **kwargs: Any) -> Any:
        if (recorder := own_recorder()) and recorder.sees_ops():
            recorder.unseen(_not_seen("onnxruntime"), _ADVICE)
        return run(*args, **kwargs)

    return run_unseen


def _session_patches() -> list[AttributePatch]:
    session = getattr(sys.modules["onnxruntime"], "InferenceSession", object)
    return [AttributePatch(session, name, _reporting) for name in dir(session) if name.startswith("run")]


_SESSION_RUNS = PatchSet(_session_patches)
