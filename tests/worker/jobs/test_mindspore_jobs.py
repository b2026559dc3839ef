"""MindSpore on a worker: its device, its references, and faults that a back end plants."""

import json
import subprocess
import sys

import mindspore as ms
import numpy as np
import pytest
from mindspore import nn, ops

from opscope.client import compare
from opscope.hooks.frameworks.registry import adapter
from opscope.hooks.frameworks.runtime import Runtime

pytestmark = pytest.mark.mindspore

IMAGE, ROWS = (2, 4, 7, 6), (4, 32)
LABELS = np.int32([0, 1, 2, 3])


def audit_of(client, make, shape, scale=1.0):
    """Of the forward and the backward of the op that `make()` gives."""

    def step(x):
        op = make()
        weights = op.trainable_params() if isinstance(op, nn.Cell) else None
        ms.grad(lambda x: op(x).sin().sum(), 0, weights or None)(x)

    x = np.random.default_rng(0).normal(0, scale, shape).astype(np.float32)
    return client.audit(step, args=(ms.Tensor(x),))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.Conv2d(4, 6, (3, 2), 2, "pad", (1, 0, 2, 1), group=2, has_bias=True), IMAGE),
        (lambda: nn.Conv2d(4, 4, 4, 2, "same"), IMAGE),
        (lambda: nn.Conv2d(4, 4, 3, 1, "same", dilation=2), IMAGE),
        (lambda: nn.Conv3d(1, 2, 2), (1, 1, 3, 4, 3)),
        (lambda: nn.AvgPool2d(3, 2, "same"), IMAGE),
        (lambda: nn.AvgPool2d(3, 2, "pad", 1), IMAGE),
        (lambda: nn.AvgPool2d(3, 2, "pad", 1, count_include_pad=False), IMAGE),
        (lambda: nn.BatchNorm2d(4), IMAGE),
        (lambda: nn.BatchNorm2d(4).set_train(), IMAGE),
        (lambda: nn.LayerNorm((7, 6), 2, 2), IMAGE),
        (lambda: nn.GELU(), ROWS),
        (lambda: nn.LogSoftmax(), ROWS),
        (lambda: ops.relu6, ROWS),
        (lambda: ops.softplus, ROWS),
        (lambda: lambda x: ops.mse_loss(x, x.cos()), ROWS),
        (lambda: lambda x: nn.BCEWithLogitsLoss()(x, x.cos().abs()), ROWS),
        (lambda: lambda x: nn.SoftmaxCrossEntropyWithLogits(True, "mean")(x, ms.Tensor(LABELS)), ROWS),
        (lambda: lambda x: nn.SoftmaxCrossEntropyWithLogits(True)(x, ms.Tensor(LABELS)), ROWS),
    ],
)
def test_a_common_op_with_no_sound_float64_kernel_is_checked_all_the_same(client, make, shape):
    report = audit_of(client, make, shape)
    assert (list(report.findings), list(report.unchecked)) == ([], [])


@pytest.mark.parametrize(
    "make",
    [
        lambda: ops.tanh,
        lambda: ops.elu,
        lambda: lambda x: ops.softmax(x * 10),
        lambda: lambda x: x.T.broadcast_to((2, 32, 4))[1],
        lambda: lambda x: x * x.argmax(1)[:, None],
        lambda: lambda x: ops.topk(x.round(), 3)[0],
        lambda: nn.Dense(32, 8).to_float(ms.float16),
    ],
)
def test_a_stock_kernel_raises_no_false_alarm(client, make):
    report = audit_of(client, make, ROWS, scale=3)
    assert (list(report.findings), list(report.unchecked)) == ([], [])


@pytest.mark.parametrize(
    ("make", "op", "reason"),
    [
        (lambda: ops.fast_gelu, "fast_gelu", "no float64 kernel"),
        (lambda: ops.mish, "mish", "float64 kernel computes in float32"),
        (lambda: ops.std, "std", "float64 kernel computes in float32"),
        (lambda: lambda x: ops.Dropout(0.5, 1, 2)(x)[0], "dropout", "random"),
    ],
)
def test_an_op_with_no_trustworthy_reference_is_unchecked(client, make, op, reason):
    report = audit_of(client, make, ROWS)
    assert {each.record: each.reason for each in report.unchecked} == {
        f"{op}.0.forward": reason,
        f"{op}.0.backward": reason,
    }


def test_a_reference_of_the_users_replaces_one_that_cannot_be_trusted(client):
    one, x = client.options(device="cpu:0"), ms.Tensor(np.float32([0.3, 1.7, -2.9]))
    assert len(one.audit(lambda x: ops.std(x.sin()), args=(x,)).unchecked) == 1
    plain = {"std": lambda x: (x - x.mean()).square().mean().sqrt()}
    report = one.audit(lambda x: ops.std(x.sin()), args=(x,), references=plain)
    assert (list(report.findings), list(report.unchecked)) == ([], [])


def test_a_cells_wrong_bprop_is_named_given_a_reference(client):
    def step(x):
        class Cube(nn.Cell):
            def construct(self, x):
                return x * x * x

            def bprop(self, x, out, gradient):
                return (gradient * 2 * x * x,)

        ms.grad(lambda x: Cube()(x).sum())(x)

    report = client.audit(
        step, args=(ms.Tensor(np.float32([0.3, 1.7])),), references={"Cube": lambda x: x**3}
    )
    assert [(finding.record, finding.kind) for finding in report.findings] == [("Cube.0.backward", "wrong")]


def test_a_bias_gradient_whose_samples_cancel_raises_no_false_alarm(client):
    def step(weights):
        ms.grad(lambda bias: (ops.bias_add(ops.zeros_like(weights), bias) * weights).sum())(ops.zeros(16))

    weights = np.random.default_rng(0).uniform(1, 1.1, (2, 16, 8, 8)).astype(np.float32)
    weights[1] = -weights[0]
    assert not client.audit(step, args=(ms.Tensor(weights.repeat(2, 2).repeat(2, 3)),)).findings


def test_an_optimizers_primitive_is_checked(client):
    def update():
        weight, velocity = (ms.Parameter(ms.Tensor(np.float32([1, 2, 3])) * n) for n in (1, 0.1))
        ops.ApplyMomentum()(weight, velocity, ms.Tensor(0.1), weight.sin(), ms.Tensor(0.9))

    report = client.audit(update)
    assert (list(report.findings), list(report.unchecked)) == ([], [])


def test_a_back_ends_forward_and_backward_faults_are_named_and_their_repros_show_them(
    cli, programs, tmp_path
):
    (tmp_path / "model.py").write_text(
        "import mindspore as ms, numpy as np\n"
        "ms.set_device('CPU')\n"
        "net = ms.nn.SequentialCell(ms.nn.Dense(8, 16), ms.nn.LayerNorm((16,)), ms.nn.Dense(16, 4))\n"
        "ms.grad(lambda x: ms.ops.sin(net(x).T).sum())(ms.Tensor(np.random.randn(4, 8), ms.float32))\n"
    )
    back_end = programs / "mindspore_back_end.py"
    done = cli(
        "audit",
        "model.py",
        "--devices",
        "cpu:0",
        "--init",
        back_end,
        "--json",
        "out.json",
        "--repro",
        "repro",
    )
    assert done.returncode == 1, done.stderr
    findings = json.loads((tmp_path / "out.json").read_text())["findings"]
    assert [(each["record"], each["kind"], each["module"], each["line"]) for each in findings] == [
        ("layer_norm.0.forward", "wrong", "1", 4),
        ("sin.0.backward", "wrong", "", 4),
    ]
    scripts = sorted((tmp_path / "repro").glob("*.py"))
    assert len(scripts) == 2
    for script in scripts:
        shown = subprocess.run([sys.executable, script], capture_output=True, text=True)
        assert (shown.returncode, shown.stdout[:5]) == (1, "FAULT"), shown.stderr


def test_compare_names_the_layer_that_was_ported_with_a_wrong_default(client, programs):
    example = programs.parent.parent / "docs" / "examples" / "port.py"
    original, ported, corrected = (
        client.capture(f"{example}:{name}") for name in ("original", "ported", "corrected")
    )
    report = compare(original, ported, mapping={"head": "classifier"})
    assert [(finding.record, finding.module) for finding in report.findings] == [
        ("layer_norm.0.forward", "norm")
    ]
    assert not compare(original, corrected, mapping={"head": "classifier"}).findings


def test_a_case_table_runs_mindspores_functions(cli, shared_cluster, tmp_path):
    (tmp_path / "cases.csv").write_text(
        "testcase_name,api_name,tensor_view_shapes,tensor_dtypes,attributes,tensor_view_strides\n"
        "plain,mindspore.ops.softmax,\"((4,30),)\",\"('float32',)\",{'axis':0},\n"
        'strided,mindspore.mint.add,"((2,3),(2,3))","(\'fp16\',)",,"((1,2),(3,1))"\n'
        'no_kernel,mindspore.mint.clone,"((2,3),)","(\'float32\',)",,\n'
    )
    cli("test", "cases.csv", "--backward", "--json", "out.json", "--address", shared_cluster.address)
    cases = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert {case["name"]: case["status"] for case in cases} == {
        "plain": "pass",
        "strided": "pass",
        "no_kernel": "skip",
    }


def test_graph_mode_does_not_leak_into_the_next_request(client):
    one = client.options(device="cpu:0")
    one.run(lambda: ms.set_context(mode=ms.GRAPH_MODE))
    assert one.run(lambda: ms.get_context("mode")) == ms.PYNATIVE_MODE


def test_a_failure_inside_grad_does_not_spoil_the_next_request(client):
    one, x = client.options(device="cpu:0"), ms.Tensor(np.float32([1, 2]))
    assert one.submit(lambda x: ms.grad(lambda x: (x.sin(), 1 / 0))(x), x).exception()
    assert one.run(lambda x: (x.sin()._requires_grad, ms.grad(ops.square)(x).tolist()), x) == (False, [2, 4])


def test_a_device_that_mindspore_cannot_use_is_refused_instead_of_running_on_the_cpu():
    with pytest.raises(RuntimeError, match="no back end for this worker's mlu device"):
        adapter("mindspore", Runtime).bind("mlu:0", 1)
    with pytest.raises(RuntimeError, match="Ascend"):
        adapter("mindspore", Runtime).bind("npu:0", 1)
