"""PyTorch's own kernels, on inputs that are hard to judge: ties, cancellation, layouts and mixed dtypes."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from opscope.hooks import wrap_primitive


@pytest.fixture(scope="module")
def device(each_device):
    return each_device


def through_many_ops(dtype):
    x = torch.randn(4, 6, 8, 8).to(dtype).requires_grad_()
    tied, matrix = x.round(), x.flatten(2)[0]
    written = x * 1
    written[:, 0] = x[:, 1]
    results = [
        *(x * x, x.mT.sum(1), x.var(1), x.logsumexp(-1), x.norm(dim=-1), x.cumprod(-1), x[:, [0, 0, 2]]),
        *(tied.amax(1), tied.max(1).values, tied.sort().values, tied.median(), F.max_pool2d(tied, 3, 1)),
        *(F.gelu(x - 6), F.softplus(x * 9), F.elu(x / 1000), F.log_softmax(x * 40, -1), (x + 0.1).floor()),
        *(torch.einsum("ik,jk->ij", matrix, matrix), x.expand(2, *x.shape), written.relu_(), x.double()),
        F.conv2d(x.contiguous(memory_format=torch.channels_last), x[:3, :, :3, :3]),
        F.batch_norm(F.conv2d(x, x[:, :, :3, :3], x[:, 0, 0, 0]), None, None, training=True),
        F.scaled_dot_product_attention(x, x, x, is_causal=True),
        F.interpolate(x, scale_factor=1.7, mode="bicubic"),
        checkpoint(lambda y: F.scaled_dot_product_attention(y, y, y, dropout_p=0.2), x, use_reentrant=False),
        x[:0],
    ]
    torch.autograd.backward(results, [torch.randn_like(result) for result in results])
    return x > 0.1, x.argmax(), x.view(torch.int8), torch.add(x.detach(), 0.3, out=torch.zeros(x.shape))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_correct_kernels_pass_and_are_all_checked(audit, dtype):
    report = audit(through_many_ops, dtype)
    assert [finding for finding in report.findings if finding.kind == "wrong"] == []
    assert {unchecked.op for unchecked in report.unchecked} <= {"empty", "randn_like"}


def at_the_edges(dtype):
    def leaf(*shape, scale=1):
        return (torch.randn(shape) * scale).to(dtype).requires_grad_()

    pooled, indices = F.max_pool1d(leaf(1, 2, 20), 3, 1, return_indices=True)
    results = [
        F.glu(leaf(20, 40, scale=20)),
        F.layer_norm(leaf(9, 1, scale=9), (1,), leaf(1)),
        F.normalize(leaf(9, 1), torch.inf),
        torch.native_batch_norm(leaf(1, 1278, 1, scale=9), *[None] * 4, True, 0.1, 1e-5)[0],
        F.max_unpool1d(pooled, indices, 3, 1),
        torch.linalg.svd(leaf(2, 4).float()).Vh,
        *(torch.tensordot(leaf(2, 2, 1), leaf(2, 1, 2), ([0, 1], [2, 0])) for _ in range(20)),
        torch.erf(leaf(400, scale=1e-3)),
        torch.digamma(torch.tensor([-1.0, -2.5], dtype=dtype, requires_grad=True)),
    ]
    torch.autograd.backward(results, [torch.randn_like(result) for result in results])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_formulas_that_cancel_or_round_a_constant_pass(audit, dtype):
    assert [each.record for each in audit(at_the_edges, dtype).findings if each.kind == "wrong"] == []


def test_a_kernels_workspace_may_have_any_shape(audit, replace_kernel):
    def step():
        torch.native_batch_norm(
            torch.randn(4, 3), None, None, torch.zeros(3), torch.ones(3), False, 0.1, 1e-5
        )

    replace_kernel(
        "native_batch_norm", lambda real, x, *args: (real(x, *args)[0], x.new_ones(3), x.new_ones(3))
    )
    report = audit(step)
    assert (report.findings, [unchecked.op for unchecked in report.unchecked]) == ([], ["randn"])


def test_a_fused_optimizer_under_a_gradient_scaler_is_checked(audit, device):
    def step():
        weight = torch.randn(40, 40, requires_grad=True)
        optimizer, scaler = torch.optim.AdamW([weight], fused=True), torch.amp.GradScaler(device)
        for factor in (1, 1e38, 1):
            optimizer.zero_grad()
            scaler.scale(weight.sin().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()

    report = audit(step)
    assert [finding for finding in report.findings if finding.kind == "wrong"] == []
    assert "_fused_adamw_" not in {unchecked.op for unchecked in report.unchecked}


def test_a_decomposition_may_have_other_signs_but_not_other_values(audit, replace_kernel):
    def step():
        torch.linalg.svd(torch.randn(6, 6))

    def kernel(real, *args, **kwargs):
        left, values, right = real(*args, **kwargs)
        return -left, values * factor, -right

    replace_kernel("_linalg_svd", kernel)
    factor = 1
    assert audit(step).findings == []
    factor = 1.001
    assert [finding.worst.position for finding in audit(step).findings] == [1]


def test_another_choice_among_ties_is_right_forward_and_backward(audit, replace_kernel):
    def last_of_equals(real, x, dim, keepdim=False):
        values, indices = real(x.flip(dim), dim, keepdim)
        return values, x.shape[dim] - 1 - indices

    replace_kernel("max.dim", last_of_equals)
    report = audit(lambda: torch.randn(9, 30).sign().requires_grad_().max(1).values.sum().backward())
    assert report.findings == []
    assert "max" not in {unchecked.op for unchecked in report.unchecked}


def test_dropout_reruns_change_neither_the_results_nor_the_random_state(audit, device, tmp_path):
    def step(path):
        torch.manual_seed(1)
        x = torch.randn(1, 2, 5, 4, requires_grad=True)
        lstm = torch.nn.LSTM(4, 4, num_layers=2, dropout=0.5)
        lstm(F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)[0])[0].sum().backward()
        torch.save((x.grad.cpu(), torch.rand(4).cpu()), path)

    with torch.device(device):
        step(tmp_path / "plain")
    report = audit(step, tmp_path / "audited")
    torch.testing.assert_close(
        torch.load(tmp_path / "audited"), torch.load(tmp_path / "plain"), rtol=0, atol=0
    )
    assert not {"lstm", "scaled_dot_product_attention"} & {unchecked.op for unchecked in report.unchecked}


@pytest.mark.skipif(not hasattr(torch.nn.functional, "grouped_mm"), reason="PyTorch has no grouped_mm")
def test_a_mixture_of_experts_product_is_checked(audit):
    def step():
        rows, experts = (
            torch.ones(24, 16).cumsum(0).requires_grad_(),
            torch.arange(768.0).sin().view(3, 16, 16),
        )
        ends = torch.tensor([8, 8, 24], dtype=torch.int32)
        torch.nn.functional.grouped_mm(rows, experts, offs=ends).square().sum().backward()

    report = audit(step)
    assert (report.findings, report.unchecked) == ([], [])


def test_a_users_op_is_not_judged_by_the_row_of_the_builtin_that_it_is_named_like(audit):
    def pool(rows, ids, weights):
        return (rows[ids] * weights).sum(1)

    def step():
        gather = wrap_primitive(pool, "gather", reference=pool)
        pooled = gather(torch.randn(50, 16), torch.randint(50, (8, 6)), torch.rand(8, 6, 1))
        wrap_primitive(lambda x: x.exp() * 1.0001, "interpolate", reference=torch.exp)(pooled / 4)

    assert [finding.op for finding in audit(step).findings] == ["interpolate"]
