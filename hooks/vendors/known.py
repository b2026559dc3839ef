"""The plug-ins that come with opscope."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shutil
import subprocess
from functools import partial
from pathlib import Path

from opscope.hooks.vendors.known_deviations import CUDA
from opscope.hooks.vendors.vendor import Vendor

_PATIENCE_SECONDS = 60
_TORCH = "opscope.hooks.adapters.torch.device"


def _output(*command: str) -> str:
    """What a vendor's tool prints. Empty if it is not installed."""
    if not shutil.which(command[0]):
        return ""
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_PATIENCE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise OSError(f"{command[0]} did not answer in {_PATIENCE_SECONDS} s") from None
    if done.returncode:
        said = (done.stderr.strip() or done.stdout.strip()).partition("\n")[0]
        raise OSError(f"{command[0]} failed with status {done.returncode}: {said or 'it said nothing'}")
    return done.stdout


def _listed(pattern: str, *command: str) -> list[str]:
    return list(dict.fromkeys(re.findall(pattern, _output(*command), re.MULTILINE)))


def _device_files(pattern: str) -> list[str]:
    """The runtimes count from 0, and leave out the devices that a container or a job may not open."""
    files = glob.glob(pattern)
    usable = [file for file in files if os.access(file, os.R_OK | os.W_OK)]
    if files and not usable:
        raise OSError(f"this process may not open {pattern}")
    return [str(index) for index in range(len(usable))]


def _versions_in(pattern: str, **files: str) -> dict[str, str]:
    found = {}
    for name, file in files.items():
        with contextlib.suppress(OSError):
            if match := re.search(pattern, Path(os.path.expandvars(file)).read_text(), re.MULTILINE):
                found[name] = match[1].strip()
    return found


def _nvidia_cards() -> list[str]:
    """A card that is split into MIG slices can be used only through them."""
    cards = re.findall(r"^GPU (\d+):.*((?:\n\s+MIG .*)*)", _output("nvidia-smi", "-L"), re.MULTILINE)
    return [id for index, slices in cards for id in re.findall(r"UUID: (MIG-[^)]+)", slices) or [index]]


def _narrow_nvidia(variable: str, id: str) -> dict[str, str]:
    """CUDA numbers the fastest card first unless told otherwise, and nvidia-smi goes by bus."""
    is_numbered = variable in os.environ or "CUDA_DEVICE_ORDER" in os.environ
    return {variable: id} if is_numbered else {variable: id, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def _amd_cards() -> list[str]:
    if shutil.which("amd-smi"):
        return _listed(r"^GPU:? (\d+)", "amd-smi", "list")
    return _listed(r"^GPU\[(\d+)\]", "rocm-smi", "--showid")


def _narrow_amd(variable: str, id: str) -> dict[str, str]:
    """`CUDA_VISIBLE_DEVICES` counts within the cards that `ROCR_VISIBLE_DEVICES` leaves."""
    if variable == "ROCR_VISIBLE_DEVICES":
        return {variable: id, "CUDA_VISIBLE_DEVICES": "0"}
    return {variable: id}


def _module_version(module: str) -> dict[str, str]:
    return _versions_in("(.+)", driver=f"/sys/module/{module}/version")


NVIDIA = Vendor(
    kind="cuda",
    find=_nvidia_cards,
    variables=("CUDA_VISIBLE_DEVICES",),
    narrow=_narrow_nvidia,
    set_by_slurm=True,
    back_ends={"mindspore": "GPU"},
    versions=partial(_module_version, "nvidia"),
    precision={"torch": f"{_TORCH}.vendor_precision:cuda"},
    deviations=CUDA,  # They go by the kind, so they hold for AMD's cards too.
)
AMD = Vendor(
    kind="cuda",  # As PyTorch calls them.
    find=_amd_cards,
    variables=("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    narrow=_narrow_amd,
    set_by_slurm=True,
    versions=partial(_module_version, "amdgpu"),
    precision={"torch": f"{_TORCH}.vendor_precision:cuda"},
)
ASCEND = Vendor(
    kind="npu",
    find=partial(_device_files, "/dev/davinci[0-9]*"),
    variables=("ASCEND_RT_VISIBLE_DEVICES",),
    back_ends={"torch": "torch_npu", "mindspore": "Ascend"},
    versions=partial(
        _versions_in,
        "^Version=(.+)",
        driver="/usr/local/Ascend/driver/version.info",
        cann="$ASCEND_OPP_PATH/version.info",
    ),
    precision={
        "torch": f"{_TORCH}.vendor_precision:npu",
        "mindspore": "opscope.hooks.adapters.mindspore.precision:npu",
    },
    references={
        f"npu::npu_{op}": f"opscope.hooks.adapters.torch.opinions.fused.torch_npu:{op}"
        for op in ("rms_norm", "gemma_rms_norm", "add_rms_norm", "rotary_mul", "swiglu", "fusion_attention")
    },
)
CAMBRICON = Vendor(
    kind="mlu",
    find=partial(_device_files, "/dev/cambricon_dev[0-9]*"),
    variables=("MLU_VISIBLE_DEVICES",),
    back_ends={"torch": "torch_mlu"},
    versions=partial(_module_version, "cambricon_drv"),
    precision={"torch": f"{_TORCH}.vendor_precision:mlu"},
)
INTEL = Vendor(
    kind="xpu",
    find=partial(_listed, r'"device_id":\s*(\d+)', "xpu-smi", "discovery", "-j"),
    variables=("ZE_AFFINITY_MASK",),
    set_by_slurm=True,
    precision={"torch": f"{_TORCH}.vendor_precision:xpu"},
)
GAUDI = Vendor(
    kind="hpu",
    find=partial(_listed, r"^\s*(\d+)\s*$", "hl-smi", "-Q", "module_id", "-f", "csv,noheader"),
    variables=("HABANA_VISIBLE_MODULES",),
    back_ends={"torch": "habana_frameworks.torch"},
    versions=partial(_module_version, "habanalabs"),
)
APPLE = Vendor(kind="mps")  # Workers need Linux, so there is nothing to find.
