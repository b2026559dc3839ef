"""The client: an executor whose workers are devices."""

from __future__ import annotations

import copy
import math
import os
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from numbers import Real
from typing import TYPE_CHECKING, Any, NamedTuple

from opscope.broker.protocol import MOST_RANKS
from opscope.broker.transport.address import default_file
from opscope.client.cluster.local import LocalCluster
from opscope.client.errors import BrokerLost
from opscope.client.future import RequestFuture
from opscope.client.jobs.methods import Jobs
from opscope.client.request import Request, RequestOptions, Target

if TYPE_CHECKING:
    from opscope.client.connection.session import Session
    from opscope.client.shipping.snapshot import Reference

_UNCHANGED: Any = object()
_LONGEST_SELECTOR = 256


class WorkerInfo(NamedTuple):
    device: str
    host: str
    pid: int | None
    """None while the device's worker is starting."""
    busy: bool


class Client(Jobs, Executor):
    """Runs work on a pool of devices. Any thread may use it.

        with Client() as client:
            print(client.run("numpy.add", 1, 2))

    `address` is an endpoint or the path of a connection file. Without one it uses `OPSCOPE_ADDRESS`, else
    the user's running cluster, else a private cluster that ends with the client.
    """

    def __init__(self, address: str | os.PathLike[str] | None = None) -> None:
        self._session = _open(address)
        self._options = RequestOptions()
        self._origin: Client | None = None  # The client that this one was made from, by `options`.
        weakref.finalize(self, self._session.close, False)

    def submit(self, target: Target | Reference, /, *args: Any, **kwargs: Any) -> RequestFuture:
        """Sends `target(*args, **kwargs)` to a device. Later changes to the arguments have no effect."""
        return self._send(Request("run", target, args, kwargs))  # type: ignore[arg-type]

    def run(self, target: Target | Reference, /, *args: Any, **kwargs: Any) -> Any:
        """As `submit(...).result()`, and quicker."""
        if self._options.nproc:
            return self.submit(target, *args, **kwargs).result()
        return self._session.run(Request("run", target, args, kwargs), self._options)  # type: ignore[arg-type]

    def options(
        self,
        *,
        device: str | None = _UNCHANGED,
        timeout: float | None = _UNCHANGED,
        retries: int = _UNCHANGED,
        fresh: bool = _UNCHANGED,
        nproc: int | None = _UNCHANGED,
    ) -> Client:
        """A view of this client whose requests have other options. Closing the view closes nothing.

        `device` is a kind (`cuda`), a device (`cuda:2`) or `host/cuda:2`. `timeout` is in seconds from the
        start on the device. `retries` is how often a request may run again after its worker or the broker was
        lost. `fresh` runs each request in a process that runs no other. `nproc` runs each request on that
        many devices at once, as the ranks of a torchrun job, and gives a list of results by rank.
        """
        given = {"device": device, "timeout": timeout, "retries": retries, "fresh": fresh, "nproc": nproc}
        view = copy.copy(self)
        view._origin = self._origin or self
        view._options = _changed(self._options, {k: v for k, v in given.items() if v is not _UNCHANGED})
        return view

    def put(self, value: object) -> Reference:
        """A reference to a copy of `value`, which goes to each worker once however often it is used."""
        return self._session.put(value)

    def workers(self) -> list[WorkerInfo]:
        workers = self._session.status()["workers"]
        return [WorkerInfo(*(worker[name] for name in WorkerInfo._fields)) for worker in workers]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """As for any executor: `cancel_futures` cancels the requests that have not started."""
        if self._origin:
            return
        try:
            if cancel_futures:
                waiting = [future for future in reversed(self._session.futures()) if not future.running()]
                for future in waiting:
                    future.withdraw()
                for future in waiting:
                    future.cancel()
            self._session.close(wait)
        except BaseException:
            self._abort()
            raise

    def close(self) -> None:
        """Waits for the pending requests, then leaves the cluster."""
        self.shutdown()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """After an exception, Ctrl-C included, pending requests are cancelled and not waited for."""
        if kind and not self._origin:
            self._abort()
        self.shutdown()

    def __repr__(self) -> str:
        return f"<Client of {self._session.address}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError("a Client cannot leave its process")

    def __copy__(self) -> Client:
        view = object.__new__(type(self))
        vars(view).update(vars(self))
        return view

    def _send(self, request: Request) -> RequestFuture:
        if (nproc := self._options.nproc) is None:
            return self._session.submit(request, self._options)
        if request.kind != "run":
            raise ValueError(f"nproc is for run, submit, capture and audit, and not for {request.kind}")
        return self._send_ranks([request] * nproc)

    def _send_to(self, device: str, request: Request) -> RequestFuture:
        return self._session.submit(request, RequestOptions(device))

    def _send_ranks(self, ranks: Sequence[Request]) -> RequestFuture:
        return self._session.submit_gang(ranks, self._options) if self._nproc else self._send(ranks[0])

    @property
    def _nproc(self) -> int | None:
        return self._options.nproc

    def _abort(self) -> None:
        # The last first, so that a device that is freed finds nothing of this client's to start.
        for future in reversed(self._session.futures()):
            future.withdraw()


def _open(address: str | os.PathLike[str] | None) -> Session:
    if address is not None:
        return _session(os.fspath(address))
    if named := os.environ.get("OPSCOPE_ADDRESS"):
        return _session(named)
    if os.path.exists(default_file()):
        try:
            return _session(str(default_file()))
        except BrokerLost:  # The file of a cluster that was killed.
            pass
    cluster = LocalCluster()
    try:
        return _session(cluster.address, cluster.close)
    except BaseException:
        cluster.close()
        raise


def _session(address: str, on_close: Callable[[], None] = lambda: None) -> Session:
    from opscope.client.connection.session import (
        Session,  # It imports NumPy, which a cluster's start need not wait for.
    )

    return Session(address, on_close)


def _changed(options: RequestOptions, given: dict[str, Any]) -> RequestOptions:
    device = given.get("device", options.selector) or ""
    timeout = given.get("timeout", options.timeout)
    retries = given.get("retries", options.retries)
    if not isinstance(device, str) or len(device) > _LONGEST_SELECTOR or not device.isprintable():
        raise ValueError(f"device is {device!r}; give a name such as 'cuda', 'cuda:2' or 'host/cuda:2'")
    if timeout is not None and not (isinstance(timeout, Real) and float(timeout) > 0):
        raise ValueError(f"timeout is {timeout!r}; give a positive number of seconds, or None")
    if not isinstance(retries, int) or retries < 0:
        raise ValueError(f"retries is {retries!r}; give a whole number from 0 up")
    fresh = bool(given.get("fresh", options.fresh))
    nproc = given.get("nproc", options.nproc)
    if nproc is not None and not (type(nproc) is int and 0 < nproc <= MOST_RANKS):
        raise ValueError(f"nproc is {nproc!r}; give a whole number from 1 to {MOST_RANKS:,}, or None")
    seconds = math.inf if timeout is None else float(timeout)
    return RequestOptions(device.strip(), seconds, retries, fresh, nproc)
