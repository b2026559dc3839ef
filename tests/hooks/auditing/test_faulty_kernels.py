"""Kernels are replaced as a vendor's back end would replace them. Only the faulty op may be blamed."""

import itertools

import pytest
import torch

F32, BF16 = torch.float32, torch.bfloat16
FORWARD, BACKWARD = "forward", "backward"
ATTENTION = "scaled_dot_product_attention"


@pytest.fixture(scope="module")
def device(each_device):
    return each_device


def changing(change, position=0):
    """A kernel that gives the real results, with one of them changed."""

    def kernel(real, *args, **kwargs):
        results = real(*args, **kwargs)
        if isinstance(results, torch.Tensor):
            return change(results.contiguous())
        return tuple(change(result) if n == position else result for n, result in enumerate(results))

    return kernel


def scaled(factor, position=0):
    return changing(lambda result: (result.double() * factor).to(result.dtype), position)


def with_one_element(value):
    return changing(lambda x: x.flatten().index_fill(0, torch.tensor(17, device=x.device), value).view_as(x))


def with_a_stale_tail(result):
    return torch.cat([result.flatten()[:-3], result.new_zeros(3)]).view_as(result)


def truncated(wide):
    return (wide.view(torch.int32) & -65536).view(F32).to(BF16)


def summing_in_parts(parts):
    def kernel(real, bias, a, b, **_):
        total = bias
        for left, right in zip(a.chunk(parts, 1), b.chunk(parts), strict=True):
            total = (total.float() + left.float() @ right.float()).to(a.dtype)
        return total

    return kernel


def one_step_off(result):
    return torch.where(
        torch.arange(result.numel(), device=result.device).view_as(result) % 3 == 0,
        result.nextafter(result * 2),
        result,
    )


def ignoring_strides(real, x, *args, **kwargs):
    return real(x.as_strided(x.shape, x.contiguous().stride()), *args, **kwargs)


FAULTS = {
    "a scale of 0.05%": ("language", F32, "addmm", scaled(1.0005), "linear", FORWARD),
    "a scale of 1% in bfloat16": ("language", BF16, "addmm", scaled(1.01), "linear", FORWARD),
    "a bfloat16 accumulator": ("language", BF16, "addmm", summing_in_parts(96), "linear", FORWARD),
    "truncation": (
        *("language", BF16, "addmm"),
        lambda real, c, a, b: truncated(real(c.float(), a.float(), b.float())),
        *("linear", FORWARD),
    ),
    "another approximation": (
        *("language", F32, "gelu"),
        lambda real, x: real(x, approximate="tanh"),
        *("gelu", FORWARD),
    ),
    "another approximation in float16": (
        *("language", torch.float16, "gelu"),
        lambda real, x: real(x, approximate="tanh"),
        *("gelu", FORWARD),
    ),
    "a bfloat16 accumulator for each tile": (
        "language",
        BF16,
        "addmm",
        summing_in_parts(24),
        "linear",
        FORWARD,
    ),
    "another epsilon": (
        *("language", F32, "native_layer_norm"),
        lambda real, *args: real(*args[:-1], 1e-4),
        *("layer_norm", FORWARD),
    ),
    "an unbiased variance": ("language", BF16, "native_layer_norm", scaled(0.993), "layer_norm", FORWARD),
    "a stale tail": ("language", BF16, "silu", changing(with_a_stale_tail), "silu", FORWARD),
    "one NaN": ("language", BF16, "_softmax", with_one_element(float("nan")), "softmax", FORWARD),
    "one huge element": ("language", F32, "silu", with_one_element(3e37), "silu", FORWARD),
    "a missing term": ("language", BF16, "tanh_backward", lambda _, g, y: g * (1 - y), "tanh", BACKWARD),
    "a gradient 2% off": ("language", BF16, "gelu_backward", scaled(1.02), "gelu", BACKWARD),
    "a gain's gradient": (
        "language",
        BF16,
        "native_layer_norm_backward",
        scaled(1.05, 1),
        "layer_norm",
        BACKWARD,
    ),
    "a mask off by one": ("language", F32, "triu", lambda real, x, k: real(x, k + 1), "triu", FORWARD),
    "wrong running statistics": (
        *("vision", BF16, "native_batch_norm"),
        lambda real, *args: real(*args[:-2], 0.9, args[-1]),
        *("batch_norm", FORWARD),
    ),
    "a gradient at no tie": (
        *("vision", BF16, "max_pool2d_with_indices_backward"),
        changing(lambda gradient: gradient.roll(1, -1)),
        *("max_pool2d", BACKWARD),
    ),
    "aligned corners": (
        *("vision", BF16, "upsample_bilinear2d"),
        lambda real, x, size, *_: real(x, size, True),
        *("interpolate", FORWARD),
    ),
    "a temperature under dropout": (
        *("attention", F32, "_softmax"),
        lambda real, x, *rest: real(x * 1.01, *rest),
        *(ATTENTION, FORWARD),
    ),
    "a gradient under dropout": (
        "attention",
        F32,
        "_softmax_backward_data",
        scaled(1.01),
        ATTENTION,
        BACKWARD,
    ),
    "integer strides": ("update", F32, "cumsum", ignoring_strides, "cumsum", FORWARD),
    "an index at no tie": ("update", F32, "topk", changing(lambda index: index.flip(-1), 1), "topk", FORWARD),
    "an optimizer's update": (
        *("update", F32, "addcdiv_"),
        lambda real, *args, value: real(*args, value=value * 1.001),
        *("addcdiv_", FORWARD),
    ),
}

DIFFERENT = {
    "addmm": summing_in_parts(4),
    "bmm": lambda real, a, b: real(a.flip(-1), b.flip(-2)),
    "gelu": lambda _, x: 0.5 * x * (1 + torch.erf(x * 0.5**0.5)),
    "silu": lambda _, x: x * torch.sigmoid(x),
    "_softmax": lambda _, x, dim, wide: (powers := (x - x.amax(dim, True)).exp()) / powers.sum(dim, True),
    "sigmoid": changing(one_step_off),
    "tanh": changing(one_step_off),
    "gelu_backward": changing(one_step_off),
}


@pytest.mark.parametrize(("step", "dtype", "aten", "kernel", "op", "phase"), FAULTS.values(), ids=FAULTS)
@pytest.mark.parametrize("quick", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["full", "quick"])
def test_a_fault_is_one_finding_at_its_op(
    audit, programs, replace_kernel, device, quick, step, dtype, aten, kernel, op, phase
):
    if device == "cuda" and op == ATTENTION:
        pytest.skip("CUDA's attention is fused, and calls no softmax kernel")
    replace_kernel(aten, kernel)
    report = audit(f"{programs}/training_steps.py:{step}", dtype, quick=quick)
    assert [(finding.op, finding.phase) for finding in report.findings] == [(op, phase)]


@pytest.mark.parametrize(
    ("step", "dtype"),
    [*itertools.product(["language", "vision", "attention"], [F32, BF16]), ("language", torch.float16)],
    ids=str,
)
def test_kernels_that_only_round_differently_pass(audit, programs, replace_kernel, step, dtype):
    for aten, kernel in DIFFERENT.items():
        replace_kernel(aten, kernel)
    report = audit(f"{programs}/training_steps.py:{step}", dtype)
    assert report.findings == []
    assert {unchecked.reason for unchecked in report.unchecked} == {"random", "uninitialised memory"}
    assert ATTENTION not in {unchecked.op for unchecked in report.unchecked}


def test_a_momentum_that_the_kernel_holds_in_float32_passes(audit, replace_kernel):
    def step():
        mean, variance = torch.zeros(64), torch.ones(64)
        torch.native_batch_norm(torch.randn(16, 64) / 1000, None, None, mean, variance, True, 0.999, 1e-5)

    def kernel(real, *args):
        return real(*args[:-2], held, args[-1])

    replace_kernel("native_batch_norm", kernel)
    held = torch.tensor(0.999).item()
    report = audit(step)
    assert report.findings == []
    assert ["rounds its momentum" in note for note in report.notes] == [True]
    held = 0.99899
    assert [finding.op for finding in audit(step).findings] == ["native_batch_norm"]


def test_independent_faults_are_listed_in_order_with_repeats_folded(audit, programs, replace_kernel):
    replace_kernel("silu_backward", scaled(1.01))
    replace_kernel("addmm", scaled(1.01))
    first, second = audit(f"{programs}/training_steps.py:language", F32).findings
    assert (first.record, second.record) == ("linear.0.forward", "silu.0.backward")
    assert [repeat.record for repeat in first.repeats] == ["linear.1.forward"]
    assert "1% too large" in first.message
    assert first.inputs == (((3, 29, 72), "float32"), ((96, 72), "float32"), ((96,), "float32"))
    assert "up(x" in dict(first.source)[first.line]
    assert first.worst.got == pytest.approx(first.worst.expected * 1.01, rel=1e-4)
    assert abs(first.worst.got - first.worst.expected) / first.worst.allowance == pytest.approx(
        first.excess, rel=0.5
    )
    assert first.evidence.expected[first.worst.index] == first.worst.expected


@pytest.mark.parametrize("factor", [1e8, 1e-30])
def test_the_ops_that_take_corrupted_values_are_not_blamed(audit, programs, replace_kernel, factor):
    replace_kernel("native_layer_norm", changing(lambda normed: normed * factor, 0))
    report = audit(f"{programs}/training_steps.py:language", BF16)
    assert [finding.op for finding in report.findings] == ["layer_norm"]


def test_an_independent_fault_is_found_in_values_that_another_corrupted(audit, programs, replace_kernel):
    replace_kernel("native_layer_norm", changing(lambda normed: normed * 100, 0))
    replace_kernel("silu", scaled(1.01))
    report = audit(f"{programs}/training_steps.py:language", F32)
    assert [finding.op for finding in report.findings] == ["layer_norm", "silu"]


def test_a_cast_that_truncates_is_wrong(audit, replace_kernel):
    def kernel(real, x, **options):
        return (
            x.view(torch.int16)[1::2].clone().view(BF16) if options["dtype"] == BF16 else real(x, **options)
        )

    replace_kernel("_to_copy", kernel)
    [finding] = audit(lambda: torch.randn(8).bfloat16()).findings
    assert (finding.op, finding.kind) == ("bfloat16", "wrong")


def test_tf32_is_a_note_where_it_was_allowed_and_a_finding_elsewhere(audit, replace_kernel, cpu_formats):
    def step(precision):
        torch.set_float32_matmul_precision(precision)
        try:
            torch.randn(40, 64) @ torch.randn(64, 40)
        finally:
            torch.set_float32_matmul_precision("highest")

    replace_kernel("mm", lambda real, *args: real(*((x.view(torch.int32) & -8192).view(F32) for x in args)))
    cpu_formats("tf32")
    allowed = audit(step, "high")
    assert allowed.findings == []
    assert ["TF32" in note for note in allowed.notes] == [True]
    assert [finding.op for finding in audit(step, "highest").findings] == ["matmul"]


def test_tf32_loosens_nothing_on_a_cpu_that_lacks_it(audit, replace_kernel, cpu_formats, device):
    def step():
        torch.set_float32_matmul_precision("high")
        try:
            torch.randn(40, 64) @ torch.randn(64, 40)
        finally:
            torch.set_float32_matmul_precision("highest")

    if device != "cpu":
        pytest.skip("the card may have TF32")
    replace_kernel("mm", lambda real, *args: real(*args) * 1.0002)
    cpu_formats("bf16")
    report = audit(step)
    assert ([finding.op for finding in report.findings], report.notes) == (["matmul"], [])
