"""A private cluster on this host, which ends with the process that started it."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import shutil
import subprocess
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from opscope.broker.limits import Limits
from opscope.broker.logs import log_level
from opscope.broker.transport.address import ipc_endpoint
from opscope.client.cluster.subprocess_main import STOP_SECONDS, serve_broker, serve_supervisor, stop_process
from opscope.client.errors import BrokerLost, Refused
from opscope.worker.devices import Device, discover
from opscope.worker.launch import python_command

_POLL_SECONDS = 0.005


class LocalCluster:
    """A broker, and a worker for each of `devices`. It is ready when the constructor returns.

        with LocalCluster("cpu:0,cpu:1") as cluster, Client(cluster.address) as client: ...

    `transport` is `ipc`, `tcp` (on loopback, with keys) or `inproc`, where everything runs on threads of this
    process and nothing can be killed. `init` is a file that each worker runs before its first request.
    """

    address: str
    """What to give `Client`."""

    def __init__(
        self,
        devices: str | Sequence[str] = "auto",
        transport: str = "ipc",
        init: str | os.PathLike[str] | None = None,
    ) -> None:
        if transport not in ("ipc", "tcp", "inproc"):
            raise ValueError(f"there is no transport {transport!r}; use ipc, tcp or inproc")
        listed = devices if isinstance(devices, str) else ",".join(devices)
        found = discover(listed, init=init is not None, narrowed=transport != "inproc")
        init = None if init is None else os.path.abspath(init)
        if init:
            open(init).close()
        limits = Limits.from_environment()
        log_level()  # A wrong one is refused here, and not by a traceback from each child.
        self._devices = [device.name for device in found]
        self._processes: list[subprocess.Popen[bytes]] = []
        parts = contextlib.ExitStack()
        self._close = weakref.finalize(self, _close, parts, os.getpid())
        try:
            if transport == "inproc":
                self._start_threads(parts, found, init, limits)
            else:
                self._start_processes(parts, found, init, transport)
            self._wait_until_ready()
        except BaseException:
            self.close()
            raise
        _running.add(self)

    def close(self) -> None:
        """Stops the workers, whatever they are running, and the broker."""
        _running.discard(self)
        self._close()

    def __enter__(self) -> LocalCluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LocalCluster of {', '.join(self._devices)} at {self.address}>"

    def _start_threads(
        self, parts: contextlib.ExitStack, devices: list[Device], init: str | None, limits: Limits
    ) -> None:
        from opscope.broker.server import Broker
        from opscope.worker.supervision.supervisor import Supervisor

        self.address = f"inproc://opscope-{os.urandom(8).hex()}"
        broker = Broker([self.address], limits=limits, grace=0)
        for part in (broker, Supervisor(self.address, devices, init, threads=True)):
            thread = threading.Thread(target=part.serve, name="opscope-cluster", daemon=True)
            thread.start()
            parts.callback(thread.join, STOP_SECONDS)
            parts.callback(part.stop)

    def _start_processes(
        self, parts: contextlib.ExitStack, devices: list[Device], init: str | None, transport: str
    ) -> None:
        endpoint = ipc_endpoint()
        folder = Path(endpoint.removeprefix("ipc://")).parent
        parts.callback(shutil.rmtree, folder, ignore_errors=True)
        self.address, for_workers = endpoint, endpoint
        if transport == "tcp":
            endpoint = "tcp://127.0.0.1:*"
            self.address, for_workers = str(folder / "client.json"), str(folder / "worker.json")
        self._spawn(parts, serve_broker, endpoint=endpoint, folder=str(folder))
        self._spawn(parts, serve_supervisor, address=for_workers, devices=devices, init=init)

    def _spawn(self, parts: contextlib.ExitStack, main: Callable[[], None], **settings: Any) -> None:
        # In a session of its own, so that Ctrl-C cancels a request and leaves the cluster running.
        process = subprocess.Popen(
            [*python_command(main.__module__, main.__name__), json.dumps({**settings, "owner": os.getpid()})],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._processes.append(process)
        parts.callback(stop_process, process)

    def _wait_until_ready(self) -> None:
        # What a client needs is imported only now, while the other processes start.
        importlib.import_module("opscope.client.connection.session")
        from opscope.broker.transport.connection import Lost, connect_client

        connection = None
        with contextlib.ExitStack() as cleanup:
            while all(process.poll() is None for process in self._processes):
                if connection is None:
                    with contextlib.suppress(Lost, ValueError):  # The broker is not there yet.
                        connection = cleanup.enter_context(contextlib.closing(connect_client(self.address)))
                else:
                    try:
                        workers = connection.status()["workers"]
                    except Lost as error:
                        raise BrokerLost(str(error)) from None
                    if self._are_ready(workers):
                        return
                time.sleep(_POLL_SECONDS)
        raise BrokerLost("the cluster's broker or supervisor ended at start; its error is on standard error")

    def _are_ready(self, workers: list[dict[str, Any]]) -> bool:
        for worker in workers:
            if worker["problem"]:
                raise Refused(f"the worker of {worker['device']} cannot start: it {worker['problem']}")
        return sum(worker["state"] == "idle" for worker in workers) == len(self._devices)


# `Client(LocalCluster().address)` must work, though it keeps only the address.
_running: set[LocalCluster] = set()


def _close(parts: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # Not in a forked child.
        parts.close()
