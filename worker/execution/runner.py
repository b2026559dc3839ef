"""Runs one request after another in a worker's process, so that none can tell what ran before it."""

from __future__ import annotations

import functools
import importlib
import os
import re
import runpy
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from opscope.hooks.frameworks.registry import in_use
from opscope.hooks.frameworks.runtime import Runtime
from opscope.hooks.libraries import is_opscope
from opscope.hooks.serialization.codec import Encoded, decode, encode
from opscope.hooks.vendors.registry import vendors_of
from opscope.worker.call import Call
from opscope.worker.devices import Device
from opscope.worker.execution.environment import ProcessEnvironment, ThreadEnvironment
from opscope.worker.execution.isolation import Isolation
from opscope.worker.execution.output_capture import OutputCapture
from opscope.worker.execution.placement import place, placed_call
from opscope.worker.execution.request_io import RequestIO
from opscope.worker.jobs.base import Job
from opscope.worker.user_code import wire
from opscope.worker.user_code.wire import Context

_ON_PURPOSE = re.compile(r"^raise\b|\*[\w.]*args\b|\b(__import__|compile|exec|run_path|run_module|load)\(")


class Runner:
    """`isolated=False` is for a worker on a thread, which leaves the process's settings and streams alone."""

    def __init__(self, device: Device, scratch: Path, init: str | None = None, isolated: bool = True) -> None:
        self._device = device
        self._init = init and os.path.abspath(init)
        self.stored: dict[int, dict[int, Any]] = {}
        """For each client that has been served, the values that it has `put`, by key."""
        self._kept: dict[int, dict[str, Any]] = {}
        self._output = OutputCapture(scratch) if isolated else None
        self.log = self._output.log if self._output else sys.stderr
        """The stderr that the process started with."""
        self._isolation = Isolation(device) if isolated else None
        try:
            if init:
                self._run_init(os.path.abspath(init))
        finally:
            if self._output:
                self._output.end()
        self._environment = (
            ProcessEnvironment(scratch, self._isolation) if self._isolation else ThreadEnvironment(scratch)
        )

    def switch_to(self, client: int) -> None:
        """Raises `Unusable` if an earlier client has left this process unfit for that one."""
        self._environment.switch_to(client)

    def run(
        self, client: int, header: bytes, buffers: Sequence[Any], request_io: RequestIO,
        variables: Mapping[str, str] | None = None,
    ) -> Encoded:  # fmt: skip
        """The encoded result. It may share memory with the job's tensors, so send it before `tidy`.

        `variables` are a rank's. The user's modules may read them on import, so they are imported anew.
        """
        if client not in self.stored:
            self.stored[client] = {}
        context, start = self._environment.set(client, header)
        if variables:
            os.environ.update(variables)
            self._environment.modules.unload()
        if self._output:
            self._output.begin(request_io.printed)
        try:
            if header.startswith(wire.ENCODED, start):
                args, kwargs = decode(header[start + 1 :], buffers), {}
                if count := args.pop():
                    kwargs = dict(zip(args[-count:], args[-2 * count : -count], strict=True))
                    del args[-2 * count :]
                call = self._call(context, None, tuple(args), kwargs)
                result = call.function(*call.args, **call.kwargs)
            else:
                result = self._run_job(client, context, header[start:], buffers, request_io)
            if (local_name := self._device.local_name) != "cpu":
                for runtime in self._runtimes():  # So that a kernel's failure is this request's.
                    runtime.synchronize(local_name)
            return encode(result)
        finally:
            if variables:
                self._environment.modules.unload()
            if self._output:
                self._output.end()

    def tidy(self) -> None:
        """Undoes what the last request did to the process."""
        self._environment.tidy()

    def forget(self, client: int) -> None:
        """Frees the values and the modules of a client that has left."""
        self.stored.pop(client, None)
        self._kept.pop(client, None)
        self._environment.forget(client)

    def poisoned(self) -> bool:
        """Whether an error has left the device unusable by this process."""
        return any(runtime.poisoned(self._device.local_name) for runtime in self._runtimes())

    @staticmethod
    def describe(error: BaseException) -> tuple[str, str, str]:
        """An error's type, its message, and its traceback."""
        told = traceback.TracebackException.from_exception(error)
        _drop_our_frames(told)
        message = str(told)
        if isinstance(error, SystemExit) and not isinstance(error.code, str):
            message = f"the job exited with status {error.code or 0}"
        return type(error).__name__, message, "".join(told.format())

    def _run_init(self, path: str) -> None:
        sys.path.insert(0, os.path.dirname(path))
        try:
            # Its globals own what it has registered, such as a `torch.library.Library`.
            self._init_globals = runpy.run_path(path, run_name="__opscope_init__")
        finally:
            sys.path.remove(os.path.dirname(path))
        device = self._device.local_name
        is_known = device == "cpu" or vendors_of(device.partition(":")[0])
        if not (is_known or any(runtime.select(device) for runtime in in_use(Runtime).values())):
            raise ValueError(f"{path} has not registered a device {device}, and no plug-in knows its kind")

    def _run_job(
        self, client: int, context: Context, data: bytes, buffers: Sequence[Any], request_io: RequestIO
    ) -> Any:
        wire.find_stored.set(lambda key: self._find_stored(self.stored[client], key, request_io))
        pickles = wire.unpickler(data, buffers, context.python)
        kind, settings = pickles.load()
        job = Job(
            self._device.name,
            self._device.local_name,
            settings,
            load=lambda: self._call(context, *pickles.load()),
            emit=lambda value: request_io.emit(encode(value, "event")),
            stream=request_io.stream,
            init=self._init,
            kept=self._kept.setdefault(client, {}),
        )
        return _job_kind(kind)(job)

    def _find_stored(self, values: dict[int, Any], key: int, request_io: RequestIO) -> Any:
        """What `Packer.pack_value` packed, on the device."""
        if key not in values:
            header, buffers = request_io.fetch(key)
            context, start = self._environment.add(header)
            value = wire.unpickler(header[start:], buffers, context.python).load()
            device = self._device.local_name
            values[key] = value if device == "cpu" else place(value, device, {})
        return values[key]

    def _runtimes(self) -> Iterable[Runtime]:
        return self._isolation.runtimes.values() if self._isolation else ()

    def _call(self, context: Context, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        modules = self._environment.modules
        if context.target and (function := modules.targets.get(context.target)) is None:
            function = wire.unpickler(context.target, (), context.python).load()
            modules.targets[context.target] = function
        if modules.imported:
            self._environment.note_imports()
        return placed_call(function, args, kwargs, self._device.local_name)


@functools.cache
def _job_kind(kind: str) -> Callable[[Job], Any]:
    run: Callable[[Job], Any] = importlib.import_module(f"opscope.worker.jobs.{kind}").run
    return run


def _drop_our_frames(told: traceback.TracebackException) -> None:
    """They stay only where opscope itself went wrong: not where it refused, imported or passed a call on."""
    frames = [frame for frame in told.stack if not frame.filename.startswith("<frozen")]
    if frames and is_opscope(frames[-1].filename) and not _ON_PURPOSE.search(frames[-1].line or ""):
        return
    told.stack[:] = [frame for frame in frames if not is_opscope(frame.filename)]
    for earlier in filter(None, (told.__cause__, told.__context__)):
        _drop_our_frames(earlier)
