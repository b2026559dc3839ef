"""A private cluster on this host, which ends with the process that started it."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from opscope.broker import protocol
from opscope.broker.address import Address, ipc_endpoint
from opscope.broker.connection import Connection, Lost, connect_client
from opscope.broker.keys import ROLES, Keyring
from opscope.broker.limits import Limits
from opscope.broker.logs import log_level, log_to
from opscope.client.errors import BrokerLost, Refused
from opscope.worker.devices import Device, discover
from opscope.worker.spawning import python_command

_POLL_SECONDS = 0.005
_OWNER_POLL_SECONDS = 0.5
_STOP_SECONDS = 10.0
_STOP_SIGNAL = signal.SIGUSR1  # Unlike SIGINT, it ends a process that is still starting without a traceback.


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
        found = discover(devices if isinstance(devices, str) else ",".join(devices))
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
        from opscope.worker.supervisor import Supervisor

        self.address = f"inproc://opscope-{os.urandom(8).hex()}"
        broker = Broker([self.address], limits=limits, grace=0)
        for part in (broker, Supervisor(self.address, devices, init, threads=True)):
            thread = threading.Thread(target=part.serve, name="opscope-cluster", daemon=True)
            thread.start()
            parts.callback(thread.join, _STOP_SECONDS)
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
        self._spawn(parts, _serve_broker, endpoint=endpoint, folder=str(folder))
        self._spawn(parts, serve_supervisor, address=for_workers, devices=devices, init=init)

    def _spawn(self, parts: contextlib.ExitStack, main: Callable[[], None], **settings: Any) -> None:
        # In a session of its own, so that Ctrl-C cancels a request and leaves the cluster running.
        process = subprocess.Popen(
            [*python_command(__name__, main.__name__), json.dumps({**settings, "owner": os.getpid()})],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._processes.append(process)
        parts.callback(stop_process, process)

    def _wait_until_ready(self) -> None:
        connection: Connection | None = None
        with contextlib.ExitStack() as cleanup:
            while all(process.poll() is None for process in self._processes):
                if connection is None:
                    with contextlib.suppress(Lost, ValueError):  # The broker is not there yet.
                        connection = cleanup.enter_context(contextlib.closing(connect_client(self.address)))
                elif self._is_ready(connection):
                    return
                time.sleep(_POLL_SECONDS)
        raise BrokerLost("the cluster's broker or supervisor ended at start; its error is on standard error")

    def _is_ready(self, connection: Connection) -> bool:
        try:
            connection.send((protocol.STATUS, 0))
            workers = connection.expect(protocol.STATUS)[2]["workers"]
        except Lost as error:
            raise BrokerLost(str(error)) from None
        for worker in workers:
            if worker["problem"]:
                raise Refused(f"the worker of {worker['device']} cannot start: it {worker['problem']}")
        return sum(worker["state"] == "idle" for worker in workers) == len(self._devices)


# `Client(LocalCluster().address)` must work, though it keeps only the address.
_running: set[LocalCluster] = set()


def _close(parts: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # Not in a forked child.
        parts.close()


def stop_process(process: subprocess.Popen[bytes]) -> None:
    """Asks, then kills, a broker or a supervisor that this module runs."""
    process.send_signal(_STOP_SIGNAL)
    try:
        process.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _serve_broker() -> None:
    from opscope.broker.server import Broker

    settings = _settings()
    folder = Path(settings["folder"])
    keyring = Keyring(folder / "keys") if settings["endpoint"].startswith("tcp://") else None
    broker = Broker([settings["endpoint"]], keyring, grace=0)
    if keyring:
        for role in ROLES:
            address = Address(broker.endpoints[0], keyring.server_key, *keyring.add(role, role))
            address.save(folder / f"{role}.json")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: broker.stop())
    _stop_with_owner(settings["owner"], broker.stop)
    broker.serve()
    shutil.rmtree(folder, ignore_errors=True)


def serve_supervisor() -> None:
    """The main function of a supervisor's process that ends with its owner."""
    from opscope.worker.supervisor import Supervisor

    settings = _settings()
    devices = [Device(*fields) for fields in settings["devices"]]
    supervisor = Supervisor(settings["address"], devices, settings["init"])
    _stop_with_owner(settings["owner"], supervisor.stop)
    supervisor.serve()


def _settings() -> Any:
    log_to(sys.stderr, "error")  # Whatever else goes wrong reaches the owner as a request's error.
    return json.loads(sys.argv[1])


def _stop_with_owner(owner: int, stop: Callable[[], None]) -> None:
    """Calls `stop` when the owner asks for it, or dies."""

    def watch() -> None:
        while os.getppid() == owner:
            time.sleep(_OWNER_POLL_SECONDS)
        stop()

    signal.signal(_STOP_SIGNAL, lambda *_: stop())
    threading.Thread(target=watch, daemon=True).start()
