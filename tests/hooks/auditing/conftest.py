import warnings

import pytest
import torch

from opscope.client import Client, LocalCluster


@pytest.fixture(scope="module")
def device():
    """A module that overrides this with `each_device` runs on a GPU too."""
    return "cpu"


@pytest.fixture(scope="module")
def audit(device, programs):
    """Audits in this process, so a test can change its kernels. The reference process is a real one."""
    init = programs / "on_cuda.py" if device == "cuda" else None
    with LocalCluster(f"{device}:0", "inproc", init) as cluster, Client(cluster.address) as client:

        def run(target, *args, **options):
            torch.manual_seed(0)
            return client.audit(target, args, **options)

        yield run


@pytest.fixture
def replace_kernel(device):
    """`replace_kernel(op, kernel)` makes `kernel(real, *args)` the device's kernel of an ATen op."""
    if not hasattr(torch.library, "get_kernel"):
        pytest.skip("replacing a kernel needs torch.library.get_kernel, which PyTorch 2.9 added")
    library = torch.library.Library("aten", "IMPL")

    def replace(op, kernel):
        previous = torch.library.get_kernel(f"aten::{op}", device.upper())

        def boxed(keys, *args, **kwargs):
            return kernel(lambda *a, **k: previous.call_boxed(keys, *a, **k), *args, **kwargs)

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            library.impl(op, boxed, device.upper(), with_keyset=True, allow_override=True)

    yield replace
    library._destroy()
