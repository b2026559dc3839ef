"""Comparisons of real PyTorch runs, from values and from summaries alone."""

import json
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from opscope.client import compare
from opscope.hooks import capture, wrap_primitive
from opscope.hooks.tensors.summary import Summary

both_ways = pytest.mark.parametrize("tensors", [True, False], ids=["values", "summaries"])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(32), nn.Linear(32, 96), nn.Linear(32, 32)
        self.act = wrap_primitive(F.gelu, "act")

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        mask = torch.full((24, 24), torch.finfo(q.dtype).min, dtype=q.dtype).triu(1)
        weights = (q @ k.transpose(-1, -2) / 32**0.5 + mask).softmax(-1)
        return x + self.out(self.act(weights @ v))


def trace_of(change=None, *, dtype=torch.float32, autocast=False, steps=1, **options):
    torch.manual_seed(0)
    model, x = nn.Sequential(Block(), Block(), Block()), torch.randn(4, 24, 32)
    if change:
        change(model)
    model, x = model.to(dtype), x.to(dtype)
    optimizer = torch.optim.Adam(model.parameters())
    with capture(**options) as trace:
        for _ in range(steps):
            with torch.autocast("cpu", enabled=autocast):
                loss = model(x).float().pow(2).mean()
            loss.backward()
            if steps > 1:
                optimizer.step()
    return trace


def with_act(function, *blocks):
    def change(model):
        for block in blocks or [1]:
            model[block].act = wrap_primitive(function, "act")

    return change


def blamed(report):
    return [(finding.record, finding.module) for finding in report.findings]


@both_ways
def test_equal_runs_agree_in_every_record(tensors):
    report = compare(trace_of(tensors=tensors), trace_of(tensors=tensors))
    assert (report.findings, report.unmatched, report.unchecked) == ([], [], [])
    assert {(record.status, record.error) for record in report.records} == {("agrees", 0)}


@both_ways
@pytest.mark.parametrize(
    "other",
    [{"dtype": torch.bfloat16}, {"dtype": torch.float16}, {"dtype": torch.float64}, {"autocast": True}],
    ids=str,
)
def test_another_dtype_is_no_finding(tensors, other):
    report = compare(trace_of(tensors=tensors), trace_of(tensors=tensors, **other))
    assert report.findings == []
    assert report.checked > 70
    assert max(record.error or 0 for record in report.records) > 1e-8


@both_ways
@pytest.mark.parametrize("level", ["op", "module"])
def test_rounding_that_an_optimizer_amplifies_is_no_finding(tensors, level):
    reordered = with_act(lambda x: x * 0.5 * (1 + torch.erf(x / 2**0.5)), 0, 1, 2)
    report = compare(
        *(trace_of(change, tensors=tensors, level=level, steps=2) for change in (None, reordered))
    )
    assert report.findings == []
    assert {record.step for record in report.records} == {0, 1}


@both_ways
@pytest.mark.parametrize(
    ("fault", "dtype"),
    [
        pytest.param(lambda x: F.gelu(x) * 1.05, torch.float32, id="5%"),
        pytest.param(lambda x: F.gelu(x) * 1.05, torch.bfloat16, id="5% in bfloat16"),
        pytest.param(lambda x: F.gelu(x) * 1.0005, torch.float32, id="0.05%"),
        pytest.param(lambda x: F.gelu(x).flip(1), torch.float32, id="permuted"),
        pytest.param(lambda x: F.gelu(x) / (x != x.max()), torch.float32, id="one Inf"),
    ],
)
def test_only_the_op_where_it_begins_is_blamed(tensors, fault, dtype):
    report = compare(trace_of(tensors=tensors), trace_of(with_act(fault), tensors=tensors, dtype=dtype))
    assert blamed(report) == [("act.1.forward", "1")]
    statuses = [record.status for record in report.records]
    assert "inherits" in statuses[statuses.index("begins") :]
    assert "inherits" not in statuses[: statuses.index("begins")]


@both_ways
def test_a_fault_in_a_gradient_alone_is_blamed_on_the_backward_record(tensors):
    def steeper(x):
        return F.gelu(x) + 0.05 * (x - x.detach())

    report = compare(trace_of(tensors=tensors), trace_of(with_act(steeper), tensors=tensors))
    assert blamed(report) == [("act.1.backward", "1")]


def test_a_second_and_larger_fault_is_found_too():
    def twice(model):
        with_act(lambda x: F.gelu(x) * 1.0001, 0)(model)
        model[2].norm.eps = 10.0

    report = compare(trace_of(), trace_of(twice))
    assert blamed(report) == [("act.0.forward", "0"), ("layer_norm.2.forward", "2.norm")]
    assert "1.0001 times as large" in report.findings[0].message
    assert "10.0" in report.findings[1].message


@both_ways
def test_other_weights_are_one_finding_that_says_so(tensors):
    def reseeded(model):
        for block in model[1:]:
            block.qkv.reset_parameters()

    report = compare(trace_of(tensors=tensors), trace_of(reseeded, tensors=tensors))
    assert blamed(report) == [("linear.2.forward", "1.qkv")]
    assert "same weights and data" in report.findings[0].message


@both_ways
def test_a_changed_branch_is_blamed_on_the_op_that_one_side_lacks(tensors):
    def doubled(model):
        plain = model[1].act
        model[1].act = lambda x: plain(x.double().float()) * 2

    report = compare(trace_of(tensors=tensors), trace_of(doubled, tensors=tensors))
    assert blamed(report) == [("mul.0.forward", "1")]
    assert {(each.side, each.op) for each in report.unmatched} == {
        ("B", "double"),
        ("B", "float"),
        ("B", "mul"),
    }


def test_a_changed_last_op_is_found_though_nothing_uses_its_result():
    def ending_in(function):
        with capture() as trace:
            function(torch.linspace(-2, 2, 50) * 2)
        return trace

    report = compare(ending_in(F.gelu), ending_in(F.relu))
    assert "B makes this result with relu.0.forward instead" in report.findings[0].message
    assert [each.op for each in report.unmatched] == ["gelu", "relu"]
    plain, longer = ending_in(F.gelu), ending_in(lambda x: F.gelu(x).clone() * 1.05)
    assert [len(compare(*traces).findings) for traces in ((plain, longer), (longer, plain))] == [1, 1]
    assert compare(plain, ending_in(lambda x: F.gelu(x).half())).findings == []


@pytest.mark.parametrize("options", [{"ops": "act"}, {"modules": "1"}, {"level": "module"}], ids=str)
def test_filtered_traces_give_one_finding_for_a_fault_and_none_for_a_dtype(options):
    plain = trace_of(**options)
    assert compare(plain, trace_of(dtype=torch.bfloat16, **options)).findings == []
    [finding] = compare(plain, trace_of(with_act(lambda x: F.gelu(x) * 1.05), **options)).findings
    assert finding.module.startswith("1")


def test_traces_of_the_backward_pass_alone_are_aligned():
    report = compare(trace_of(), trace_of(phases="backward", dtype=torch.bfloat16))
    assert report.findings == []
    assert report.checked > 30


def test_random_numbers_are_named_as_such_and_uninitialised_memory_is_left_out():
    def drawn(seed):
        torch.manual_seed(seed)
        with capture(tensors=True) as trace:
            torch.empty(100).copy_(torch.ones(100)) * torch.empty(100).uniform_()
        return trace

    report = compare(drawn(0), drawn(1))
    assert [finding.op.strip("_") for finding in report.findings] == ["uniform"]
    assert "seed both runs alike" in report.findings[0].message
    assert {record.reason for record in report.unchecked} == {"uninitialised memory"}


@pytest.mark.parametrize(
    ("loaded", "ops"), [((1, 1), []), ((1, 2), ["copy_"]), ((None, None), ["kaiming_uniform_"])]
)
def test_unseeded_weights_matter_only_if_they_are_used(loaded, ops):
    def built(seed, scale):
        torch.manual_seed(seed)
        state = scale and {"weight": torch.eye(8) * scale}
        with capture() as trace:
            layer = nn.Linear(8, 8, bias=False)
            if state:
                layer.load_state_dict(state)
            layer(torch.ones(2, 8)).relu()
        return trace

    assert [finding.op for finding in compare(built(0, loaded[0]), built(1, loaded[1])).findings] == ops


def test_a_rounding_difference_that_flips_a_choice_is_shown_but_not_blamed():
    def chosen(dtype):
        scores, table = torch.tensor([1.0, 1.001]).to(dtype), torch.eye(2)
        with capture(tensors=True) as trace:
            table[scores.argmax(0, keepdim=True)] * 2
        return trace

    report = compare(chosen(torch.float32), chosen(torch.bfloat16))
    assert report.findings == []
    assert "first in argmax.0.forward" in str(report)


def test_an_overflow_begins_where_the_inf_is_born():
    def squared(dtype):
        x = torch.linspace(1, 300, 50, dtype=dtype)
        with capture() as trace:
            x * (x * 1).pow(2).mean().rsqrt()
        return trace

    report = compare(squared(torch.float32), squared(torch.float16))
    assert [finding.op for finding in report.findings] == ["pow"]
    assert "Inf in B" in report.findings[0].message


def test_renamed_modules_pair_off_through_a_mapping():
    def renamed(model):
        model._modules["last"] = model._modules.pop("2")
        with_act(lambda x: F.gelu(x) * 1.05, 2)(model)

    a, b = trace_of(), trace_of(renamed)
    assert "Map any that were renamed" in str(compare(a, b))
    report = compare(a, b, mapping={"2": "last"})
    assert (blamed(report), report.unmatched) == ([("act.2.forward", "2")], [])
    with pytest.raises(ValueError, match="'lost', but B has no such module"):
        compare(a, b, mapping={"2": "lost"})


def test_traces_with_nothing_in_common_are_an_error():
    with pytest.raises(ValueError, match=r"no record of A \(3 records, step 0\) can be compared"):
        compare(trace_of(ops="act", phases="forward"), trace_of(ops="chunk"))


def test_each_record_has_its_cosine_and_largest_errors_in_strict_json(tmp_path):
    def passing_on(values):
        with capture(tensors=True) as trace:
            wrap_primitive(lambda x: torch.tensor(values), "kernel")(torch.ones(2))
        return trace

    a = passing_on([3.0, 4.0])
    [record] = compare(a, passing_on([4.0, 3.0])).records[-1:]
    assert (record.cosine, record.max_abs_error, record.max_rel_error) == pytest.approx((24 / 25, 1, 1 / 3))
    assert record.error == pytest.approx(2**0.5 / 5)
    compare(a, passing_on([3.0, math.nan])).save_json(tmp_path / "report.json")
    written = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert written["records"][-1]["error"] == "inf"
    assert written["findings"][0]["worst"]["index"] == [1]


def branching_trace(*, join=torch.mul, branch=lambda h: h, momentum=0.1, frozen=False, label=0, **options):
    torch.manual_seed(0)
    first, second, norm = nn.Linear(16, 16), nn.Linear(16, 16), nn.BatchNorm1d(16, momentum=momentum)
    first.weight.requires_grad_(not frozen)
    x, labels = torch.randn(64, 16), torch.tensor([label] + [15] * 63)
    with capture(**options) as trace:
        hidden = first(x)
        F.cross_entropy(norm(join(second(branch(hidden)), hidden)), labels).backward()
    return trace


def with_hook(hidden):
    hidden.register_hook(lambda gradient: gradient * 1.05)
    return hidden


@both_ways
@pytest.mark.parametrize(
    ("change", "record", "words"),
    [
        ({"frozen": True}, "linear.0.backward", "gradient of the weight is missing in B"),
        ({"branch": torch.detach}, "linear.1.backward", "from detach.0.forward, requires no gradient"),
        ({"branch": with_hook}, "linear.0.backward", "a hook or the adding up of gradients"),
        ({"momentum": 0.2}, "batch_norm.0.forward", "What it writes to argument running_"),
        ({"label": 1}, "cross_entropy.0.forward", "same weights and data"),
    ],
    ids=["frozen weight", "detached branch", "hook on a sum", "running statistics", "one label"],
)
def test_a_difference_that_outputs_hardly_show_is_one_finding(tensors, change, record, words):
    comparison = compare(branching_trace(tensors=tensors), branching_trace(tensors=tensors, **change))
    (finding,) = comparison.findings
    assert finding.record == record
    assert words in str(comparison)


@both_ways
def test_swapping_the_factors_of_a_product_is_no_divergence(tensors):
    report = compare(
        branching_trace(tensors=tensors), branching_trace(tensors=tensors, join=lambda x, y: y * x)
    )
    assert {(record.status, record.error) for record in report.records} == {("agrees", 0)}


@pytest.mark.parametrize(
    ("op", "function", "dtypes"),
    [
        ("div", lambda x, w: x / 8, (torch.float32, torch.bfloat16)),
        ("div", lambda x, w: x / w[0], (torch.bfloat16,) * 2),
        ("mean", lambda x, w: x.mean(0), (torch.bfloat16,) * 2),
        (
            "scaled_dot_product_attention",
            lambda x, w: F.scaled_dot_product_attention(x, w, w),
            (torch.bfloat16,) * 2,
        ),
    ],
    ids=["by a number", "by a tensor", "mean", "attention"],
)
def test_summaries_show_a_wrong_scale_in_a_sensitive_op_in_bfloat16(op, function, dtypes):
    def trace(dtype):
        torch.manual_seed(0)
        x, w = torch.randn(128, 64).to(dtype), torch.randn(64, 64).to(dtype)
        with capture() as recorded:
            function(x, w)
        return recorded

    a, b = map(trace, dtypes)
    assert not compare(a, b).findings
    (output,) = b[f"{op}.0.forward"].outputs
    *figures, nans, infs, sketch = output.summary
    output.summary_source = Summary(
        *(1.05 * each for each in figures), nans, infs, [1.05 * each for each in sketch]
    )
    assert blamed(compare(a, b)) == [(f"{op}.0.forward", "")]


def test_a_run_that_ends_at_a_failing_op_of_its_own_has_stopped_early():
    with capture() as whole:
        torch.ones(2).exp()
    with pytest.raises(RuntimeError), capture() as failed:
        torch.ones(2) @ torch.ones(3)
    assert compare(whole, failed).stopped.startswith("B ends where matmul.0.forward raised RuntimeError")
    assert compare(failed, failed).stopped is None
