"""PyTorch's process-wide state."""

from __future__ import annotations

import importlib
import importlib.util
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from opscope.hooks.adapters.torch.client_state import TorchClientState
from opscope.hooks.adapters.torch.device.precision import settings_in_force
from opscope.hooks.adapters.torch.device.versions import device_versions, is_started
from opscope.hooks.frameworks.client_state import ClientState
from opscope.hooks.frameworks.runtime import Runtime
from opscope.hooks.vendors.registry import back_ends

_C: Any = torch._C
_Setting = tuple[Callable[[], Any], Callable[[Any], object]]

_SMALLEST_DENORMAL = 5e-324
_guards: list[Any] = []  # Inference mode has no setter, and a guard that is freed puts back what it found.


def _flags(*names: str) -> list[_Setting]:
    """What `torch.backends` wraps, which is several times slower to read. Versions differ in their flags."""
    return [
        (getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}"))
        for name in names
        if hasattr(_C, f"_get_{name}") and hasattr(_C, f"_set_{name}")
    ]


def _legacy(read: Callable[[], Any], write: Callable[[Any], object]) -> _Setting:
    """A TF32 switch that refuses to be read once the per-back-end precisions disagree with it."""

    def read_or_none() -> Any:
        try:
            return read()
        except RuntimeError:
            return None

    return read_or_none, lambda value: value is None or write(value)


def _precisions() -> list[_Setting]:
    if not hasattr(_C, "_get_fp32_precision_getter"):
        return []
    scopes = [("generic", "all")]
    scopes += [(back_end, op) for back_end in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")]
    return [
        (partial(_C._get_fp32_precision_getter, *scope), partial(_C._set_fp32_precision_setter, *scope))
        for scope in scopes
    ]


def _autocast(kind: str) -> list[_Setting]:
    return [
        (partial(torch.is_autocast_enabled, kind), partial(torch.set_autocast_enabled, kind)),
        (partial(torch.get_autocast_dtype, kind), partial(torch.set_autocast_dtype, kind)),
    ]


def _default_device() -> Any:
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context and context.device


def _set_default_device(device: Any) -> None:
    torch.set_default_device(device)
    if device is None:  # PyTorch 2.6 leaves a None here, on which `get_default_device` fails.
        del torch._GLOBAL_DEVICE_CONTEXT.device_context


def _pop_modes(depth: int) -> None:
    while _C._len_torch_function_stack() > depth:
        _C._pop_torch_function_stack()


def _pop_dispatch_modes(depth: int) -> None:
    while _C._len_torch_dispatch_stack() > depth:
        _C._pop_torch_dispatch_stack(None)


def _set_inference_mode(on: bool) -> None:
    _guards.append(_C._InferenceMode(on))
    _guards[-1].__enter__()


def _in_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


_SETTINGS: list[_Setting] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (_default_device, _set_default_device),
    (_C._len_torch_function_stack, _pop_modes),
    (_C._len_torch_dispatch_stack, _pop_dispatch_modes),
    (torch.is_inference_mode_enabled, _set_inference_mode),
    (torch.is_grad_enabled, _C._set_grad_enabled),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (lambda: _SMALLEST_DENORMAL * 1.0 == 0, torch.set_flush_denormal),
    (_in_process_group, lambda wanted: wanted or torch.distributed.destroy_process_group()),
    *_autocast("cpu"),
    *_autocast("cuda"),
    _legacy(_C._get_float32_matmul_precision, _C._set_float32_matmul_precision),
    _legacy(_C._get_cudnn_allow_tf32, _C._set_cudnn_allow_tf32),
    *_precisions(),
    *_flags("mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled"),
    *_flags("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic"),
    *(
        (getattr(_C, f"_get_{kernel}_sdp_enabled"), getattr(_C, f"_set_sdp_use_{setter}"))
        for kernel, setter in [
            ("flash", "flash"),
            ("mem_efficient", "mem_efficient"),
            ("math", "math"),
            ("cudnn", "cudnn"),
        ]
    ),
]


class TorchRuntime(Runtime):
    def bind(self, device: str, threads: int) -> None:
        torch.set_num_threads(threads)
        kind = device.partition(":")[0]
        package = None if hasattr(torch, kind) else back_ends("torch").get(kind)
        # Without the package, an init file may still register the kind.
        if package and importlib.util.find_spec(package.partition(".")[0]):
            importlib.import_module(package)

    def select(self, device: str) -> bool:
        try:
            made = torch.empty(1, device=device).device
        except (RuntimeError, ImportError):
            return False
        if f"{made.type}:{made.index or 0}" != device:
            return False
        if made.index:  # Its worker sees the other devices too.
            torch.accelerator.set_device_index(made.index)
        return True

    def state(self) -> Any:
        return [read() for read, _ in _SETTINGS]

    def restore(self, state: Any) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for (read, write), value in zip(_SETTINGS, state, strict=True):
                if read() != value:
                    write(value)

    def client_state(self, device: str) -> ClientState:
        return TorchClientState(device)

    def synchronize(self, device: str) -> None:
        back_end = getattr(torch, device.partition(":")[0], None)
        # A device that has not been used has nothing queued, and asking would create its context.
        if device == "cpu" or not back_end or not is_started(back_end):
            return
        if hasattr(back_end, "synchronize"):
            back_end.synchronize()
        else:  # A copy to the host waits for what is queued before it.
            torch.empty(1, device=device).cpu()

    precision = staticmethod(settings_in_force)

    def versions(self) -> dict[str, str]:
        return {"torch": str(torch.__version__), **device_versions()}


ADAPTER = TorchRuntime()
