import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opscope.hooks import wrap_primitive
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.tensors import Tensors
from opscope.hooks.serialization.codec import decode, encode

DTYPES = [*"?bhilBHILefdFD", ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]


def found(report):
    return [(finding.record, finding.kind) for finding in report.findings]


@pytest.mark.parametrize("shape", [(), (0, 3), (4, 64)])
@pytest.mark.parametrize("dtype", [np.dtype(dtype) for dtype in DTYPES], ids=str)
def test_any_bits_pass_through_the_codec(kit, dtype, shape):
    size, most = int(np.prod(shape)) * dtype.itemsize, 2 if dtype.kind == "b" else 256
    array = np.random.default_rng(0).integers(most, size=size, dtype=np.uint8).view(dtype).reshape(shape)
    message = encode(adapter(kit.name, Tensors).from_numpy(array))
    assert isinstance(decode(*message), kit.Tensor)
    for back in decode(*message, frameworks=False), decode(*encode(decode(*message)), frameworks=False):
        assert (back.dtype, back.shape, back.tobytes()) == (dtype, shape, array.tobytes())


def test_tensors_views_and_dtypes_go_to_a_worker_and_back(kit, client, values):
    array = values(3, 4)
    result = client.run(lambda x: {"view": (x * 2).T, "dtype": x.dtype}, kit.tensor(array)[:, ::2])
    assert isinstance(result["view"], kit.Tensor)
    assert result["dtype"] == result["view"].dtype
    assert_array_equal(kit.numpy(result["view"]), array[:, ::2].T * 2)


def test_a_module_runs_on_a_worker(kit, client, values):
    model, x = kit.Sequential(kit.Linear(3, 2), kit.ReLU(), kit.LayerNorm(2)), kit.tensor(values(4, 3))
    assert_allclose(kit.numpy(client.run(model, x)), kit.numpy(model(x)), atol=1e-5)


def test_measure_gives_each_call_the_same_inputs(kit, client):
    def bump(x):
        assert x[0] == 0
        x[0] = 1.0

    timing = client.measure(bump, args=(kit.tensor(np.zeros(2, np.float32)),))
    assert timing.median > 0
    assert len(timing.samples) > 1


def test_a_workers_trace_has_the_values_and_the_frameworks_version(kit, client, values):
    x = values(2, 3)
    trace = client.capture(
        lambda x: kit.gradients(lambda x: x.T.sin().sum(), x), args=(kit.tensor(x),), tensors=True
    )
    assert_array_equal(trace["sin.0.forward"].inputs[0].value, x.T)
    assert_allclose(trace["sin.0.backward"].grad_inputs[0].value, np.cos(x.T), atol=1e-6)
    assert kit.name in trace.header["versions"]


def test_a_correct_training_step_audits_clean(kit, network, client, values):
    def train(x):
        kit.seed(0)
        kit.trainer(network(kit)[0])(kit.tensor(x))

    report = client.audit(train, args=(values(*network(kit)[1]),))
    assert found(report) == []
    assert {each.reason for each in report.unchecked} <= {"random", "uninitialised memory"}
    assert report.checked > 12


def test_a_forward_fault_is_named_and_the_ops_after_it_are_not(kit, client, values):
    def step(x):
        fused = wrap_primitive(lambda x: x.sin() * 1.0005, "Fused", reference=lambda x: x.sin())
        kit.gradients(lambda x: fused(x * 2).exp().sum(), x)

    assert found(client.audit(step, args=(kit.tensor(values(4, 8)),))) == [("Fused.0.forward", "wrong")]


def test_a_backward_fault_is_named(kit, client, values):
    def step(x):
        class Triple(kit.Function):
            @staticmethod
            def forward(ctx, x):
                return x * 3

            @staticmethod
            def backward(ctx, gradient):
                return gradient * 3.01

        fused = wrap_primitive(Triple.apply, "Triple", reference=lambda x: x * 3)
        kit.gradients(lambda x: fused(x.sin()).exp().sum(), x)

    assert found(client.audit(step, args=(kit.tensor(values(4, 8)),))) == [("Triple.0.backward", "wrong")]


def test_the_birth_of_a_nan_is_named(kit, client):
    x = kit.tensor(np.float32([1, -1]))
    assert found(client.audit(lambda x: (x.log() * 2).sum(), args=(x,))) == [("log.0.forward", "nonfinite")]


def test_an_opaque_op_is_unchecked_and_so_is_a_dropout_whose_law_is_not_known(kit, client, values):
    def step(x):
        return kit.functional.dropout(wrap_primitive(lambda x: x + 1, "Opaque")(x * 2), 0.5)

    x = kit.tensor(values(4, 8))
    report = client.audit(step, args=(x,))
    reasons = {each.record: each.reason for each in report.unchecked}
    assert reasons.pop("Opaque.0.forward") == "custom op with no reference"
    assert reasons == ({"dropout.0.forward": "random"} if "mindspore" in type(x).__module__ else {})
