"""The parent's end of the reference process, which starts on first use and stays warm between audits."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from opscope.hooks.auditing.accuracy.deviations import deviations_for
from opscope.hooks.auditing.accuracy.tolerance import Tolerance
from opscope.hooks.auditing.gaps import REFERENCE_LOST
from opscope.hooks.auditing.judgement import Judgement, Manner
from opscope.hooks.auditing.reference import pickling
from opscope.hooks.auditing.reference.pipe import AnswerOverdue, Channel, new_memory
from opscope.hooks.auditing.reference.replay import Replay
from opscope.hooks.frameworks.graphs import GraphReplay
from opscope.hooks.frameworks.registry import FRAMEWORKS
from opscope.hooks.frameworks.replayer import REFERENCE_FAILED, NoReference
from opscope.hooks.ops.call import OpCall, Results
from opscope.hooks.ops.traits import Traits
from opscope.hooks.vendors.registry import no_device_visible

_ENVIRONMENT = {
    **os.environ,  # Read on import, which comes before the request's code can change it.
    **no_device_visible(),
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    # Each replay allocates and frees large tensors. Page faults would cost as much as its arithmetic.
    "THP_MEM_ALLOC_ENABLE": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
}

_ADAPTERS = "opscope.hooks.adapters."  # Their tapes and shipped references leave nothing behind.


class Reference:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._running: tuple[subprocess.Popen[bytes], Channel] | None = None
        self._ran_user_code = False
        self._timeout: float | None = None

    @contextlib.contextmanager
    def limited_to(self, seconds: float) -> Iterator[None]:
        """For each answer. On made-up values, a kernel may loop for ever in float64 alone."""
        with self._lock:
            self._timeout = seconds
            try:
                yield
            finally:
                self._timeout = None

    def warm_up(self) -> None:
        """Returns at once. The process imports the frameworks that this one has, while the caller goes on."""
        with self._lock, contextlib.suppress(OSError):  # Each call that needs it will say so.
            self._start()

    def judge(
        self,
        call: OpCall,
        got: Results,
        function: Callable[..., Any] | GraphReplay | None = None,
        tolerances: Sequence[Tolerance | None] = (),
        traits: Traits | None = None,
        manner: Manner = Manner.AT_ONCE,
    ) -> Judgement:
        """As `opscope.hooks.auditing.judge.judge`. A fault whose tensors are very large has no evidence."""
        judgement: Judgement = self._ask(
            function, lambda pickled: (call, got, pickled, tolerances, traits, deviations_for(call), manner)
        )
        return judgement.with_evidence(lambda found: replace(found, call=call))

    def replay(self, call: OpCall, function: Callable[..., Any] | None = None, wide: bool = True) -> Results:
        """The call's results in float64, or without `wide` in its own dtypes. Raises `NoReference`."""
        answer: Results | Judgement = self._ask(function, lambda pickled: Replay(call, pickled, wide))
        if isinstance(answer, Judgement):
            raise NoReference(answer.reason, answer.detail)
        return answer

    def _ask(self, function: object, request: Callable[[bytes | None], object]) -> Any:
        """The answer, or a judgement that says why there is none."""
        with self._lock:
            try:
                pickled = pickling.dumps(function) if function else None
            except Exception as error:
                detail = f"it cannot be sent to another process: {error}"
                return Judgement(reason=REFERENCE_FAILED, detail=detail)
            try:
                channel = self._start()
                self._ran_user_code |= _has_user_code(function)
                return channel.ask(request(pickled), self._timeout)
            except (EOFError, ConnectionError):
                return Judgement(reason=REFERENCE_LOST, detail=f"its process {_ending(self.stop())}")
            except BaseException as error:
                self.stop()  # Its answer would be taken for that of the next call.
                if isinstance(error, AnswerOverdue):
                    return Judgement(reason=REFERENCE_FAILED, detail=str(error))
                if isinstance(error, OSError) and error.errno:  # Such as a limit on memory or on processes.
                    return Judgement(reason=REFERENCE_LOST, detail=f"it could not be given the call: {error}")
                raise

    def rest(self) -> None:
        """Ends an audit: frees the memory of its largest op, and keeps its user's code from the next."""
        with self._lock:
            if self._ran_user_code:
                self.stop()
            elif self._running:
                try:
                    self._running[1].shrink()
                except (EOFError, ConnectionError):  # The next call starts another.
                    self.stop()
                except BaseException:
                    self.stop()
                    raise

    def stop(self) -> int:
        """Returns the process's exit status."""
        with self._lock:
            if not self._running:
                return 0
            (process, channel), self._running, self._ran_user_code = self._running, None, False
            channel.close()
            process.kill()
            return process.wait()

    def disown(self) -> None:
        """In a forked child, which leaves its parent's process alone and starts its own if it needs one."""
        running, self._running, self._ran_user_code = self._running, None, False
        self._lock = threading.RLock()
        if running:
            running[0].poll()  # It is no child of this process, so it now counts as ended.
            running[1].close()

    def _start(self) -> Channel:
        if self._running and self._running[0].poll() is not None:
            self.stop()
        self._running = self._running or _spawn()
        return self._running[1]


def _has_user_code(function: object) -> bool:
    if isinstance(function, GraphReplay):
        return function.has_user_code
    return function is not None and not str(getattr(function, "__module__", "")).startswith(_ADAPTERS)


def _spawn() -> tuple[subprocess.Popen[bytes], Channel]:
    ours, theirs = socket.socketpair()
    memory = new_memory()
    with ours, theirs:
        ours.setblocking(True)  # Whatever default timeout the request has set.
        theirs.setblocking(True)
        descriptors = theirs.fileno(), memory
        frameworks = [name for name in FRAMEWORKS if name in sys.modules]
        process = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "opscope.hooks.auditing.reference_main",
                *map(str, descriptors),
                *frameworks,
            ],
            pass_fds=descriptors,
            env=_ENVIRONMENT,
            cwd="/",
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        return process, Channel(ours.detach(), memory)


def _ending(status: int) -> str:
    return f"died ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"


REFERENCE = Reference()
atexit.register(REFERENCE.stop)
os.register_at_fork(after_in_child=REFERENCE.disown)
