"""PyTorch's `meta` device stands in for an accelerator."""

import collections
import dataclasses
import functools
import runpy

import pytest
import torch

from opscope.worker.execution.placement import placed_call


def test_tensors_are_moved_wherever_they_sit_in_the_arguments():
    @dataclasses.dataclass(frozen=True)
    class Batch:
        x: object

    x = torch.ones(1, requires_grad=True)
    pair = collections.namedtuple("Pair", "a b")(x, torch.Size([2]))
    call = placed_call(print, ([x, 1], pair, Batch(x)), {"more": collections.UserDict(x=x)}, "meta")
    (moved, one), pair, batch = call.args
    assert moved.is_meta and moved.is_leaf and moved.requires_grad and one == 1 and x.is_cpu
    assert moved is pair.a is batch.x is call.kwargs["more"]["x"] and pair.b == torch.Size([2])


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.forward, lambda m: functools.partial(m.forward)])
def test_a_module_that_is_the_target_is_moved(wrap):
    assert placed_call(wrap(torch.nn.Linear(2, 3)), (torch.ones(2),), {}, "meta")().is_meta


def test_only_a_users_function_is_told_the_device(tmp_path):
    for folder, expected in [("project", "meta"), ("site-packages", None)]:
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "kernel.py").write_text("def f(device=None): return device")
        function = runpy.run_path(str(tmp_path / folder / "kernel.py"))["f"]
        assert placed_call(function, (), {}, "meta")() == expected


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
def test_a_cuda_worker_runs_on_its_card_and_returns_to_the_cpu():
    from opscope.client import Client, LocalCluster

    with LocalCluster("auto") as cluster, Client(cluster.address) as client:
        where, name, doubled = client.run(lambda x, device: (x.device, device, x * 2), torch.ones(1))
    assert (where, name, doubled.device.type, doubled.item()) == ("cuda:0", "cuda:0", "cpu", 2)
