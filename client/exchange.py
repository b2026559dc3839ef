"""Gives each rank of a job the outcomes of the others' audits, through the job's key-value store.

A store is no collective: it does not touch the program's own communication, and no call here blocks. A rank
waits for another only while that one shows progress, so an audit cannot deadlock a job.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator

from opscope.broker import payload
from opscope.client.jobs.revival import revived
from opscope.hooks.auditing.results import Outcome
from opscope.hooks.frameworks.distributed import Distributed, Membership, on_each_import
from opscope.hooks.serialization.codec import decode, encode

_CHUNK_BYTES = 4 << 20  # A TCPStore takes 8 MiB at once.
_PROGRESS_SECONDS = 1.0
_START_SECONDS = 10.0  # For ranks that have not begun their audit, and may never.
_SILENCE_SECONDS = 30.0
_SHORT_SILENCE_SECONDS = 5.0  # After an error, the others are most likely stuck in a collective.
_POLL_SECONDS = 0.02

_audits: Counter[str] = Counter()


class Exchange:
    """The ranks' audits belong together if they have one `name`, and as many of that name came before."""

    def __init__(self, name: str) -> None:
        self.membership: Membership | None = None
        self._prefix = f"opscope/{name}"
        self._progress_at = 0.0

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Inside it, the store is found as soon as there is one."""
        return on_each_import(self._watch)

    def show_progress(self) -> None:
        if self.membership and (now := time.monotonic()) - self._progress_at >= _PROGRESS_SECONDS:
            self._progress_at = now
            with contextlib.suppress(RuntimeError):
                self.membership.store.set(self._key(self.membership.rank, "progress"), repr(now).encode())

    @contextlib.contextmanager
    def showing_progress(self) -> Iterator[None]:
        """For work that is sure to end, and can't show progress itself."""
        ended = threading.Event()

        def show() -> None:
            while not ended.wait(_PROGRESS_SECONDS):
                self.show_progress()

        thread = threading.Thread(target=show, daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def trade(
        self, own: Outcome, stopped: str | None, wanted: Iterable[int]
    ) -> dict[int, tuple[Outcome, str]]:
        """The outcome of each `wanted` rank that gives one in time, with why its run stopped, if it did."""
        assert self.membership
        rank, others = self.membership.rank, set(wanted) - {self.membership.rank}
        arrived = {rank: (own, stopped or "")}
        patience = _SHORT_SILENCE_SECONDS if stopped else _SILENCE_SECONDS
        with contextlib.suppress(RuntimeError):  # The process that served the store has gone.
            self._post(rank, arrived[rank])
            for other in self._arrivals(others, "chunks", patience):
                arrived[other] = self._fetch(other)
            self.membership.store.set(self._key(rank, "done"), b"1")
            if rank == 0:  # It may serve the store, which the others are still reading.
                waited_for = set(range(1, self.membership.world_size)) & set(arrived)
                done = list(self._arrivals(waited_for, "done", _SHORT_SILENCE_SECONDS))
                if len(done) == self.membership.world_size - 1:
                    self._delete(arrived)
        return arrived

    def hand_over(self, own: Outcome, stopped: str, taker: int) -> bool:
        """Leaves the outcome for a rank that will `trade`. False if that one has given up waiting."""
        assert self.membership
        rank, _, store = self.membership
        with contextlib.suppress(RuntimeError):
            if not store.check([self._key(taker, "done")]):
                self._post(rank, (own, stopped))
                store.set(self._key(rank, "done"), b"1")
                return store.check([self._key(rank, "done")])  # `set` returns before the store has the key.
        return False

    def _watch(self, distributed: Distributed) -> contextlib.AbstractContextManager[None]:
        with contextlib.suppress(RuntimeError):
            self._join(distributed.launcher())
        return distributed.watch_groups(self._join)

    def _join(self, membership: Membership | None) -> None:
        if membership and membership.world_size > 1 and not self.membership:
            _audits[self._prefix] += 1
            self.membership, self._prefix = membership, f"{self._prefix}/{_audits[self._prefix]}"
            self.show_progress()

    def _key(self, rank: int, name: object) -> str:
        return f"{self._prefix}/{rank}/{name}"

    def _post(self, rank: int, value: object) -> None:
        assert self.membership
        header, buffers = encode(value, "outcome")
        data = b"".join(bytes(chunk) for chunk in payload.Block([header, *buffers]).chunks())
        starts = range(0, len(data), _CHUNK_BYTES)
        for number, start in enumerate(starts):
            self.membership.store.set(self._key(rank, number), data[start : start + _CHUNK_BYTES])
        self.membership.store.set(self._key(rank, "chunks"), b"%d" % len(starts))

    def _chunk_keys(self, rank: int) -> list[str]:
        assert self.membership
        return [self._key(rank, n) for n in range(int(self.membership.store.get(self._key(rank, "chunks"))))]

    def _fetch(self, rank: int) -> tuple[Outcome, str]:
        assert self.membership
        data = bytearray().join(map(self.membership.store.get, self._chunk_keys(rank)))
        header, *buffers = payload.split(memoryview(data))
        outcome, stopped = revived(decode(header, buffers))
        return outcome, stopped

    def _delete(self, ranks: Iterable[int]) -> None:
        assert self.membership
        for rank in ranks:
            for key in self._chunk_keys(rank):
                self.membership.store.delete_key(key)

    def _arrivals(self, ranks: set[int], name: str, patience: float) -> Iterator[int]:
        """Each of `ranks` as it sets the key `name`, until the rest have been silent for `patience`."""
        assert self.membership
        store, awaited = self.membership.store, sorted(ranks)
        progress: list[bytes] = []
        deadline = time.monotonic() + min(patience, _START_SECONDS)
        while awaited and time.monotonic() < deadline:
            for rank in [rank for rank in awaited if store.check([self._key(rank, name)])]:
                awaited.remove(rank)
                yield rank
            keys = [self._key(rank, "progress") for rank in awaited]
            if (latest := [store.get(key) for key in keys if store.check([key])]) != progress:
                progress, deadline = latest, time.monotonic() + patience
            time.sleep(_POLL_SECONDS if awaited else 0)
