import numpy as np
import pytest
import torch

from opscope.client import compare
from opscope.hooks import Trace, capture


@pytest.fixture(scope="module")
def folder(capture_ranks, tmp_path_factory):
    return capture_ranks(tmp_path_factory.mktemp("ranks"), 2, "sequence", "fsdp", "fsdp_again")


def ranks_of(folder, name):
    return [Trace.load(folder / f"{name}.rank{rank}.opscope") for rank in range(2)]


@pytest.mark.slow
def test_a_dtensor_is_read_as_its_shard_and_a_pending_result_as_what_arrived(folder):
    traces = ranks_of(folder, "sequence")
    shares = [trace["linear.3.forward"].outputs[0] for trace in traces]
    whole = sum(share.value for share in shares)
    for rank, trace in enumerate(traces):
        assert shares[rank].sharding == ((8, 6, 16), ("partial(sum)",), (2,), (rank,))
        shard = next(r for r in trace if (r.op, r.module) == ("_ToTorchTensor", "blocks.0.mlp.down"))
        np.testing.assert_allclose(shard.outputs[0].value, whole[:, 3 * rank : 3 * rank + 3], atol=1e-6)
        assert trace.notes == []


@pytest.mark.slow
def test_two_identical_fsdp_runs_compare_clean(folder):
    for first, second in zip(ranks_of(folder, "fsdp"), ranks_of(folder, "fsdp_again"), strict=True):
        assert compare(first, second).findings == []


@pytest.mark.parametrize("with_closure", [False, True])
def test_a_parameters_gradient_is_recorded_as_its_optimizer_sees_it(with_closure):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2))
    loose = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([*model.parameters(), loose], lr=0.1)

    def accumulate_and_clip():
        for _ in range(2):
            (model(torch.randn(4, 3)) * loose).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    with capture(tensors=True) as trace:
        optimizer.step(accumulate_and_clip if with_closure else accumulate_and_clip())
    records = [record for record in trace if record.kind == "gradient"]
    places = [(record.step, record.module, record.arguments["parameter"]) for record in records]
    assert places == [(0, "0", "weight"), (0, "0", "bias"), (0, "", "#2")]
    assert (records[0].grad_inputs[0].value == model[0].weight.grad.numpy()).all()
