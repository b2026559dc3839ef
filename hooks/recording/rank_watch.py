"""What a sink that checks ranks against each other needs besides records."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from threading import get_ident
from typing import Any

from opscope.hooks.frameworks.distributed import Distributed
from opscope.hooks.frameworks.reader import TensorReader
from opscope.hooks.frameworks.registry import adapter, provides
from opscope.hooks.ops.op import Op
from opscope.hooks.ops.record import Sharding, TensorEntry
from opscope.hooks.recording.forward import ForwardRecorder
from opscope.hooks.recording.parameter_gradients import ParameterGradient
from opscope.hooks.recording.sink import ModelCall, RankListener


class RankWatch:
    def __init__(self, forward: ForwardRecorder, listener: RankListener) -> None:
        self.listener = listener
        self._forward, self._emitter = forward, forward.emitter

    def record_inside(
        self, op: Op, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Records a collective that another op starts."""
        try:
            self._forward.record(op, function, args, kwargs)
        finally:
            self._emitter.hidden_threads.add(get_ident())

    def redistributed(
        self, reader: TensorReader, before: tuple[Any, Sharding], after: tuple[Any, Sharding]
    ) -> None:
        """The op that is running has turned one rank's part of a tensor into another part."""
        entries = [self._read(reader, tensor) for tensor, _ in (before, after)]
        entries[0].sharding, entries[1].sharding = before[1], after[1]
        self._emitter.run_hidden(self.listener.redistributed, *entries)

    def model_called(self, reader: TensorReader, model: Any) -> None:
        """`model` is about to run, and no other module is running."""
        forward = self._forward
        is_recomputed = forward.frameworks[reader.framework].autograd.in_backward()  # It is part of a model.
        if is_recomputed or not provides(reader.framework, Distributed):
            return
        call = ModelCall(
            model,
            *forward.modules.running[-1],
            forward.step,
            *forward.source_lines.innermost(1),
            adapter(reader.framework, Distributed).parameters(model),
            lambda tensor: self._read(reader, tensor),
        )
        with reader.bypass():
            self._emitter.run_hidden(self.listener.model_called, call)

    def updating(self, reader: TensorReader, gradients: Iterable[ParameterGradient]) -> None:
        with reader.bypass():
            pairs = ((each.parameter, each.gradient) for each in gradients)
            self._emitter.run_hidden(self.listener.updating, pairs)

    def _read(self, reader: TensorReader, tensor: Any) -> TensorEntry:
        entries: list[TensorEntry] = []
        with reader.bypass():
            read = self._emitter.entries.read
            self._emitter.run_hidden(lambda: entries.append(read(reader, tensor, {}, None, ())))
        return entries[0]
