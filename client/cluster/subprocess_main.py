"""A broker or a supervisor in a process that ends with its owner.

Each imports only what it needs, because a cluster's start waits for that.
"""

from __future__ import annotations

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opscope.broker.logs import log_to
from opscope.worker.launch import lasting_imports

STOP_SECONDS = 10.0
_OWNER_POLL_SECONDS = 0.5
_STOP_SIGNAL = signal.SIGUSR1  # Unlike SIGINT, it ends a process that is still starting without a traceback.


def stop_process(process: subprocess.Popen[bytes]) -> None:
    """Asks, then kills, a broker or a supervisor that this module runs."""
    process.send_signal(_STOP_SIGNAL)
    try:
        process.wait(STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def serve_broker() -> None:
    with lasting_imports():
        from opscope.broker.server import Broker
        from opscope.broker.transport.address import Address
        from opscope.broker.transport.auth import ROLES, Keyring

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
    with lasting_imports():
        from opscope.worker.devices import Device
        from opscope.worker.supervision.supervisor import Supervisor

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
