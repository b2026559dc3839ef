"""A client's side of a gang: one request for each rank, behind one future."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from opscope.broker import protocol
from opscope.client.connection.io_loop import IoLoop
from opscope.client.connection.pending_request import PendingRequest
from opscope.client.errors import (
    BrokerLost,
    OpscopeError,
    RankStopped,
    RemoteError,
    WorkerCrashed,
    lost_a_peer,
)
from opscope.client.future import RequestFuture, RequestInfo
from opscope.client.request import Request, RequestOptions
from opscope.client.shipping.packing import Packed
from opscope.client.shipping.snapshot import Snapshot

_NO_REQUEST = -1
_CAUSE_SECONDS = 10.0  # How long an error that only tells of a lost rank waits for that rank's own.


class Gang:
    """The future gives a list by rank, or the error of the first rank to fail once all have been stopped."""

    def __init__(
        self, io: IoLoop, first_ids: Iterator[int], ranks: Sequence[Request], packed: Packed,
        options: RequestOptions,
    ) -> None:  # fmt: skip
        """`ranks` differ only in their callbacks. Each start takes one of `first_ids`, for its rank 0."""
        self.future = RequestFuture(_NO_REQUEST, self)
        self._io, self._first_ids, self._requests, self._packed = io, first_ids, ranks, packed
        self._retries, self._options = options.retries, options._replace(retries=0)
        self._arguments = Snapshot(packed, io.limits, io.pool, io.local)
        self._lock = threading.RLock()
        self._ranks: list[PendingRequest] = []
        self._errors: list[tuple[int, BaseException]] = []  # Of the ranks, in the order of their arrival.
        self._patience: threading.Timer | None = None
        self.call_back, self.prepare_to_wait = io.call_back, io.prepare_to_wait

    def start(self) -> None:
        self._errors = []
        self._ranks = ranks = [
            PendingRequest(self._io, id, request, self._packed, self._options, self._arguments)
            for id, request in enumerate(self._requests, next(self._first_ids))
        ]
        first = ranks[0].submission
        for rank, pending in enumerate(ranks):
            pending.future = _RankFuture(pending.id, self._io, self, rank)
            pending.submission = () if rank else (protocol.GANG, len(ranks), *first[1:])
        try:
            for pending in reversed(ranks):  # No rank is answered before all are known.
                self._io.start(pending)
        except BaseException:
            self.withdraw()
            raise

    def withdraw(self, id: int = 0) -> None:
        for pending in self._ranks:
            pending.future.withdraw()

    def is_pending(self, id: int) -> bool:
        return bool(self._ranks)

    def rank_ended(self, rank: int, future: Future[Any]) -> None:
        """Called when a rank's future is done, and when the rank has left the cluster, in either order."""
        with self._lock:
            if not self._ranks or self._ranks[rank].future is not future:
                return
            if future.cancelled():
                if not self._errors and not self.future.done():  # `shutdown` sees only the ranks.
                    self.future.withdraw()
            elif future.done() and (error := Future.exception(future)) and rank not in dict(self._errors):
                self._errors.append((rank, error))
                self._stop_after(error)
            if self._ranks and all(p.future.done() and not self._io.is_pending(p.id) for p in self._ranks):
                self._conclude()

    def _stop_after(self, error: BaseException) -> None:
        if isinstance(error, RankStopped):
            return
        if not _lost_a_peer(error):
            self.withdraw()
        elif self._patience is None:
            self._patience = threading.Timer(_CAUSE_SECONDS, self.withdraw)
            self._patience.daemon = True
            self._patience.start()

    def _conclude(self) -> None:
        if self._patience:
            self._patience.cancel()
        futures, self._patience, self._ranks = [pending.future for pending in self._ranks], None, []
        self.future.info, self.future.ranks = futures[0].info, tuple(future.info for future in futures)
        if self._errors and not self.future.cancelled():
            rank, error = min(self._errors, key=lambda ended: _remoteness(ended[1]))
            if isinstance(error, WorkerCrashed | BrokerLost) and self._retry():
                return
            if isinstance(error, OpscopeError) and futures[rank].info:
                error.rank, self.future.info = rank, futures[rank].info
            self.future.settle(error=error)
        elif not self.future.cancelled():
            self.future.settle([Future.result(future) for future in futures])
        self.future.leave_cluster(cancelled=False)
        self.future._owner = self._io  # Or it would keep the arguments, and by a cycle its own results.

    def _retry(self) -> bool:
        if not self._retries:
            return False
        self._retries -= 1
        self.future._started = False
        for request in self._requests:
            if request.on_retry:
                request.on_retry()
        try:
            self.start()
        except RuntimeError:  # The client is closing.
            return False
        return True


class _RankFuture(RequestFuture):
    def __init__(self, id: int, io: IoLoop, gang: Gang, rank: int) -> None:
        super().__init__(id, io)
        self._gang, self._rank = gang, rank
        Future.add_done_callback(self, partial(gang.rank_ended, rank))

    def start(self, info: RequestInfo) -> None:
        super().start(info)
        if self._rank == 0:
            self._gang.future.start(info)

    def leave_cluster(self, cancelled: bool) -> None:
        super().leave_cluster(cancelled)
        self._gang.rank_ended(self._rank, self)


def _lost_a_peer(error: BaseException) -> bool:
    return isinstance(error, RemoteError) and lost_a_peer(f"{error.type}: {error.message}")


def _remoteness(error: BaseException) -> int:
    """How far an error is from being the cause of the others."""
    return 2 if isinstance(error, RankStopped) else int(_lost_a_peer(error))
