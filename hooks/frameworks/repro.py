"""What a standalone script has to say in a framework's own words."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from opscope.hooks.frameworks.registry import Part


@dataclass(frozen=True)
class Repro(Part):
    """Data only. An implementation must not import its framework: the client may not have it."""

    module: ClassVar[str] = "repro"

    imports: str
    """Lines that import the framework."""
    safetensors: str
    """The module of safetensors whose `load_file` suits it."""
    functions: str
    """Source that may use `np`, `pkgutil` and `DEVICE`. A script gets those of these that it calls:

    - `find(name)`: the callable that a record's `function` names.
    - `tensor(stored, dtype, shape, strides)`: a tensor on the device. `stored` came from `load_file`, and
      has the elements in row-major order, perhaps as bytes. An axis of stride 0 is stored with length 1.
    - `stored(values, dtype)`: what `load_file` would give for a list or an array of values.
    - `switch(name, value)`, `on_host(tensor)`: only where the framework has `Switches`.
    - `view(memory, shape, strides, offset)`: a view of a flat tensor.
    - `as_numpy(tensor)`: its elements, in a dtype that NumPy has and that holds them exactly.
    - `forward(op, inputs, precision)`: the tensors that `op(inputs)` returns, as a flat list.
    - `backward(op, inputs, precision, wanted, grad_outputs)`: a gradient for each input, None where
      `wanted` is false. Only where the framework has gradients.
    """
    constants: Mapping[str, str]
    """For each kind of `Constant`, a format that turns its name into source."""
