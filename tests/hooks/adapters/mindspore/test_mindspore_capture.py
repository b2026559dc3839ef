"""What is particular to MindSpore. tests/frameworks has what it shares with PyTorch."""

import inspect
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import mindspore as ms
import numpy as np
import pytest
from mindspore import mint, nn, ops
from numpy.testing import assert_allclose

from opscope.hooks import capture

pytestmark = pytest.mark.mindspore


@pytest.fixture
def x():
    return ms.Tensor(np.float32([[1, -2, 3], [0.5, 4, -6]]))


def names(trace):
    return [record.name for record in trace]


@pytest.mark.parametrize(
    ("call", "op"),
    [
        (lambda x: ops.Add()(x, x), "add"),
        (lambda x: ops.Add()(x, other=x), "add"),
        (ops.ReLU(), "relu"),
        (ops.ReduceSum(), "reduce_sum"),
        (lambda x: ops.AddN()((x, x)), "addn"),
        (lambda x: ops.MatMul(transpose_b=True)(x, x), "matmul"),
        (lambda x: ops.add(x, x), "add"),
        (ops.softmax, "softmax"),
        (ops.gelu, "gelu"),
        (lambda x: ops.cat([x, x]), "cat"),
        (lambda x: ops.cast(x, ms.float16), "cast"),
        (lambda x: ops.mse_loss(x, x), "mse_loss"),
        (lambda x: mint.add(x, x), "add"),
        (lambda x: mint.reshape(x, (6,)), "reshape"),
        (lambda x: mint.softmax(x, -1), "softmax"),
        (lambda x: mint.nn.functional.softmax(x, -1), "softmax"),
        (lambda x: ops.auto_generate.pyboost_inner_prim.softmax_impl(x, (-1,)), "softmax"),
        (lambda x: x.sum(), "sum"),
        (lambda x: x.amax(), "amax"),
        (lambda x: x.astype(ms.float16), "astype"),
        (lambda x: x[0, 1:], "getitem"),
        (lambda x: x.T, "permute"),
        (lambda x: 2**x, "pow"),
        (lambda x: x == x, "eq"),
        (lambda x: ms.Parameter(x) + 1, "add"),
        (nn.Tanh(), "tanh"),
        (mint.nn.Sigmoid(), "sigmoid"),
    ],
)
def test_one_call_is_one_record(x, call, op):
    plain = call(x)
    with capture(tensors=True) as trace:
        call(x)
    assert names(trace) == [f"{op}.0.forward"]
    assert trace[0].outputs[0].value.tolist() == plain.asnumpy().tolist()


def test_a_primitives_settings_are_its_arguments_as_they_are_now(x):
    product = ops.MatMul().add_prim_attr("transpose_b", True)
    with capture() as trace:
        product(x, x)
    assert trace[0].arguments == {"transpose_a": False, "transpose_b": True}


def test_a_name_imported_during_a_capture_is_the_plain_function(x):
    code = ops.relu.__code__
    with capture():
        from mindspore.ops import relu
    assert relu is ops.relu
    assert relu.__code__ is code


def test_a_functions_signature_is_the_same_under_capture():
    signature = inspect.signature(ops.softmax)
    with capture():
        assert inspect.signature(ops.softmax) == signature
    assert not hasattr(ops.softmax, "__wrapped__")


def test_an_update_of_a_parameter_is_a_write(x):
    weight = ms.Parameter(x * 0)
    with capture(tensors=True) as trace:
        ops.assign_add(weight, x)
    assert trace[0].inputs[0].norm == 0
    assert trace[0].changed[0].value.tolist() == x.asnumpy().tolist()


def test_an_integer_has_no_gradient(x):
    with capture() as trace:
        ms.grad(lambda x: (x * x.astype(ms.int32)).sum())(x)
    assert trace["mul.0.backward"].grad_inputs[1] is None
    assert "astype.0.backward" not in names(trace)


def test_an_implicit_cast_belongs_to_its_op(x):
    with capture() as trace:
        ms.grad(lambda half, x: (half * x).sum(), (0, 1))(x.astype(ms.float16), x)
    assert [entry.dtype for entry in trace["mul.0.backward"].grad_inputs] == ["float16", "float32"]


def test_a_cell_with_a_bprop_is_an_op(x):
    class Fused(nn.Cell):
        def construct(self, x, y):
            return x + y

        def bprop(self, x, y, out, gradient):
            return gradient * 2, gradient * 3

    with capture() as trace:
        ms.grad(lambda x, y: Fused()(x, y).sum(), (0, 1))(x, x + 1)
    assert [entry.max for entry in trace["Fused.0.backward"].grad_inputs] == [2, 3]


def test_a_backward_that_raises_is_recorded_with_its_error(x):
    class Broken(ms._Function):
        @staticmethod
        def forward(ctx, x):
            return x + 1

        @staticmethod
        def backward(ctx, gradient):
            raise ValueError("no gradient today")

    with pytest.raises(ValueError, match="no gradient today"), capture() as trace:
        ms.grad(lambda x: Broken.apply(x).sum())(x)
    assert "no gradient today" in trace["Broken.0.backward"].error


def test_a_second_order_gradient_is_unchanged(x):
    second = ms.grad(lambda x: ms.grad(lambda x: (x.sin() * x).sum())(x).sum())
    plain = second(x)
    with capture():
        assert second(x).asnumpy().tobytes() == plain.asnumpy().tobytes()


def test_paths_begin_inside_a_training_wrapper(x):
    network = nn.SequentialCell(nn.Dense(3, 3), nn.ReLU())
    train = nn.TrainOneStepCell(nn.WithLossCell(network, nn.MSELoss()), nn.SGD(network.trainable_params()))
    with capture(ops="relu") as trace:
        train(x, x), train(x, x)
    assert [(record.step, record.module) for record in trace] == [(0, "1"), (0, "1"), (1, "1"), (1, "1")]


def test_a_cell_that_casts_says_so(x):
    with capture() as trace:
        nn.ReLU().to_float(ms.float16)(x)
        x.sin()
    assert [record.precision for record in trace] == [{"autocast": "float16"}, {}]


class Inner(nn.Cell):
    def construct(self, x):
        return ops.softmax(x.tanh() + 1)


def region(x):
    return ops.softmax(x.tanh() + 1)


@pytest.mark.parametrize(
    "mode",
    [
        "ast",
        "trace",
        pytest.param("bytecode", marks=pytest.mark.skipif(sys.version_info >= (3, 12), reason="MindSpore")),
    ],
)
def test_a_jit_region_is_reported_as_not_seen(x, mode):
    compiled = ms.jit(region, capture_mode=mode)

    def run():
        with capture() as trace:
            results = [compiled(x) for _ in range(2)]
            x.cos()
        return trace, results

    with ThreadPoolExecutor() as pool:  # MindSpore's tracing fails on the frames of `python -m`.
        trace, results = pool.submit(run).result()
    assert names(trace) == ["cos.0.forward"]
    assert any("region ran under ms.jit" in note and "not seen" in note for note in trace.notes)
    assert_allclose(results[1].asnumpy(), region(x).asnumpy(), rtol=1e-6)


def test_the_ops_around_a_jit_region_keep_their_gradients(x):
    compiled = ms.jit(region)
    with capture(tensors=True) as trace:
        gradient = ms.grad(lambda x: compiled(x.sin())[0, 0])(x)
    assert trace["sin.0.backward"].grad_inputs[0].value.tolist() == gradient.asnumpy().tolist()


def test_graph_mode_is_reported_as_not_seen(x):
    ms.set_context(mode=ms.GRAPH_MODE)
    try:
        with capture() as trace:
            result = Inner()(x)
    finally:
        ms.set_context(mode=ms.PYNATIVE_MODE)
    assert names(trace) == []
    assert any("Inner ran in graph mode" in note and "not seen" in note for note in trace.notes)
    assert_allclose(result.asnumpy(), region(x).asnumpy(), rtol=1e-6)


def test_another_threads_ops_are_reported_as_not_seen(x):
    with capture() as trace:
        thread = threading.Thread(target=x.sin)
        thread.start()
        thread.join()
    assert names(trace) == []
    assert any("other threads" in note for note in trace.notes)


def test_an_older_mindspore_runs_unrecorded_and_is_told_why(monkeypatch):
    monkeypatch.setattr("opscope.hooks.adapters.mindspore.runtime.IS_OLD", True)
    with capture() as trace:
        total = ms.Tensor([1.0, 2.0]).sum()
    assert (float(total), len(trace)) == (3, 0)
    assert "is older than 2.10" in trace.notes[0]
