"""The kinds of device, and how a process is kept from seeing them. A vendor is one row of `VENDORS`."""

from __future__ import annotations

import glob
import re
import subprocess
from collections.abc import Callable
from functools import partial
from typing import NamedTuple


class Vendor(NamedTuple):
    kind: str
    variables: tuple[str, ...]
    """The variables that say which devices a process sees. The first that is set counts."""
    probe: Callable[[], int]
    """Counts the devices."""


def _listed(command: list[str], pattern: str) -> int:
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    except FileNotFoundError:
        return 0
    except subprocess.TimeoutExpired:
        raise ValueError(f"{command[0]} did not answer within a minute; check the driver") from None
    return len(set(re.findall(pattern, listing, re.MULTILINE)))


def _files(pattern: str) -> int:
    return len(glob.glob(pattern))


VENDORS = (
    Vendor("cuda", ("CUDA_VISIBLE_DEVICES",), partial(_listed, ["nvidia-smi", "-L"], r"^GPU \d+")),
    Vendor(  # AMD's devices are called `cuda` in the frameworks too.
        "cuda",
        ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"),
        partial(_listed, ["rocm-smi", "--showid"], r"^GPU\[\d+\]"),
    ),
    Vendor("npu", ("ASCEND_RT_VISIBLE_DEVICES",), partial(_files, "/dev/davinci[0-9]*")),
    Vendor("mlu", ("MLU_VISIBLE_DEVICES",), partial(_files, "/dev/cambricon_dev[0-9]*")),
)
KINDS = ("cpu", *dict.fromkeys(vendor.kind for vendor in VENDORS))
NO_DEVICE_VISIBLE = {variable: "" for vendor in VENDORS for variable in vendor.variables}
