"""Remembers which record made each tensor, and which ones added to its gradient. It keeps no tensor alive."""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any

from opscope.hooks.adapters.interceptor import Interceptor

_MOST_SHARES = 256  # A parameter whose gradient is never looked at would gather them for ever.


class Origin:
    """One state of a tensor. It outlives the tensor while a backward record may still refer to it."""

    __slots__ = ("ids", "name", "share_ids", "share_name")

    def __init__(self, name: str | None = None, ids: tuple[int, ...] = ()) -> None:
        self.name, self.ids = name, ids
        self.share_name: str | None = None
        self.share_ids: tuple[int, ...] = ()

    def add_share(self, name: str, ids: tuple[int]) -> None:
        self.share_name, self.share_ids = name, (ids + self.share_ids)[:_MOST_SHARES]

    def take_shares(self) -> tuple[str | None, tuple[int, ...]]:
        """The producer and the producers' ids of the gradient so far."""
        shares = self.share_name, self.share_ids
        self.share_name, self.share_ids = None, ()
        return shares


_Table = dict[int, tuple[Origin, Any]]
"""From an object's id to an origin, and to the weak reference that removes the row when the object dies."""


class Origins:
    def __init__(self) -> None:
        self._tensors: _Table = {}
        self._written: _Table = {}
        """The latest write to each piece of memory, which all its views have seen."""

    def of(self, interceptor: Interceptor, tensor: Any) -> Origin:
        row = self._tensors.get(id(tensor))
        if self._written:
            write = self._written.get(id(interceptor.memory(tensor)))
            if write and write[0].ids > (row[0].ids if row else ()):
                return write[0]
        return row[0] if row else self.made(tensor, Origin())

    def made(self, tensor: Any, origin: Origin, table: _Table | None = None) -> Origin:
        table, key = self._tensors if table is None else table, id(tensor)
        try:  # noqa: SIM105
            table[key] = origin, weakref.ref(tensor, partial(table.pop, key))
        except TypeError:  # A NumPy scalar can't be referred to weakly.
            pass
        return origin

    def wrote(self, interceptor: Interceptor, tensor: Any, origin: Origin) -> None:
        self.made(tensor, origin)
        self.made(interceptor.memory(tensor), origin, self._written)

    def hand_over_gradient(self, tensor: Any, gradient: Any) -> None:
        """`gradient` is where the framework has added up the shares of `tensor`'s gradient."""
        row = self._tensors.get(id(tensor))
        if row and row[0].share_ids:
            self.made(gradient, Origin(*row[0].take_shares()))

    def forget(self, tensor: Any) -> None:
        self._tensors.pop(id(tensor), None)

    def clear(self) -> None:
        self._tensors.clear()
        self._written.clear()
