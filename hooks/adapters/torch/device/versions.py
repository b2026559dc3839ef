"""The chip and the software that lie under PyTorch."""

from __future__ import annotations

import contextlib
import functools
import importlib.metadata
import sys

import torch

from opscope.hooks.vendors.registry import back_ends, vendor_versions, vendors

_TOOLKITS = ("cuda", "hip", "xpu", "cann")


def device_versions() -> dict[str, str]:
    """Never starts a device that the user's code has not."""
    found = {name: str(version) for name in _TOOLKITS if (version := getattr(torch.version, name, None))}
    for kind in _kinds_built_in() | {torch._C._get_privateuse1_backend_name()}:
        back_end = getattr(torch, kind, None)
        if back_end and is_started(back_end):
            found |= _of_started(kind, getattr(back_end, "current_device", int)())
    return found


def is_started(back_end: object) -> bool:
    """Whether a module such as `torch.cuda` can be asked about its device without creating a context."""
    return bool(getattr(back_end, "is_initialized", getattr(back_end, "is_available", lambda: True))())


@functools.cache
def _kinds_built_in() -> set[str]:
    """A porting module may make `torch.cuda` answer for its own device."""
    has_cuda = torch.backends.cuda.is_built()
    return {vendor.kind for vendor in vendors() if vendor.kind != "cuda" or has_cuda}


@functools.cache
def _of_started(kind: str, index: int) -> dict[str, str]:
    found = vendor_versions(kind)
    if chip_name := getattr(getattr(torch, kind), "get_device_name", None):
        found["card"] = str(chip_name(index))
    if kind == "cuda":
        found["cudnn"] = str(torch.backends.cudnn.version())
    package = back_ends("torch").get(kind, "")
    if version := getattr(sys.modules.get(package), "__version__", None):
        found[package] = str(version)
    elif package:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found
