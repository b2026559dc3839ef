"""Remembers which record made each tensor, and which ones added to its gradient. It keeps no tensor alive."""

from __future__ import annotations

import weakref
from typing import Any

from opscope.hooks.frameworks.reader import TensorReader

_MOST_SHARES = 256  # A parameter whose gradient is never looked at would gather them for ever.


class Producer:
    """The record that left a tensor as it is. It outlives the tensor while a backward record may need it."""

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


class _Reference(weakref.ref[Any]):
    __slots__ = ("key", "producer")

    key: int
    producer: Producer


class _Table:
    """From an object, by identity, to a producer."""

    def __init__(self) -> None:
        references: dict[int, _Reference] = {}
        self.references = references
        self._forget = lambda reference: references.pop(reference.key, None)

    def set(self, holder: Any, producer: Producer) -> None:
        try:
            reference = _Reference(holder, self._forget)
        except TypeError:  # A NumPy scalar can't be referred to weakly.
            return
        reference.key, reference.producer = id(holder), producer
        self.references[reference.key] = reference


class Provenance:
    def __init__(self) -> None:
        self._tensors = _Table()
        self._written = _Table()
        """The latest write to each piece of memory, which all its views have seen."""
        self.made = self._tensors.set
        """Takes a new tensor and its producer."""

    def of(self, reader: TensorReader, tensor: Any) -> Producer:
        reference = self._tensors.references.get(id(tensor))
        producer = reference.producer if reference is not None else Producer()
        written = self._written.references
        write = written.get(id(reader.storage(tensor))) if written else None
        if write is not None and write.producer.ids > producer.ids:
            producer = write.producer
        elif reference is None:
            self._tensors.set(tensor, producer)
        return producer

    def wrote(self, reader: TensorReader, tensor: Any, producer: Producer) -> None:
        self._tensors.set(tensor, producer)
        self._written.set(reader.storage(tensor), producer)

    def copied(self, reader: TensorReader, tensor: Any, copy: Any) -> None:
        """`copy` stands in for `tensor`, and the shares of its gradient count as the tensor's."""
        self._tensors.set(copy, self.of(reader, tensor))

    def also_made(self, reader: TensorReader, tensor: Any, twin: Any) -> None:
        """Whatever made `twin` counts among the producers of `tensor`."""
        producer = self.of(reader, tensor)
        producer.ids += tuple(id for id in self.of(reader, twin).ids if id not in producer.ids)

    def hand_over_gradient(self, tensor: Any, gradient: Any) -> None:
        """`gradient` is where the framework has added up the shares of `tensor`'s gradient."""
        reference = self._tensors.references.get(id(tensor))
        if reference is not None and reference.producer.share_ids:
            self._tensors.set(gradient, Producer(*reference.producer.take_shares()))

    def forget(self, tensor: Any) -> None:
        self._tensors.references.pop(id(tensor), None)

    def clear(self) -> None:
        self._tensors.references.clear()
        self._written.references.clear()
