"""A hand-written backward is checked against its own forward, and the check leaves no mark."""

import ctypes
import random
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from opscope.client import audit
from opscope.hooks import wrap_primitive

ZOO = runpy.run_path(str(Path(__file__).parents[3] / "programs" / "hand_written_kernels.py"))
KERNELS, through_memory = ZOO["KERNELS"], ZOO["through_memory"]
QUICK = {
    "rms_norm",
    "cross_entropy",
    "dropout",
    "relu",
    "peak_norm",
    "binarize",
    "reversal",
    "quantized_linear",
}
TOO_FINE_FOR_BFLOAT16 = {"exact_derivative"}

pytestmark = pytest.mark.filterwarnings("ignore:opscope. nothing was checked")
each_form = pytest.mark.parametrize("opaque", [False, True], ids=["plain", "opaque"])
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def marked(names):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in names]


def audited(step, *args, **options):
    torch.manual_seed(0)
    with audit(**options) as report:
        step(*args)
    return report


def blamed(report):
    return [finding.record for finding in report.findings]


def reasons(report, op):
    return [each.reason for each in report.unchecked if each.op == op and each.record.endswith("backward")]


def function(forward, backward, name="Fused"):
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), members)


def train(op, *others, shape=(8, 16)):
    x = torch.randn(shape, requires_grad=True)
    op(x, *others).sin().sum().backward()
    return x.grad


@each_form
@each_dtype
@pytest.mark.parametrize("name", marked(name for name in KERNELS if name not in ZOO["ON_PURPOSE"]))
def test_each_mistake_is_found_and_the_right_backward_is_not(name, dtype, opaque):
    right = audited(ZOO["step"], name, None, dtype, opaque, ops=name)
    assert (right.findings, right.notes) == ([], [])
    assert not reasons(right, name) or (name, dtype, opaque) == ("steep_wave", torch.bfloat16, True)
    for bug in KERNELS[name][2]:
        if dtype is torch.float32 or bug not in TOO_FINE_FOR_BFLOAT16:
            report = audited(ZOO["step"], name, bug, dtype, opaque, ops=name)
            assert blamed(report) == [f"{name}.0.backward"], bug


@pytest.mark.parametrize(("name", "dtype"), [("peak_norm", torch.float32), ("safe_root", torch.bfloat16)])
def test_one_special_element_raises_no_alarm_wherever_it_lies(name, dtype):
    """The tensor's peak, which all results depend on, or a value next to a root's pole."""
    for seed in range(8):
        assert not audited(ZOO["step"], name, None, dtype, True, 8, 64, seed, ops=name).findings, seed


@each_form
@each_dtype
@pytest.mark.parametrize("name", marked(ZOO["ON_PURPOSE"]))
def test_a_gradient_that_differs_on_purpose_is_a_note(name, dtype, opaque):
    report = audited(ZOO["step"], name, None, dtype, opaque, ops=name)
    assert report.findings == []
    if dtype is torch.float32 or not opaque:  # Else a quantiser's steps may be lost in the rounding.
        [note] = report.notes
        assert note.startswith(f"The gradient of {name} is not its forward's derivative")


@each_form
def test_the_worst_element_has_the_true_derivative(opaque):
    inputs = []

    def forward(ctx, x):
        inputs.append(x)
        return through_memory(x.exp()) if opaque else x.exp()

    wrong = function(forward, lambda ctx, g: g * inputs[0].expm1())
    report = audited(lambda: wrong.apply(torch.randn(5, 7, requires_grad=True)).sum().backward())
    [finding] = report.findings
    assert finding.worst.expected == pytest.approx(inputs[0][finding.worst.index].exp().item(), rel=1e-3)
    assert ("finite differences" in finding.message) == opaque


@pytest.mark.parametrize(
    "kernel", [torch.sin, lambda x: torch.from_numpy(np.sin(x.numpy()))], ids=["plain", "numpy"]
)
def test_a_registered_op_is_checked(kernel):
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos() * factor

    with torch.library._scoped_library("opinion_test", "DEF") as library:
        library.define("wave(Tensor x) -> Tensor")
        library.impl("wave", kernel, "CPU")
        save = lambda ctx, inputs, output: ctx.save_for_backward(*inputs)  # noqa: E731
        torch.library.register_autograd("opinion_test::wave", backward, setup_context=save, lib=library)
        factor = 1
        report = audited(train, torch.ops.opinion_test.wave)
        assert (report.findings, reasons(report, "wave")) == ([], [])
        factor = 1.002
        assert blamed(audited(train, torch.ops.opinion_test.wave)) == ["wave.0.backward"]


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_a_c_kernel_that_takes_a_strided_gradient_for_a_dense_one(tmp_path):
    source = "void times(float *a, float *b, float *out, long n) { while (n--) out[n] = a[n] * b[n]; }"
    command = ["cc", "-shared", "-fPIC", "-xc", "-o", tmp_path / "k.so", "-"]
    subprocess.run(command, input=source.encode(), check=True)
    library = ctypes.CDLL(tmp_path / "k.so")

    def times(a, b):
        out = torch.empty(a.shape)
        library.times(*(ctypes.c_void_p(each.data_ptr()) for each in (a, b, out)), ctypes.c_long(a.numel()))
        return out

    def forward(ctx, x):
        ctx.save_for_backward(x)
        return times(x, x)

    def step(square):
        square.apply(torch.randn(8, 8, requires_grad=True)).backward(torch.randn(8, 8).T)

    for prepare, expected in ((torch.Tensor.contiguous, []), (torch.Tensor.detach, ["Fused.0.backward"])):
        square = function(forward, lambda ctx, g, prepare=prepare: 2 * times(prepare(g), *ctx.saved_tensors))
        assert blamed(audited(step, square)) == expected


@each_form
def test_a_workspace_that_a_later_call_overwrites_is_found(opaque):
    workspace = torch.empty(8, 16)

    def forward(ctx, x):
        workspace.copy_(x.exp())
        return through_memory(workspace) if opaque else workspace.clone()

    exp = function(forward, lambda ctx, g: g * workspace)
    assert blamed(audited(train, lambda x: exp.apply(x))) == []
    assert blamed(audited(train, lambda x: exp.apply(exp.apply(x) / 9))) == ["Fused.0.backward"]


@each_form
def test_the_check_changes_neither_the_programs_state_nor_its_random_state(opaque):
    def program():
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        statistics, calls, seen = torch.nn.BatchNorm1d(16, affine=False), 0, []
        own = np.random.default_rng(0), torch.Generator().manual_seed(0), np.zeros(3)

        def forward(ctx, x, statistics):
            nonlocal calls
            calls += 1
            noisy.launches += 1
            seen.append(own[0].random() + torch.rand((), generator=own[1]).item())
            own[2][:] += 1
            statistics(x)
            ctx.scale = torch.rand(x.shape) + random.random() + np.random.rand()
            return through_memory(x * ctx.scale) if opaque else x * ctx.scale

        noisy = function(forward, lambda ctx, g: (g * ctx.scale, None))
        noisy.launches = 0
        weight = torch.ones(16, requires_grad=True)
        gradients = [train(lambda x: noisy.apply(x * weight, statistics)).tolist() for _ in range(2)]
        draws = random.random(), np.random.rand(), torch.rand(()).item(), own[0].random()
        buffers = [buffer.tolist() for buffer in statistics.buffers()]
        results.append((gradients, draws, buffers, calls, noisy.launches, seen, own[2].tolist()))

    results = []
    program()
    report = audited(program)
    assert results[0] == results[1]
    assert (report.findings, reasons(report, "Fused")) == ([], [])


@pytest.mark.parametrize("view", [False, True])
@pytest.mark.parametrize("factor", [1, 1.2])
def test_a_fused_loss_that_leaves_its_gradient_in_its_input(view, factor):
    def forward(ctx, logits):
        loss = logits.logsumexp(-1).sum()
        ctx.gradient = logits.copy_(logits.softmax(-1) * factor).detach()
        return loss

    loss = function(forward, lambda ctx, g: g * ctx.gradient)
    report = audited(train, lambda x: loss.apply((x * 2).view(4, -1) if view else x * 2))
    assert (blamed(report), reasons(report, "Fused")[1:]) == ([] if factor == 1 else ["Fused.0.backward"], [])


def test_a_forward_that_does_not_repeat_is_unchecked():
    generator = torch.Generator().manual_seed(0)

    def forward(ctx, x):
        ctx.scale = torch.rand(x.shape, generator=generator)
        return x * ctx.scale

    report = audited(train, lambda x: function(forward, lambda ctx, g: g * ctx.scale).apply(x))
    assert (report.findings, reasons(report, "Fused")) == ([], ["its forward cannot be run again"])


@each_form
@pytest.mark.parametrize("factor", [1, 1.2])
def test_in_place_repeated_complex_autocast_and_checkpointed_calls(opaque, factor):
    out = through_memory if opaque else torch.clone

    def doubling(ctx, x):
        ctx.mark_dirty(x)
        return x.copy_(out(x * 2))

    def product(ctx, a, b):
        ctx.save_for_backward(a, b)
        return out(a @ b)

    def product_backward(ctx, g):
        a, b = (each.to(g.dtype) for each in ctx.saved_tensors)
        return factor * g @ b.mH, a.mH @ g

    double, matmul = function(doubling, lambda ctx, g: 2 * factor * g), function(product, product_backward)
    forms = [
        lambda x: double.apply(x * 1),
        lambda x: matmul.apply(x, x),
        lambda x: matmul.apply(torch.complex(x, x.T), torch.complex(x.cos(), x)).abs(),
        torch.autocast("cpu", torch.bfloat16)(lambda x: matmul.apply(x, x.cos())),
        lambda x: checkpoint(matmul.apply, x, x.cos(), use_reentrant=False),
        wrap_primitive(lambda x: matmul.apply(x, x.cos()), "Fused"),
    ]
    for number, form in enumerate(forms):
        report = audited(lambda form=form: train(form, shape=(8, 8)), ops="Fused")
        assert (len(report.findings), reasons(report, "Fused")) == (factor != 1, []), number


@each_form
def test_any_subgradient_is_right_at_a_kink_or_a_tie(opaque):
    def forward(ctx, x):
        ctx.slope = (x >= 0) + (x > 1) * 1.0
        y = x.relu() + (x - 1).clamp(min=0)
        return through_memory(y) if opaque else y

    kinked = function(forward, lambda ctx, g: g * ctx.slope)
    report = audited(lambda: kinked.apply(torch.randn(9, 9).round().requires_grad_()).sum().backward())
    assert report.findings == []


def test_no_gradient_is_a_finding_for_a_parameter_and_a_note_for_an_activation():
    shift = function(lambda ctx, x, bias: x + bias, lambda ctx, g: (g, None))
    bias = torch.zeros(16, requires_grad=True)
    [finding] = audited(train, lambda x: shift.apply(x, bias)).findings
    assert "no gradient for input 1" in finding.message
    report = audited(train, lambda x: shift.apply(x, bias.cos()))
    assert report.findings == []
    assert "no gradient for the bias" in report.notes[0]


def test_a_stop_gradient_that_autograd_follows_is_not_hand_written():
    report = audited(train, wrap_primitive(lambda x: x * x.detach(), "Fused"))
    assert (report.findings, reasons(report, "Fused")) == ([], ["custom op with no reference"])


def test_probabilities_stay_within_their_bounds():
    def forward(ctx, p):
        assert 0 <= p.min() <= p.max() <= 1
        ctx.p = p
        return through_memory(p * p)

    square = function(forward, lambda ctx, g: 2 * g * ctx.p)
    report = audited(train, lambda x: square.apply(x.clamp(0, 1)))
    assert (report.findings, reasons(report, "Fused")) == ([], [])


RANK = """
import sys, torch, torch.distributed as dist
from opscope.client import audit

class Column(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 3)

    @staticmethod
    def backward(ctx, g):
        dist.all_reduce(total := g * 3)
        return total

class Row(torch.autograd.Function):
    backward = staticmethod(lambda ctx, g: g * 3)

    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(total := x * 3)
        return total

class Wrong(torch.autograd.Function):
    forward, backward = staticmethod(lambda ctx, x: x * 3), staticmethod(lambda ctx, g: g * 2)

dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
with audit(ops=["Column", "Row", "Wrong"]) as report:
    Wrong.apply(Row.apply(Column.apply(torch.randn(16, requires_grad=True)))).sum().backward()
dist.destroy_process_group()
print([f.op for f in report.findings], [u.reason for u in report.unchecked if "backward" in u.record])
"""


@pytest.mark.slow
def test_an_op_that_communicates_is_neither_run_again_nor_blamed(tmp_path):
    command = [sys.executable, "-c", RANK, tmp_path / "store"]
    ranks = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE, text=True) for rank in "01"]
    printed = {rank.communicate()[0].strip() for rank in ranks}
    of_each_rank = ["collective", "its gradient differs on purpose"]
    assert printed == {f"['Wrong'] {2 * of_each_rank}"}
