import pytest
import torch

from opscope.client.sweep.like import cells_like
from opscope.hooks import capture


@pytest.fixture(scope="module")
def trace():
    weight, tokens = torch.randn(50, 8, requires_grad=True), torch.tensor([3, 49, 7])
    with capture() as trace:
        for _ in range(3):
            hidden = torch.nn.functional.embedding(tokens + 0, weight)
            hidden.T.tanh().sum().backward()
    return trace


def test_each_distinct_call_is_kept_once_with_its_layout_and_its_range(trace):
    cells = {(cell.op, cell.dtype): cell for cell in cells_like(trace, [])}
    assert {op for op, _ in cells} == {"add", "embedding", "T", "tanh", "sum"}
    (tanh,) = cells["tanh", "float32"].recorded
    assert (tanh.inputs[0].shape, tanh.call.strides, tanh.call.requires_grad) == ((8, 3), [(1, 8)], [True])
    assert tanh.call.grad_strides == [(0, 0)]
    indices, _ = cells["embedding", "float32"].recorded[0].inputs
    assert (indices.dtype, indices.low, indices.high) == ("int64", 3, 49)


def test_dtypes_recast_the_floats_and_leave_indices_alone(trace):
    cells = {(cell.op, cell.dtype): cell for cell in cells_like(trace, ["bfloat16"])}
    assert {dtype for _, dtype in cells} == {"bfloat16"} and ("add", "bfloat16") not in cells
    assert [spec.dtype for spec in cells["embedding", "bfloat16"].recorded[0].inputs] == ["int64", "bfloat16"]
