"""Writes a finding as a script that shows it without opscope, with its tensors in a safetensors file.

A finding that has been explained is written as its smallest call, with the numbers in the script itself.
"""

from __future__ import annotations

import itertools
import keyword
import math
import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from opscope.client.report.inline_values import checked_elements, values_source
from opscope.client.report.templating import templates
from opscope.client.report.wording import describe, listing
from opscope.hooks.auditing.results import Finding
from opscope.hooks.files import replacing
from opscope.hooks.frameworks.registry import adapter, provides
from opscope.hooks.frameworks.repro import Repro
from opscope.hooks.ops.arguments import Constant, Opaque, TensorSlot
from opscope.hooks.ops.call import Array, OpCall
from opscope.hooks.printable import printable
from opscope.hooks.tensors.dtypes import name_of
from opscope.hooks.tensors.guards import distinct_part, guarded

Layout = tuple[str, str, tuple[int, ...], tuple[int, ...]]

_ATTEMPTS, _ATTEMPTS_FOR_A_RARE_FAULT = 5, 200

# Those that every supported safetensors has. Any other is stored as its bytes.
_SAFETENSORS_DTYPES = (
    "bool",
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "bfloat16",
    "float16",
    "float32",
    "float64",
)


class NoRepro(Exception):
    """A finding can't be written as a script. The message says why."""


def write_repro(
    finding: Finding, folder: Path, stem: str, *, device: str = "cpu", init: str | None = None
) -> Path:
    """Writes `stem.py`, and `stem.safetensors` if it needs that. Gives the first's path. Raises `NoRepro`.

    `device` is the pool's name for where the op ran, and `init` the file that loaded its kernels.
    """
    script, stored = _script(finding, device, init)
    folder.mkdir(parents=True, exist_ok=True)
    path, beside = folder / f"{stem}.py", folder / f"{stem}.safetensors"
    with replacing(path) as file:  # Both are written before either takes an old one's place.
        file.write(script.encode())
        file.flush()
        if stored:
            with replacing(beside) as tensors:
                tensors.write(safetensors.numpy.save(stored))
    if not stored:  # An earlier repro's would be sent along with this one, and holds the model's values.
        beside.unlink(missing_ok=True)
    return path


def smallest_of(finding: Finding) -> Finding | None:
    """What the finding's repro shows in its place."""
    smallest = finding.explanation.smallest if finding.explanation else None
    return smallest if smallest and smallest.evidence else None


def can_import(function: str) -> bool:
    """Whether a script can find the function: not a lambda, a closure or a part of the user's own script."""
    parts = function.split(".")
    return parts[0] != "__main__" and all(part.isidentifier() for part in parts)


def _script(finding: Finding, device: str, init: str | None) -> tuple[str, dict[str, Array] | None]:
    """The text, and the tensors for a file beside it if it needs one."""
    explanation, smallest = finding.explanation, smallest_of(finding)
    shown = smallest or finding
    evidence, worst = shown.evidence, shown.worst
    if evidence is None:
        raise NoRepro("its tensors were not kept")
    call = evidence.call
    if not provides(call.framework, Repro):
        raise NoRepro(f"opscope writes no scripts for {call.framework}")
    framework = adapter(call.framework, Repro)
    stored = {"expected": _plain(evidence.expected), "allowance": _plain(evidence.allowance)}
    layouts = _store_arguments(call, stored)
    is_complex = np.iscomplexobj(evidence.expected)
    inline = _inline(call, layouts, stored) if smallest and worst and not is_complex else None
    wanders = bool(explanation and explanation.runs and not explanation.same_bits)

    is_frameworks_own = call.function.startswith(f"{call.framework}.")
    environment = templates(html=False)
    environment.filters["source"] = lambda value: _source(value, framework.constants)
    render = partial(
        environment.get_template("repro.py.jinja").render,
        description=_description(finding, smallest),
        framework=framework,
        device=device.rpartition("/")[2].partition(":")[0],
        init=init and os.path.abspath(init),
        function=call.function,
        folders=[]
        if is_frameworks_own
        else list(dict.fromkeys([os.getcwd(), os.path.dirname(finding.file) or os.getcwd()])),
        precision=dict(call.precision),
        switches=dict(call.switches),
        attempts=_ATTEMPTS_FOR_A_RARE_FAULT if wanders else _ATTEMPTS,
        inputs=layouts[: len(call.inputs)],
        grad_outputs=layouts[len(call.inputs) :] if call.backward else None,
        inline=inline,
        shape=tuple(evidence.expected.shape),
        elements=checked_elements(evidence, worst, wanders) if inline is not None and worst else (),
        on_host=list(call.on_host),
        views={n: (call.inputs[n].shape, tuple(call.strides[n]), at) for n, at in call.offsets.items()},
        repeats=dict(call.repeats),
        wanted=list(call.requires_grad),
        arguments=_argument_list(call.template, framework.constants),
        definitions=evidence.source,
        kind=shown.kind,
        role=worst.role if worst else "output",
        position=int(worst.position) if worst else 0,
        index=tuple(worst.index) if worst else None,
        complex=is_complex,
    )
    script = render(functions=_needed(framework.functions, render(functions="")))
    return script, stored if inline is None else None


def _description(finding: Finding, smallest: Finding | None) -> list[str]:
    """Python reads "coding:" in a file's first two lines as its encoding, so no user's text is there."""
    if not (smallest and finding.explanation):
        subject = "a compiled graph" if finding.evidence and finding.evidence.source else "an op"
        heading = f"One call of {subject}, with the inputs on which it went wrong."
        return [heading, "", *describe(finding).splitlines()]
    lines = ["The smallest call that was found to go wrong.", "", *describe(smallest).splitlines()]
    if own := finding.explanation.own_values:
        lines += ["", f"The values of {' and '.join(own)} are taken from the run that showed the fault."]
    if remedies := finding.explanation.goes_away_when:
        shapes = listing([f"{dtype}{list(shape)}" for shape, dtype in finding.inputs])
        lines += [
            "",
            f"It was first seen for {shapes}. There it goes away when",
            *(f"- {each}" for each in remedies),
        ]
    return [*map(printable, lines)]


def _inline(call: OpCall, layouts: list[Layout | None], stored: dict[str, Array]) -> dict[str, str] | None:
    """Source for the values of each stored argument. None if one does not fit in a script."""
    sources = {}
    for number, layout in enumerate(layouts):
        if layout:
            name, dtype, *_ = layout
            source = values_source(stored[name], call.repeats.get(number, number))
            if source is None or dtype not in _SAFETENSORS_DTYPES:
                return None
            sources[name] = source
    return sources


def _needed(functions: str, script: str) -> str:
    """Those of the framework's definitions that the rest of the script uses, with what they use in turn."""
    blocks = functions.strip().split("\n\n\n")
    names = {block: match[1] for block in blocks if (match := re.match(r"(?:def|class) (\w+)", block))}
    kept = {block for block in blocks if block not in names}
    while used := {
        b for b in names.keys() - kept if re.search(rf"(?<![\w.]){names[b]}\(", "\n".join([script, *kept]))
    }:
        kept |= used
    return "\n\n\n".join(block for block in blocks if block in kept) + "\n"


def _store_arguments(call: OpCall, stored: dict[str, Array]) -> list[Layout | None]:
    """Adds the inputs and the gradients to `stored`, and gives the layout of each on the device."""
    named: list[tuple[str, Array | None]] = [(f"input{n}", array) for n, array in enumerate(call.inputs)]
    named += [(f"grad_output{n}", array) for n, array in enumerate(call.grad_outputs or ())]
    layouts: list[Layout | None] = []
    on_device = [*(call.strides or [()] * len(call.inputs)), *call.grad_strides]
    for n, offset in call.offsets.items():
        memory = guarded(call.inputs[n], call.strides[n], offset, n in call.changes)
        named[n], on_device[n] = (named[n][0], memory), (1,)
    for (name, array), strides in itertools.zip_longest(named, on_device):
        if array is None:
            layouts.append(None)
            continue
        strides = tuple(strides or (stride // array.itemsize for stride in array.strides))
        distinct = np.array(distinct_part(array, strides), order="C")
        dtype = name_of(array.dtype)
        stored[name] = distinct if dtype in _SAFETENSORS_DTYPES else distinct.reshape(-1).view(np.uint8)
        layouts.append((name, dtype, array.shape, strides))
    return layouts


def _plain(array: Array) -> Array:
    """`array` in a dtype that NumPy and safetensors both have. A complex number becomes a pair."""
    if np.iscomplexobj(array):
        array = np.stack([array.real, array.imag], axis=-1)
    return np.array(array, None if array.dtype.kind in "biu" else np.float64, order="C")


def _argument_list(template: Any, constants: Mapping[str, str]) -> str:
    args, kwargs = template
    words = [_source(value, constants) for value in args]
    for name, value in kwargs.items():
        if name.isidentifier() and not keyword.iskeyword(name):
            words.append(f"{name}={_source(value, constants)}")
        else:
            words.append(f"**{_source({name: value}, constants)}")
    return ", ".join(words)


def _source(value: Any, constants: Mapping[str, str]) -> str:
    """An expression for a template. Whatever text it holds ends up in a literal."""
    if isinstance(value, TensorSlot):
        return f"inputs[{int(value.index)}]"
    if isinstance(value, Constant):
        if value.kind not in constants or not (value.kind == "device" or value.name.isidentifier()):
            raise NoRepro(f"its argument {value.name!r} can't be written down")
        return constants[value.kind].format(value.name)
    if isinstance(value, dict):
        pairs = (f"{_source(key, constants)}: {_source(item, constants)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, slice):
        return f"slice{_source((value.start, value.stop, value.step), constants)}"
    if isinstance(value, tuple | list):
        items = ", ".join(_source(item, constants) for item in value)
        if isinstance(value, list):
            return f"[{items}]"
        return f"({items},)" if len(value) == 1 else f"({items})"
    if isinstance(value, np.generic):
        return _source(value.item(), constants)
    if isinstance(value, complex) or (isinstance(value, float) and not math.isfinite(value)):
        return f"{type(value).__name__}({str(value)!r})"
    if value is None or value is ... or isinstance(value, int | float | str | bytes):
        return repr(value)
    kind = value.type_name if isinstance(value, Opaque) else type(value).__name__
    raise NoRepro(f"an argument of type {kind} was not recorded")
