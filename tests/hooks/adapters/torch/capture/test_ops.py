"""What a forward record says of a PyTorch call."""

import ctypes

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch import nn
from torch.nn import functional as F

from opscope.hooks import capture
from opscope.hooks.ops.arguments import Constant


def ops(trace):
    return [record.op for record in trace if record.phase == "forward"]


@pytest.mark.parametrize(
    ("call", "op", "function"),
    [
        (lambda x: 2 / x, "div", "torch.Tensor.__rdiv__"),
        (lambda x: x // 2, "floor_divide", "torch.Tensor.__floordiv__"),
        (lambda x: 2**x, "pow", "torch.Tensor.__rpow__"),
        (lambda x: x.__iadd__(1), "add_", "torch.Tensor.add_"),
        (lambda x: ~(x > 0), "bitwise_not", "torch.Tensor.__invert__"),
        (lambda x: x == 0, "eq", "torch.Tensor.__eq__"),
        (lambda x: x.mT, "mT", "torch.Tensor.mT"),
        (lambda x: F.interpolate(x, scale_factor=2), "interpolate", "torch.nn.functional.interpolate"),
        (lambda x: F.max_pool1d(x, 2), "max_pool1d", "torch.nn.functional.max_pool1d"),
        (F.logsigmoid, "logsigmoid", "torch.nn.functional.logsigmoid"),
        (lambda x: F.threshold(x, 0, 1), "threshold", "torch.nn.functional.threshold"),
        (torch.linalg.vector_norm, "vector_norm", "torch.linalg.vector_norm"),
        (torch.fft.rfft, "rfft", "torch.fft.rfft"),
        (torch.special.ndtr, "ndtr", "torch.special.ndtr"),
        (torch.ops.aten.relu.default, "relu", "torch.ops.aten.relu.default"),
    ],
)
def test_an_op_has_its_public_name(call, op, function):
    x = torch.ones(1, 2, 2)
    with capture() as trace:
        call(x)
    assert (trace[-1].op, trace[-1].function) == (op, function)


def test_questions_about_a_tensor_are_no_ops():
    x = torch.ones(1)
    with capture() as trace:
        x.size(), x.dtype, x.item(), x.tolist(), repr(x), bool(x), x.type(), x.data, x.is_coalesced
        x.type(torch.int32)
    assert [record.name for record in trace] == ["type.0.forward"]


def test_other_arguments_are_kept():
    x = torch.ones(2, 3)
    with capture() as trace:
        x.sum((0, 1), dtype=torch.float64)
        x[..., np.int64(1) :: 2]
    assert trace[0].arguments == {1: (0, 1), "dtype": Constant("dtype", "float64")}
    assert trace[1].arguments == {1: (..., slice(1, None, 2))}


@pytest.mark.parametrize(
    ("write", "changed"),
    [
        (lambda x, y: x.add_(y), [0]),
        (lambda x, y: F.relu(x, inplace=True), [0]),
        (lambda x, y: torch.neg(y, out=x), [1]),
        (lambda x, y: x.__setitem__(0, 7), [0]),
        (lambda x, y: torch._foreach_mul_([y, x], 2), [0, 1]),
        (lambda x, y: nn.init.uniform_(x), [0]),
        (lambda x, y: F.batch_norm(torch.eye(2), x, y, training=True), [1, 2]),
        (lambda x, y: F.batch_norm(torch.eye(2), x, y), []),
        (lambda x, y: F.embedding(torch.tensor(0), x[None], max_norm=0.5), [1]),
        (lambda x, y: x.sort(), []),
    ],
)
def test_a_write_keeps_the_tensor_as_it_was_and_as_it_became(write, changed):
    x, y = torch.tensor([-1.0, 2.0]), torch.tensor([3.0, 4.0])
    with capture(tensors=True) as trace:
        write(x, y)
    record = trace[-1]
    assert list(record.changed) == changed
    before = {tuple(record.inputs[position].value.ravel()) for position in changed}
    after = {tuple(entry.value.ravel()) for entry in record.changed.values()}
    assert before <= {(-1, 2), (3, 4)}
    assert after == {tuple(each.tolist()) for each in (x, y)} - {(-1, 2), (3, 4)}


def by_fused_optimizer(x):
    x.grad = torch.ones_like(x)
    torch.optim.Adam([x], lr=1.0, fused=True).step()


def by_unscaling(x):
    torch._amp_foreach_non_finite_check_and_unscale_([x], torch.zeros(1), torch.tensor(0.5))


def by_data(x):
    x.data[-1] = 9


def by_numpy(x):
    x.numpy()[[1, -1]] = x.numpy()[[-1, 1]]


def by_pointer(x):
    ctypes.c_float.from_address(x.data_ptr() + 4).value = -3


@pytest.mark.parametrize("size", [8, 100_000])
@pytest.mark.parametrize("tensors", [False, True])
@pytest.mark.parametrize("write", [by_fused_optimizer, by_unscaling, by_data, by_numpy, by_pointer])
def test_no_way_of_writing_leaves_a_stale_entry(write, tensors, size):
    with capture(tensors=tensors, ops="sum") as trace:
        x = torch.linspace(1, 2, size)
        x.sum()
        write(x)
        x.sum()
    with capture() as fresh:
        x.sum()
    before, after = (record.inputs[0] for record in trace)
    assert before.summary != after.summary == fresh[0].inputs[0].summary
    if tensors:
        assert_array_equal(before.value, torch.linspace(1, 2, size))
        assert_array_equal(after.value, x)


def test_a_fused_optimizer_is_one_record_with_the_state_that_it_wrote():
    weight = nn.Parameter(torch.ones(2))
    weight.grad = torch.ones(2)
    optimizer = torch.optim.AdamW([weight], fused=True)
    with capture(tensors=True) as trace:
        optimizer.step()
    record = trace["_fused_adamw_.0.forward"]
    assert record.inputs[0].value.tolist() == [1, 1]
    assert record.changed[0].value.tolist() == weight.tolist() != [1, 1]
    assert optimizer.state[weight]["exp_avg"].tolist() in [e.value.tolist() for e in record.changed.values()]


def test_a_write_through_a_view_becomes_the_producer_of_its_base():
    with capture() as trace:
        base = torch.zeros(2, 2)
        base[0].fill_(1)
        base.sum()
    assert trace["sum.0.forward"].inputs[0].producer == "fill_.0.forward"


def test_inference_mode_is_captured_with_its_writes():
    with capture(tensors=True) as trace, torch.inference_mode():
        torch.ones(2)[:1].mul_(3).exp()
    assert ops(trace) == ["ones", "getitem", "mul_", "exp"]
    assert [record.inputs[0].value.tolist() for record in trace[2:]] == [[1], [3]]


def test_attentions_own_ops_are_recorded_at_the_users_line():
    layer, x = nn.MultiheadAttention(4, 2), torch.ones(3, 1, 4)
    with capture() as trace:
        layer(x, x, x), layer(x, x, x, need_weights=False)
    assert {"linear", "bmm", "softmax", "scaled_dot_product_attention"} <= set(ops(trace))
    assert "multi_head_attention_forward" not in ops(trace)
    assert {record.file for record in trace} == {__file__}


def test_an_autograd_function_with_an_opaque_kernel_has_its_true_output():
    class Fill(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scratch):
            out = torch.empty_like(x)
            for tensor in (out, scratch):
                ctypes.memmove(tensor.data_ptr(), x.data_ptr(), x.nbytes)
            return out

    x, scratch = torch.tensor([1.0, 2.0]), torch.zeros(2)
    with capture(tensors=True) as trace:
        Fill.apply(x, scratch).sum()
    record = trace["Fill.0.forward"]
    assert (record.kind, record.outputs[0].value.tolist()) == ("custom", [1, 2])
    assert {position: entry.value.tolist() for position, entry in record.changed.items()} == {1: [1, 2]}
    assert trace["sum.0.forward"].inputs[0].producer == record.name


def test_an_apply_that_was_bound_before_the_capture_is_recorded_or_else_noted():
    class Twice(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, x: 2 * x)

    twice, x = Twice.apply, torch.ones(2, requires_grad=True)
    with capture() as direct:
        Twice.apply(x).sum().backward()
    with capture() as bound:
        twice(x).sum().backward()
    assert ("Twice.0.backward" in direct, direct.notes) == (True, [])
    noted = any("Twice.apply" in note for note in bound.notes)
    assert ("Twice.0.backward" in bound, noted) == (torch.__version__ < "2.14", torch.__version__ >= "2.14")


def test_a_registered_op_is_recorded_as_custom_and_hides_its_kernel():
    with torch.library._scoped_library("opscope_test", "DEF") as library:
        library.define("triple(Tensor x) -> Tensor")
        library.impl("triple", lambda x: x * 3, "CPU")
        x = torch.ones(1)
        with capture() as trace:
            torch.ops.opscope_test.triple(x)
    assert [(record.op, record.kind, record.outputs[0].max) for record in trace] == [("triple", "custom", 3)]


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.t(),
        lambda x: x[1:, ::2],
        lambda x: x[0, 1],
        lambda x: x[:0],
        lambda x: x[:1].expand(3, 4),
        lambda x: x.view(1, 3, 2, 2).contiguous(memory_format=torch.channels_last),
        lambda x: x.bfloat16(),
        lambda x: x.to(torch.float8_e4m3fn).t(),
        lambda x: x.to(torch.uint8),
        lambda x: x > 3,
        lambda x: torch.complex(x, x).conj().imag,
    ],
)
def test_an_entry_has_the_layout_and_the_values_of_its_tensor(make):
    with capture(tensors=True) as trace:
        tensor = make(torch.arange(12.0).view(3, 4))
    entry = trace[-1].outputs[0]
    assert (entry.shape, entry.strides, f"torch.{entry.dtype}") == (
        tensor.shape,
        tensor.stride(),
        str(tensor.dtype),
    )
    assert (entry.value.dtype.name, entry.value.shape) == (entry.dtype, entry.shape)
    assert entry.value.astype(np.float64).tolist() == tensor.double().tolist()
    assert entry.norm == pytest.approx(tensor.double().norm().item())


def test_a_tensor_can_still_be_resized_and_one_without_memory_is_not_read():
    with capture(tensors=True) as trace:
        x = torch.ones(4)
        tail = x.resize_(1000)[500:]
        x.untyped_storage().resize_(0)
        tail.detach()
    assert trace[-1].inputs[0].summary is None


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("run", "kind"),
    [
        (lambda: torch.eye(2).to_sparse() * 2, "sparse_coo"),
        (lambda: torch.eye(2).to_sparse_csr() @ torch.eye(2), "sparse_csr"),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]) * 2, "nested"),
        (lambda: torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8).relu(), "quantized"),
        (lambda: torch.vmap(torch.func.grad(lambda x: x.view(1).sin().sum()))(torch.ones(2)), "torch.func"),
    ],
)
def test_tensors_that_cannot_be_read_still_run_and_the_trace_says_so(run, kind):
    with capture(tensors=True) as trace:
        result = run()
    assert repr(result) == repr(run())
    assert f"{kind} tensors have no summaries or values" in trace.notes


def test_the_meta_device_has_shapes_and_no_statistics():
    with capture(tensors=True) as trace, torch.device("meta"):
        torch.ones(2, 3).sum(0)
    entry = trace[-1].outputs[0]
    assert (entry.shape, entry.device, entry.norm, entry.value) == ((3,), "meta", None, None)


def test_a_tensor_subclass_keeps_its_own_behaviour():
    seen = []

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    x = torch.ones(1, 2).as_subclass(Logged)
    with capture() as trace:
        assert type(F.normalize(x.exp())) is Logged
    assert seen == ["exp", "normalize"] == ops(trace)


def test_reduced_float32_precision_is_recorded(cpu_formats):
    cpu_formats("bf16")
    x = torch.ones(2, 2)
    torch.set_float32_matmul_precision("medium")
    try:
        with capture() as trace:
            x @ x
    finally:
        torch.set_float32_matmul_precision("highest")
    assert trace[0].precision == {"bf16_matmul": True}


def test_an_initialiser_that_a_library_has_wrapped_is_still_the_frameworks_own(monkeypatch):
    original = torch.nn.init.normal_

    def normal_(tensor, **settings):
        return original(tensor, **settings)

    monkeypatch.setattr(torch.nn.init, "normal_", normal_)
    with capture() as trace:
        original(torch.zeros(3))
    assert (trace["normal_.0.forward"].kind, trace[-1].function) == ("builtin", "torch.nn.init.normal_")
