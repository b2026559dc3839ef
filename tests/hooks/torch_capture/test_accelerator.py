"""The code that reads an accelerator's tensors. On a CPU it runs too, without the streams."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from opscope.hooks import capture
from opscope.hooks.adapters.torch import accelerator

needs_cuda = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return request.param


def on_host(tensor):
    with capture(tensors=True) as trace:
        tensor.detach()
    return trace[0].inputs[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x,
        lambda x: x.t(),
        lambda x: x[0, 0],
        lambda x: x[:0],
        lambda x: x.bfloat16()[:, :7],
        lambda x: (x * 100).long(),
        lambda x: x > 0,
        lambda x: x * 1e30,
        lambda x: x.log() / (x < 2),
        lambda x: x[0] / 0,
        lambda x: torch.complex(x, x + 1).conj(),
    ],
)
def test_a_summary_and_a_copy_from_the_device_equal_those_on_the_host(device, make, monkeypatch):
    monkeypatch.setattr(accelerator, "_CHUNK", 2 * accelerator.BLOCK)
    torch.manual_seed(0)
    tensor = make(torch.randn(300, 301) + 0.5)
    expected, there = on_host(tensor), tensor.to(device)
    summary, copy = accelerator.summarize(there), accelerator.copy_to_host(there)
    there.zero_()
    assert_allclose(summary()[:6], expected.summary[:6], rtol=1e-5)
    assert_allclose(summary().sketch, expected.summary.sketch, atol=1e-5 * expected.norm)
    assert copy.id == expected.content_id


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_cuda)])
def test_the_host_never_waits_for_the_device_during_a_step(device):
    model, x = torch.nn.Linear(8, 8).to(device), torch.ones(4, 8, device=device)
    with capture():  # The first summary uploads its weights.
        model(x)
    with capture(tensors=True) as trace:
        torch.cuda.set_sync_debug_mode("error")
        try:
            model(x).relu().sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    entry = trace["linear.0.backward"].grad_inputs[1]
    assert_array_equal(entry.value, model.weight.grad.cpu())
    assert entry.norm == pytest.approx(np.linalg.norm(entry.value))
    assert trace.header["device"].startswith("cuda")
