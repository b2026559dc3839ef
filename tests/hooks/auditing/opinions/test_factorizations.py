"""Any factors that satisfy their equation are right, and no others."""

import pytest
import torch

linalg = torch.linalg


def scaled(position):
    def kernel(real, *args, **kwargs):
        results = real(*args, **kwargs)
        results[position].mul_(1.0001)
        return results

    return kernel


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.float64], ids=str)
def test_right_factors_pass_even_where_they_are_far_from_unique(audit, dtype):
    def step():
        low_rank = torch.randn(2, 7, 2, dtype=dtype) @ torch.randn(2, 2, 7, dtype=dtype)
        for a in (
            torch.randn(40, 40, dtype=dtype),
            low_rank,
            linalg.qr(low_rank).Q,
            torch.eye(3, dtype=dtype),
        ):
            linalg.eig(a), linalg.eigvals(a), linalg.eigh(a), linalg.eigh(a, UPLO="U"), linalg.lu_factor_ex(a)
            for b in (a, a[..., :2], a[..., :2, :]):
                linalg.lu(b), linalg.qr(b), linalg.qr(b, "complete"), linalg.qr(b, "r"), torch.geqrf(b)
                linalg.svd(b), torch.svd(b), linalg.lstsq(b, b[..., :1].cos(), driver="gelsd")
        linalg.ldl_factor(torch.randn(9, 9, dtype=dtype))

    report = audit(step)
    assert report.findings == []
    assert {each.op for each in report.unchecked} == {"randn"}


@pytest.mark.parametrize(
    ("op", "function", "position"),
    [
        ("linalg_lu", linalg.lu, 2),
        ("linalg_lu_factor_ex", linalg.lu_factor, 0),
        ("linalg_qr", linalg.qr, 0),
        ("geqrf", torch.geqrf, 1),
        ("_linalg_svd", linalg.svd, 2),
        ("_linalg_eigh", linalg.eigh, 1),
        ("linalg_eig", linalg.eig, 0),
        ("linalg_eig", linalg.eig, 1),
        ("linalg_ldl_factor_ex", linalg.ldl_factor, 0),
    ],
)
def test_a_factor_that_is_a_little_off_is_found(audit, replace_kernel, op, function, position):
    replace_kernel(op, scaled(position))
    [finding] = audit(lambda: function(torch.randn(6, 6)) and None).findings
    assert finding.kind == "wrong"


@pytest.mark.parametrize("factor", [1, 1.001])
@pytest.mark.parametrize("function", [linalg.qr, linalg.lu], ids=["qr", "lu"])
def test_the_gradient_is_judged_where_the_factors_are_the_replays(audit, replace_kernel, function, factor):
    def step():
        function(torch.randn(5, 5, requires_grad=True))[1].cos().sum().backward()

    replace_kernel("linalg_solve_triangular", lambda real, *args, **kwargs: real(*args, **kwargs) * factor)
    report = audit(step)
    assert [finding.phase for finding in report.findings] == ([] if factor == 1 else ["backward"])
    assert report.complete


def test_the_gradient_of_other_right_factors_is_not_blamed(audit, replace_kernel):
    replace_kernel("linalg_qr", lambda real, *args: tuple(-factor for factor in real(*args)))
    report = audit(lambda: linalg.qr(torch.randn(5, 5, requires_grad=True)).Q.sum().backward())
    assert report.findings == []
    assert "more than one right answer" in {each.reason for each in report.unchecked}


def test_signs_must_flip_together(audit, replace_kernel):
    def kernel(real, *args, **kwargs):
        q, r = real(*args, **kwargs)
        return -q, r * sign

    replace_kernel("linalg_qr", kernel)
    sign = -1
    assert audit(lambda: linalg.qr(torch.randn(6, 4)).R).findings == []
    sign = 1
    [finding] = audit(lambda: linalg.qr(torch.randn(6, 4)).R).findings
    assert "A = Q R" in finding.message


def test_a_right_product_of_factors_with_the_wrong_structure_is_found(audit, replace_kernel):
    def unsorted(real, *args, **kwargs):
        u, s, vh = real(*args, **kwargs)
        return u.flip(-1), s.flip(-1), vh.flip(-2)

    replace_kernel("_linalg_svd", unsorted)
    replace_kernel("linalg_lu", lambda real, a, **_: (torch.eye(len(a)), torch.eye(len(a)), a.clone()))
    report = audit(lambda: [linalg.svd(torch.randn(5, 5)).S, linalg.lu(torch.randn(5, 5)).U])
    assert [finding.op for finding in report.findings] == ["svd", "lu"]
    assert report.findings[1].message == "U is not upper triangular"
