"""Chooses the calls that run on the host's reference in place of the device, and says what became of each.

Filters, `pause()` and the level choose what is recorded. They never change what is bypassed.
"""

from __future__ import annotations

import difflib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from threading import get_ident
from typing import Any, NamedTuple

from opscope.hooks.frameworks.registry import Part, adapter, provides
from opscope.hooks.ops.op import COMPILED, Op
from opscope.hooks.ops.record import FORWARD, Record
from opscope.hooks.ops.traits import plain_name
from opscope.hooks.recording.flatten import Found
from opscope.hooks.recording.forward import ForwardRecorder, framework_of, repeats_among
from opscope.hooks.recording.sink import LiveCall

_IN_COMPILED_CODE = "Nothing inside torch.compile was bypassed. Run that code eagerly to bypass its ops."


class NotBypassed(Exception):
    """A call must run on its device after all. The message says why."""


class StandIn(NamedTuple):
    function: Callable[..., Any]
    """Takes the call's arguments, and gives and writes what the op would have."""
    remark: str = ""
    """How its results are made, if not by the reference."""


class HostCalls(Part, ABC):
    module = "bypass"

    @abstractmethod
    def stand_in(self, record: Record, live: LiveCall, written: Sequence[Any]) -> StandIn | None:
        """For a call that is about to run, whose record has no entries yet. It writes to `written`.

        None if the call computes no tensor. Raises `NotBypassed`.
        """


def bypass_names(given: str | Iterable[str] | None) -> tuple[str, ...]:
    """Checks the ops that a user names. Raises ValueError for anything but names."""
    if given is None:
        return ()
    words = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(word, str) for word in words):
        raise ValueError(f"bypass must be an op's name or a list of names, not {given!r}")
    return tuple(dict.fromkeys(name for word in words for name in word.replace(",", " ").split()))


class Bypass:
    """Takes the place of `ForwardRecorder.record` in a capture that bypasses ops."""

    def __init__(self, names: Sequence[str], forward: ForwardRecorder) -> None:
        self.recording = False
        """Whether calls are recorded now, too."""
        self._forward, self._emitter = forward, forward.emitter
        self._names, self._unmatched = names, dict.fromkeys(names)
        self._is_named: dict[tuple[str, str], bool] = {}

    def record(
        self, op: Op, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if op.kind == COMPILED:
            self._note(_IN_COMPILED_CODE)
        elif op.kind in ("builtin", "custom") and not self._forward.site and self._named(op):
            with self._hidden():
                stand_in = self._stand_in(op, function, args, kwargs)
            if stand_in:
                op, function = replace(op, bypassed=True, shows_inside=False, views=False), stand_in
        if self.recording and (self._forward.filters.level == "op" or op.kind == "module"):
            return self._forward.record(op, function, args, kwargs)
        if op.shows_inside:
            return function(*args, **kwargs)
        with self._hidden():
            return function(*args, **kwargs)

    def finish(self) -> None:
        ran = {name for name, _ in self._is_named}
        for name in self._unmatched:
            near = difflib.get_close_matches(name, ran, n=1)
            guess = f" Did you mean {near[0]}?" if near else ""
            self._note(f"No op named {name!r} ran, so nothing was bypassed for that name.{guess}")

    def _named(self, op: Op) -> bool:
        key = op.name, op.function
        if key not in self._is_named:
            matching = [name for name in self._names if _names(name, op)]
            for name in matching:
                self._unmatched.pop(name, None)
            self._is_named[key] = bool(matching)
        return self._is_named[key]

    def _stand_in(
        self, op: Op, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[..., Any] | None:
        found: Found = []
        positional, named = self._forward.flattener.flatten((args, kwargs), found)
        inputs, framework = [tensor for _, tensor in found], op.framework or framework_of(found)
        record = Record(0, op.name, 0, FORWARD, framework=framework, function=op.function, kind=op.kind)
        record.args, record.kwargs, record.repeats = positional, named, repeats_among(inputs)
        record.precision = self._forward.frameworks[framework].runtime.precision(inputs)
        reference = self._emitter.sink.reference_for(record) or op.reference
        try:
            if not provides(framework, HostCalls):
                raise NotBypassed(f"opscope cannot bypass the ops of {framework}")
            live = LiveCall(function, args, kwargs, inputs, [], reference)
            written = [*op.writes(args, kwargs)] if op.writes else []
            stand_in = adapter(framework, HostCalls).stand_in(record, live, written)
        except NotBypassed as reason:
            self._note(f"A call of {op.name} was not bypassed: {reason}.")
            return None
        if stand_in is None:
            return None
        self._emitter.tell_once(self._emitter.sink.bypassed, op.name)
        if stand_in.remark:
            self._note(f"A bypassed call of {op.name} {stand_in.remark}.")
        return stand_in.function

    @contextmanager
    def _hidden(self) -> Iterator[None]:
        self._emitter.hidden_threads.add(get_ident())
        try:
            yield
        finally:
            self._emitter.hidden_threads.discard(get_ident())

    def _note(self, text: str) -> None:
        self._emitter.tell_once(self._emitter.sink.note, text)


def _names(name: str, op: Op) -> bool:
    """A name or a glob covers the op's in-place form too. `library::name` is that library's op alone."""
    if "::" in name:
        return f".{name.replace('::', '.')}." in f".{op.function}."
    return any(fnmatchcase(each, name.removesuffix("_backward")) for each in (op.name, plain_name(op.name)))
