"""The versions of what lies under PyTorch."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path

import torch


def device_versions() -> dict[str, str]:
    """Of the toolkit and the driver. Never starts a device that the user's code has not."""
    toolkits = {"cuda": torch.version.cuda, "hip": torch.version.hip}
    found = {name: str(version) for name, version in toolkits.items() if version}
    if torch.cuda.is_initialized():
        found |= _card(torch.cuda.current_device())
    return found | _driver()


@functools.cache
def _card(index: int) -> dict[str, str]:
    return {"card": torch.cuda.get_device_name(index), "cudnn": str(torch.backends.cudnn.version())}


@functools.cache
def _driver() -> dict[str, str]:
    for vendor in ("amdgpu", "nvidia"):
        with contextlib.suppress(OSError):
            return {"driver": Path("/sys/module", vendor, "version").read_text().strip()}
    return {}
