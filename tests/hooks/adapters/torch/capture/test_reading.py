"""Shortcuts in reading a tensor must give what reading it in full would."""

import gc
import sys

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from opscope.hooks import capture, wrap_primitive
from opscope.hooks.tensors.summary import summarize


def step():
    torch.manual_seed(0)
    x = torch.randn(6, 8, requires_grad=True)
    square = x.view(8, 6)[:6]
    views = [x[0], x[:, 0], x.t(), x.flatten(), square.t() + square, x[:0], x.expand(2, 6, 8), x.bfloat16()]
    torch.complex(x, x).detach().conj().imag.contiguous()
    x.detach().view(torch.int32).view(torch.float16)
    sum(view.float().sum() for view in views).backward()


def entries(trace):
    roles = ("inputs", "outputs", "grad_outputs", "grad_inputs")
    return [entry for record in trace for role in roles for entry in getattr(record, role) if entry]


def test_each_summary_is_that_of_its_own_value():
    with capture(tensors=True) as trace:
        step()
    assert len(entries(trace)) > 100
    for entry in entries(trace):
        assert repr(entry.summary) == repr(summarize(entry.value))


def test_a_fake_tensor_on_a_card_is_described_without_asking_the_card():
    with capture() as trace, FakeTensorMode():
        torch.empty(3, device="cuda").to("cpu", non_blocking=True)
    entry = trace["to.0.forward"].inputs[0]
    assert (entry.device, entry.summary) == ("cuda:0", None)


def test_tracing_with_symbolic_shapes_works_inside_a_capture():
    with capture():
        traced = make_fx(lambda x: x.t() + 1, tracing_mode="symbolic")(torch.ones(2, 3))
    assert traced(torch.ones(4, 5)).shape == (5, 4)


def test_reading_leaks_nothing():
    x, sparse = torch.ones(4, 4), torch.eye(3).to_sparse()

    def blocks():
        with capture():
            for _ in range(1000):
                x.view(-1).t() + 1, sparse * 2
        gc.collect()
        return sys.getallocatedblocks()

    blocks()
    before = blocks()
    assert blocks() - before < 500  # Python's own caches account for a hundred or so.


@pytest.mark.parametrize("tensors", [False, True])
def test_an_op_that_returns_the_memory_that_it_changed_is_read_again(tensors):
    def doubled(x):
        x.numpy()[:] *= 2
        return x.view(-1)

    with capture(tensors=tensors) as trace:
        wrap_primitive(doubled, "view")(torch.ones(4))
        torch.nn.functional.relu(-torch.ones(4), True)
    assert [trace["view.0.forward"].inputs[0].max, trace["view.0.forward"].outputs[0].max] == [1, 2]
    assert [trace[-1].inputs[0].max, trace[-1].outputs[0].max] == [-1, 0]
