"""Saves and restores what a rerun may change: the random state, tensors and generators."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from opscope.hooks.ops.record import Record


class RandomState:
    """Of the global generators of Python, NumPy, and PyTorch on the CPU and on some devices."""

    def __init__(self, devices: Iterable[torch.device], others: bool = True) -> None:
        """Without `others`, of PyTorch's alone."""
        self._others: Any = (random.getstate(), np.random.get_state()) if others else None
        self._cpu = torch.get_rng_state()
        self._devices = {
            device: getattr(torch, device.type).get_rng_state(device)
            for device in devices
            if hasattr(getattr(torch, device.type, None), "get_rng_state")
        }

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        present = RandomState(self._devices)
        self.restore()
        try:
            yield
        finally:
            present.restore()

    def others_have_drawn(self) -> bool:
        python, numpy = self._others
        return python != random.getstate() or not all(map(np.array_equal, numpy, np.random.get_state()))

    def restore(self) -> None:
        if self._others:
            random.setstate(self._others[0])
            np.random.set_state(self._others[1])
        torch.set_rng_state(self._cpu)
        for device, state in self._devices.items():
            getattr(torch, device.type).set_rng_state(state, device)


def random_state_for(record: Record) -> RandomState | None:
    """None if no backward pass can follow."""
    if not (torch.is_grad_enabled() and any(entry.requires_grad for entry in record.inputs)):
        return None
    return RandomState({torch.device(entry.device) for entry in record.inputs})


def saved(value: Any) -> tuple[Callable[[], object], int] | None:
    if isinstance(value, torch.Generator):
        return functools.partial(value.set_state, value.get_state()), 0
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.requires_grad:
        return None  # A forward does not write to what it trains.
    if value.layout is not torch.strided or value.is_meta or value.is_nested or value.is_inference():
        return None
    return functools.partial(_put_back, value, value.clone(), value._version), value.nbytes


def _put_back(tensor: torch.Tensor, contents: torch.Tensor, version: int) -> None:
    """Autograd refuses a saved tensor whose version has moved, so that goes back too."""
    if tensor._version == version and torch.equal(tensor, contents):
        return
    if tensor.shape != contents.shape:
        tensor.resize_as_(contents)
    if 0 not in tensor.stride():
        tensor.copy_(contents)
    if torch.__version__ < "2.7":
        torch._C._autograd._unsafe_set_version_counter(tensor, version)  # type: ignore[arg-type]
    else:
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))
