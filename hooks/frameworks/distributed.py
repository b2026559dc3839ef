"""The part of an adapter that knows how a framework's ranks find each other. It starts no collective."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from socket import socket
from typing import Any, NamedTuple, Protocol

from opscope.hooks.frameworks.registry import FRAMEWORKS, Part, adapter, provides
from opscope.hooks.import_watch import when_imported


class Store(Protocol):
    """The keys and values that a job's ranks share. A method raises RuntimeError if the store has gone."""

    def set(self, key: str, value: bytes, /) -> object: ...

    def check(self, keys: list[str], /) -> bool:
        """Whether all of them have been set. It does not wait."""

    def get(self, key: str, /) -> bytes: ...

    def delete_key(self, key: str, /) -> object: ...


class Membership(NamedTuple):
    rank: int
    world_size: int
    store: Store


class Parameter(NamedTuple):
    name: str
    tensor: Any
    replicas: str | None
    """If the framework manages it, a name that is the same on just the ranks that hold the same values."""


class Distributed(Part, ABC):
    module = "distributed"

    @abstractmethod
    def serve_rendezvous(self, listener: socket) -> object:
        """For rank 0 of a gang: lets the ranks meet at `listener` for as long as the result is kept."""

    @abstractmethod
    def watch_groups(self, on_join: Callable[[Membership], None]) -> AbstractContextManager[None]:
        """Calls `on_join` whenever the process joins a job: at once, if it is in one."""

    @abstractmethod
    def end_groups(self) -> None:
        """Leaves the job, as the process's exit would."""

    @abstractmethod
    def launcher(self) -> Membership | None:
        """The store of a launcher that has one, which outlasts every rank."""

    @abstractmethod
    def parameters(self, model: Any) -> Iterable[Parameter]:
        """Nothing unless the process is one of several ranks."""


@contextmanager
def on_each_import(enter: Callable[[Distributed], AbstractContextManager[object]]) -> Iterator[None]:
    """Enters `enter(part)` for each framework that has this part, as soon as that is imported."""
    with ExitStack() as stack:

        def imported(framework: str) -> None:
            stack.enter_context(enter(adapter(framework, Distributed)))

        for framework in FRAMEWORKS:
            if provides(framework, Distributed):
                stack.callback(when_imported(framework, partial(imported, framework)))
        yield
