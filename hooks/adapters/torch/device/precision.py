"""The PyTorch settings that lower an op's precision."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch

_BACKENDS = {"cuda": "cuda", "cpu": "mkldnn"}


def settings_in_force(inputs: list[Any]) -> Mapping[str, Any]:
    """Such as `{"autocast": "bfloat16", "tf32_conv": True}`, for the device of `inputs`."""
    device = "cpu"
    for tensor in inputs:
        if isinstance(tensor, torch.Tensor) and not tensor.is_cpu:
            device = tensor.device.type
    autocast = None
    if torch._C._is_any_autocast_enabled() and torch.amp.is_autocast_available(device):
        autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    backend = _BACKENDS.get(device)
    if backend is None:
        return _settings(autocast, "", "")
    return _settings(autocast, _float32_as(backend, "matmul"), _float32_as(backend, "conv"))


def _float32_as_before_2_9(backend: str, engine: str) -> str:
    if engine == "conv":
        return "tf32" if backend == "cuda" and torch.backends.cudnn.allow_tf32 else ""
    if backend == "cuda":
        return "tf32" if torch.backends.cuda.matmul.allow_tf32 else ""
    return "bf16" if torch.get_float32_matmul_precision() == "medium" else ""


_float32_as = getattr(torch._C, "_get_fp32_precision_getter", _float32_as_before_2_9)


@functools.cache
def _settings(autocast: torch.dtype | None, matmul: str, conv: str) -> Mapping[str, Any]:
    """Records share the result, so nobody may change it."""
    engines = {"matmul": matmul, "conv": conv}
    settings: dict[str, Any] = {
        f"{kind}_{name}": True for name, kind in engines.items() if kind in ("tf32", "bf16")
    }
    if autocast is not None:
        settings["autocast"] = str(autocast).removeprefix("torch.")
    return settings
