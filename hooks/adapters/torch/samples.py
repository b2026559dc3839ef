"""Calls of PyTorch's ops, from OpInfo: the database of sample inputs that PyTorch's own tests run."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import pkgutil
import random
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from opscope.hooks.adapters.torch.caller import ADAPTER as CALLER
from opscope.hooks.adapters.torch.capture.op_catalog import Ops, classify
from opscope.hooks.adapters.torch.tensors import ADAPTER as TENSORS
from opscope.hooks.adapters.torch.tensors import name_of_constant
from opscope.hooks.frameworks.caller import NotInstalled
from opscope.hooks.frameworks.reader import TensorReader
from opscope.hooks.frameworks.samples import Samples
from opscope.hooks.ops.arguments import Constant, Opaque, TensorSlot, leaves
from opscope.hooks.ops.call import OpCall
from opscope.hooks.ops.op import Op
from opscope.hooks.ops.traits import plain_name
from opscope.hooks.recording.flatten import Flattener, Found

_NO_OPS = ("broadcast_shapes", "jiterator_")
_PYTHON_PACKAGES = ("masked.", "signal.", "sparse.")
"""Their functions are built from ops, some of the same names, so they keep their package in their name."""
_DEVICE = Constant("device", "cpu")


class OpInfoSamples(Samples):
    def ops(self) -> dict[str, list[str]]:
        return {
            op: sorted({name_of_constant(dtype) for entry in entries for dtype in _dtypes(entry)})
            for op, entries in sorted(_entries_by_op().items())
        }

    def calls(self, op: str, dtype: str) -> Iterator[OpCall | str]:
        wanted = TENSORS.dtype_of(dtype)
        for entry in _entries_by_op()[op]:
            if wanted in _dtypes(entry):
                try:
                    yield from (_call_of(entry, sample) for sample in samples_of(entry, wanted))
                except Exception as error:
                    yield f"OpInfo could not make a sample: {error}".partition("\n")[0]

    def in_place(self, call: OpCall) -> OpCall | None:
        (args, kwargs), name = call.template, call.function.rpartition(".")[2]
        if not args or not isinstance(args[0], TensorSlot) or name != call.op:
            return None
        function = pkgutil.resolve_name(call.function)
        if inspect.isfunction(function) and "inplace" in inspect.signature(function).parameters:
            return dataclasses.replace(call, template=(args, {**kwargs, "inplace": True}), changes=(0,))
        if hasattr(torch.Tensor, f"{name}_") and call.function in (f"torch.{name}", f"torch.Tensor.{name}"):
            return dataclasses.replace(call, op=f"{name}_", function=f"torch.Tensor.{name}_", changes=(0,))
        return None

    def takes_out(self, call: OpCall) -> bool:
        entries = _entries_by_op().get(call.op.rstrip("_"), ())
        return any(entry.supports_out and call.function == f"torch.{entry.name}" for entry in entries)


@functools.cache
def database() -> list[Any]:
    """OpInfo's entries, but for those that run no kernel of a device's."""
    try:
        # The import forbids setting `torch.backends`' flags, which later work in this process may do.
        with torch.backends.__allow_nonbracketed_mutation():
            from torch.testing._internal.common_methods_invocations import op_db
    except ImportError as error:
        raise NotInstalled(f"PyTorch's OpInfo database does not load ({error})") from None
    return [entry for entry in op_db if not entry.name.startswith(_NO_OPS)]


def samples_of(entry: Any, dtype: torch.dtype) -> Iterator[Any]:
    """On the host. Their tensors require a gradient where the op has one."""
    backward = entry.supported_backward_dtypes("cpu") | entry.supported_backward_dtypes("cuda")
    torch.default_generator.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    # Not `sample_inputs`, which spends most of its time looking through the stack for a test case.
    yield from entry.sample_inputs_func(entry, "cpu", dtype, entry.supports_autograd and dtype in backward)


def _dtypes(entry: Any) -> set[torch.dtype]:
    return {*entry.supported_dtypes("cpu"), *entry.supported_dtypes("cuda")}


@functools.cache
def _entries_by_op() -> dict[str, list[Any]]:
    entries = defaultdict(list)
    for entry in database():
        if entry.name.startswith(_PYTHON_PACKAGES):
            name = entry.name
        else:
            name = _op_of(_function_of(entry) or entry.op, entry).name
        entries[name.rstrip("_")].append(entry)
    return entries


def _function_of(entry: Any) -> Any:
    """The public function that the entry is named after, if there is one."""
    for path in (entry.name, f"torch.{entry.name}", f"torch.Tensor.{entry.name}"):
        with contextlib.suppress(ImportError, AttributeError, ValueError):
            if path.startswith("torch.") and callable(found := pkgutil.resolve_name(path)):
                return found
    return None


def _op_of(function: Any, entry: Any) -> Op:
    found = classify(function)
    if isinstance(found, Ops) and "<" not in found.plain.name and found.plain.kind == "builtin":
        return found.plain
    return Op(entry.name.rpartition(".")[2], f"torch.{entry.name}", "torch")


class _Reached(BaseException):
    """Carries the function, args and kwargs of a call that was not made."""


class _StopAt(TorchFunctionMode):
    """Finds the call of an op inside the wrapper that OpInfo has put round it."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = plain_name(name)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = classify(func)
        name = found.plain.name if isinstance(found, Ops) else getattr(func, "__name__", "")
        if plain_name(name) == self._name:
            raise _Reached(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


def _unwrapped(entry: Any, sample: Any) -> tuple[Any, Any, Any]:
    args, kwargs = (sample.input, *sample.args), sample.kwargs
    function = _function_of(entry)
    if entry.op is not function:
        try:
            # The wrapper of a random op saves the device's generator, which a new device may lack.
            with (
                mock.patch("torch.testing._utils.freeze_rng_state", lambda: torch.random.fork_rng([])),
                _StopAt(_op_of(function or entry.op, entry).name),
            ):
                entry.op(*args, **kwargs)
        except _Reached as reached:
            function, args, kwargs = reached.args
        else:
            function = None if inspect.isfunction(function) else function  # Its arguments are others.
    return function, args, kwargs


def _call_of(entry: Any, sample: Any) -> OpCall | str:
    function, args, kwargs = _unwrapped(entry, sample)
    if function is None:
        return "OpInfo's sample calls no function of this name"
    if options := [each for each in kwargs.values() if dataclasses.is_dataclass(each)]:
        return f"an argument is a {type(options[0]).__name__}"
    op = _op_of(function, entry)
    if entry.name.startswith(_PYTHON_PACKAGES):
        op = Op(entry.name, f"torch.{entry.name}", "torch")
    flattener = Flattener()
    flattener.add(TensorReader(TENSORS))
    found: Found = []
    positional, named = flattener.flatten((tuple(args), dict(kwargs)), found)
    tensors = [tensor for _, tensor in found]
    if opaque := [leaf for leaf in leaves((positional, named)) if isinstance(leaf, Opaque)]:
        return f"an argument is a {opaque[0].type_name}"
    if any(tensor.layout is not torch.strided for tensor in tensors):
        return "an input is sparse"
    if named.get("device") is not None or not tensors:
        named["device"] = _DEVICE
    named.pop("requires_grad", None)
    ops = classify(function)
    writes = ops.in_place.writes if isinstance(ops, Ops) else None
    written = {id(tensor) for tensor in writes(args, kwargs)} if writes else set()
    return OpCall(
        "torch",
        op.name,
        op.function,
        (tuple(_DEVICE if each == "cpu" else each for each in positional), named),
        [TENSORS.to_numpy(tensor).copy("C") for tensor in tensors],
        requires_grad=[tensor.requires_grad for tensor in tensors],
        changes=tuple(n for n, tensor in enumerate(tensors) if id(tensor) in written),
        strides=[tensor.stride() for tensor in tensors],
        parameters=CALLER.parameter_names(op.function, function),
    )


ADAPTER = OpInfoSamples()
