"""Records each parameter's gradient as its optimizer is about to see it: summed, reduced and clipped."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from opscope.hooks.frameworks.reader import TensorReader
from opscope.hooks.ops.record import BACKWARD, GRADIENT, Record
from opscope.hooks.recording.forward import ForwardRecorder
from opscope.hooks.recording.module_paths import Place


class ParameterGradient(NamedTuple):
    place: Place
    """Of the module that holds the parameter."""
    name: str
    """The parameter's, in that module."""
    parameter: Any
    gradient: Any


def record_gradients(
    recorder: ForwardRecorder, reader: TensorReader, gradients: Iterable[ParameterGradient]
) -> None:
    """Call it inside `Emitter.run_hidden`."""
    emitter, provenance = recorder.emitter, recorder.provenance
    file, line = recorder.source_lines.innermost(1)
    with reader.bypass():
        for place, name, parameter, gradient in gradients:
            number = recorder.counts.get(GRADIENT, 0)
            recorder.counts[GRADIENT] = number + 1
            if not recorder.filters.keeps_call(GRADIENT, place.path):
                continue
            provenance.hand_over_gradient(parameter, gradient)
            producer = provenance.of(reader, gradient)
            record = Record(
                *(next(emitter.ids), GRADIENT, number, BACKWARD, recorder.step, *place, file, line),
                framework=reader.framework,
                kind=GRADIENT,
                kwargs={"parameter": name},
                grad_inputs=[emitter.entries.read(reader, gradient, {}, producer.name, producer.ids)],
            )
            emitter.sink.add(record, None)
