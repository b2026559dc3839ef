"""Runs one request after another in a worker's process, so that none can tell what ran before it."""

from __future__ import annotations

import functools
import importlib
import io
import itertools
import os
import pickle
import runpy
import shutil
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from opscope.hooks.codec import Encoded, encode
from opscope.worker import shipped
from opscope.worker.devices import Device
from opscope.worker.isolation import Isolation
from opscope.worker.job import Call, Job
from opscope.worker.libraries import is_library, is_opscope
from opscope.worker.placement import placed_call
from opscope.worker.printing import Printed, Printing
from opscope.worker.shipped import Context
from opscope.worker.user_modules import UserModules, current_modules, forget_imports

_MOST_CLIENTS = 8
_MOST_CONTEXTS = 256


class Runner:
    """`isolated=False` is for a worker on a thread, which leaves the process's settings and streams alone."""

    def __init__(self, device: Device, scratch: Path, init: str | None = None, isolated: bool = True) -> None:
        self._device = device
        self._scratch = scratch
        self._printing = Printing(scratch) if isolated else None
        self.log = self._printing.log if self._printing else sys.stderr
        """The stderr that the process started with."""
        self._isolation = Isolation(device) if isolated else None
        self._contexts: dict[bytes, Context] = {}
        self._clients: dict[str, UserModules] = {}
        self._modules: UserModules | None = None
        self._folder = os.getcwd()
        self._clients_folder = self._folder
        try:
            if init:
                self._run_init(os.path.abspath(init))
        finally:
            if self._printing:
                self._printing.end()
        if self._isolation:
            self._isolation.baseline = self._isolation.state()
        self._known_modules = set(sys.modules)

    def run(
        self,
        header: bytes,
        buffers: Sequence[Any],
        emit: Callable[[Encoded], None],
        printed: Printed,
        stored: Callable[[Any], Any],
    ) -> Encoded:
        """The encoded result. It may share memory with the job's tensors, so send it before `tidy`."""
        if self._printing:
            self._printing.begin(printed)
        try:
            shipped.find_stored.set(stored)
            pickles = self._open(header, buffers)
            kind, settings = pickles.load()
            name, local_name, _, _ = self._device
            load = functools.partial(self._load, pickles)
            job = Job(name, local_name, settings, load, lambda value: emit(encode(value, "event")))
            result = _job_kind(kind)(job)
            if local_name != "cpu" and self._isolation:
                for runtime in self._isolation.runtimes:  # So that a kernel's failure is this request's.
                    runtime.synchronize(local_name)
            return encode(result)
        finally:
            if self._printing:
                self._printing.end()

    def load_value(self, header: bytes, buffers: Sequence[Any]) -> Any:
        """What `Packer.pack_value` packed. Called during a request of the client that packed it."""
        return self._open(header, buffers).load()

    def tidy(self) -> None:
        """Undoes what the last request did to the process."""
        modules, self._modules = self._modules, None
        if modules:
            modules.leave()
        if not self._isolation:
            return
        if len(sys.modules) != len(self._known_modules):
            added = [entry for entry in sys.path if entry not in self._isolation.baseline["path"]]
            new = list(sys.modules.keys() - self._known_modules)
            if forget_imports(new, [*added, self._clients_folder]) and modules:
                modules.unload()  # They may hold code from those, and nothing would tell of an edit to it.
            self._known_modules = set(sys.modules)
            self._isolation.baseline["path"] += filter(is_library, added)  # A library's vendored packages.
        self._isolation.restore(self._isolation.baseline)
        _change_folder(self._folder, self._scratch)

    def poisoned(self) -> bool:
        """Whether an error has left the device unusable by this process."""
        runtimes = self._isolation.runtimes if self._isolation else []
        return any(runtime.poisoned(self._device.local_name) for runtime in runtimes)

    @staticmethod
    def describe(error: BaseException) -> tuple[str, str, str]:
        """An error's type, its message, and its traceback from where the user's code begins."""
        told = traceback.TracebackException.from_exception(error)
        frames = [frame for frame in told.stack if not frame.filename.startswith("<frozen")]
        theirs = list(itertools.dropwhile(lambda frame: is_opscope(frame.filename), frames))
        if theirs or not frames or _is_expected(frames[-1]):
            told.stack[:] = theirs
        message = str(told)
        if isinstance(error, SystemExit) and not isinstance(error.code, str):
            message = f"the job exited with status {error.code or 0}"
        worth_showing = told.stack or isinstance(error, SyntaxError)
        return type(error).__name__, message, "".join(told.format()) if worth_showing else ""

    def _run_init(self, path: str) -> None:
        sys.path.insert(0, os.path.dirname(path))
        try:
            # Its globals own what it has registered, such as a `torch.library.Library`.
            self._init_globals = runpy.run_path(path, run_name="__opscope_init__")
        finally:
            sys.path.remove(os.path.dirname(path))

    def _open(self, header: bytes, buffers: Sequence[Any]) -> pickle.Unpickler:
        """Makes a header's sources importable, and gives the pickles that follow them."""
        digest, length = shipped.PREFIX.unpack_from(header)
        end = shipped.PREFIX.size + length
        context = self._contexts.get(digest)
        if context is None:
            if len(self._contexts) >= _MOST_CONTEXTS:
                self._contexts.clear()
            context = self._contexts[digest] = Context.from_bytes(header[shipped.PREFIX.size : end])
        if self._modules:
            self._modules.enter(digest, context, lasting=True)
        else:
            self._modules = self._modules_of(context.client)
            self._modules.enter(digest, context, lasting=False)
            self._prepare(self._modules, context)
        stream = io.BytesIO(header)
        stream.seek(end)
        return shipped.unpickler(stream, buffers, context.python)

    def _modules_of(self, client: str) -> UserModules:
        modules = self._clients.pop(client, None)
        if modules is None:
            if len(self._clients) >= _MOST_CLIENTS:
                shutil.rmtree(self._clients.pop(next(iter(self._clients))).mirror, ignore_errors=True)
            modules = UserModules(self._scratch / f"sources-{os.urandom(4).hex()}")
        self._clients[client] = modules
        return modules

    def _prepare(self, modules: UserModules, context: Context) -> None:
        current_modules.set(modules)
        if not self._isolation:
            return
        if reused := [state for name, state in modules.effects.items() if name in modules.shown]:
            self._isolation.restore(reused[-1])  # The latest includes the earlier ones.
        first, others = modules.roots(context)
        sys.path[:] = dict.fromkeys((*first, *sys.path, *others))
        self._clients_folder = context.folder
        if not _change_folder(context.folder):
            _change_folder(f"{modules.mirror}{context.folder}")

    def _load(self, pickles: pickle.Unpickler) -> Call:
        function, args, kwargs = pickles.load()
        if self._isolation and self._modules and self._modules.imported:
            self._modules.effects |= dict.fromkeys(self._modules.imported, self._isolation.changes())
        return placed_call(function, args, kwargs, self._device.local_name)


def _change_folder(*choices: str | Path) -> bool:
    for folder in choices:
        try:
            os.chdir(folder)
        except OSError:
            continue
        return True
    return False


@functools.cache
def _job_kind(kind: str) -> Callable[[Job], Any]:
    run: Callable[[Job], Any] = importlib.import_module(f"opscope.worker.jobs.{kind}").run
    return run


def _is_expected(frame: traceback.FrameSummary) -> bool:
    """Whether opscope's own frames would tell nothing: it raised on purpose, or just called or imported."""
    callers = ("job.py", "runner.py", "shipped.py", "user_modules.py")
    return (frame.line or "").startswith("raise") or os.path.basename(frame.filename) in callers
