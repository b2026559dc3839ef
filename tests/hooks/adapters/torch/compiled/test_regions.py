"""Every way of calling compiled code is judged, and is left as it is. These backends generate no code."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from opscope.client import audit
from opscope.hooks import capture

pytestmark = pytest.mark.slow


def compiled(function, **options):
    return torch.compile(function, backend="aot_eager", **options)


def regions(report):
    return [
        row.verdict.record for row in report._rows() if row.verdict.op == "compiled" and row.state == "fine"
    ]


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(n for n, line in enumerate(lines) if text in line)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 8)

    def forward(self, x):
        hidden = self.norm(self.up(x))
        hidden = torch.tanh(hidden)
        return x + self.down(hidden)


def model():
    return nn.Sequential(Block(), Block())


def train(net, x=None):
    net(torch.randn(6, 8) if x is None else x).square().mean().backward()


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def in_place():
    net = model()
    net.compile(backend="aot_eager")
    train(net)


def breaks():
    def function(x):
        y = x.sin()
        if y.sum().item() > -100:
            y = y * 2
        torch._dynamo.graph_break()
        return y.cos()

    compiled(function)(leaf(4)).sum().backward()


def many_sizes():
    function = compiled(lambda x, scale: (x.view(x.shape[0], -1, 2) * scale).softmax(0))
    for rows, scale in ((2, 0.5), (3, 0.25), (7, 2.0)):
        function(leaf(rows, 4), scale).square().sum().backward()


def checkpoint_inside():
    net = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), nn.GELU())
    train(compiled(lambda x: checkpoint(net, x, use_reentrant=False)), leaf(6, 8))


def checkpoint_outside():
    net = compiled(nn.Sequential(nn.Linear(8, 8), nn.GELU()))
    train(lambda x: checkpoint(net, x, use_reentrant=False), leaf(6, 8))


def autocast_outside():
    net = compiled(Block())
    with torch.autocast("cpu"):
        loss = net(torch.randn(6, 8)).float().square().mean()
    loss.backward()


def autocast_inside():
    net = Block()

    def function(x):
        with torch.autocast("cpu"):
            y = net(x)
        with torch.no_grad():
            z = y.float().exp()
        return y * z

    train(compiled(function))


def dropouts():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, batch_first=True)
    train(compiled(lambda x: layer(x) + torch.rand_like(x) + torch.randn(8)), torch.randn(2, 5, 8))


def autograd_function():
    train(compiled(lambda x: Square.apply(x.sin()).cos()), leaf(5))


def gradient_hook():
    def function(x):
        y = x * 2
        y.register_hook(lambda gradient: gradient * 3)
        return y.sin() + y

    train(compiled(function), leaf(5))


def flat_attention():
    """Its scores are all near 0, so only the rounding of its weights moves the gradient of the values."""
    query, key, value = ((torch.randn(2, 4, 40, 16) / 10).bfloat16().requires_grad_() for _ in range(3))
    result = compiled(lambda *each: F.scaled_dot_product_attention(*each, is_causal=True))(query, key, value)
    result.backward(torch.randn_like(result))


def backward_inside():
    net = Block()
    compiled(lambda x: train(net, x))(torch.randn(6, 8))


def views_and_writes():
    def function(x, total):
        total.add_(x.detach().sum(0))
        y = x * 2
        y[0] = 1
        return y[1:], y.t(), x[0], *y.max(1)

    outputs = compiled(function)(leaf(3, 4), torch.zeros(4))
    sum(output.sum() for output in outputs[:4]).backward()


def written_activation():
    hidden = leaf(3, 4) * 2
    compiled(lambda x: x.relu_().sin())(hidden).sum().backward()


def branches():
    function = compiled(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    function(leaf(4)).sum().backward()


def function_transform():
    compiled(torch.func.vmap(torch.func.grad(lambda x: x.sin().sum())))(torch.randn(3, 4))


def inference():
    net = compiled(model().eval())
    with torch.inference_mode():
        net(torch.randn(6, 8))


def of_their_dtype():
    def function(x):
        bits = x.view(torch.int32) >> 23
        return bits, (x > 0.1).sum(), (1 / x).nan_to_num(), F.rms_norm(x / 1e4, [4]), x.bfloat16().float() - x

    compiled(function)(torch.tensor([0.1, 0.0, 3.3, -7.0]))


def decompositions():
    compiled(lambda x: (*torch.linalg.svd(x), *torch.linalg.qr(x), x.round().topk(2).indices))(
        torch.randn(5, 5)
    )


PROGRAMS = [
    *(in_place, breaks, many_sizes, checkpoint_inside, checkpoint_outside, autocast_outside, autocast_inside),
    *(dropouts, backward_inside, views_and_writes, written_activation, branches, autograd_function),
    *(gradient_hook, flat_attention),
]
FORWARD_ONLY = [function_transform, inference, of_their_dtype, decompositions]


@pytest.mark.parametrize("program", PROGRAMS + FORWARD_ONLY)
def test_a_correct_program_is_judged_whole_and_is_clean(audited, program):
    report = audited(program)
    assert not [finding for finding in report.findings if finding.kind == "wrong"], report
    assert report.complete, (report, report.unchecked)
    assert "compiled.0.forward" in regions(report)
    assert program in FORWARD_ONLY or any(name.endswith("backward") for name in regions(report))


def test_the_compiled_code_its_results_and_the_random_state_are_those_of_a_plain_run():
    def run():
        torch.compiler.reset()
        torch.manual_seed(0)
        graphs, net = [], nn.Sequential(Block(), nn.Dropout(0.5))

        def backend(graph, inputs):
            graphs.append(graph.code)
            return graph.forward

        optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
        step, fast = torch.compile(optimizer.step, backend=backend), torch.compile(net, backend=backend)
        for _ in range(2):
            train(fast)
            step()
        return [code for code in graphs if "like_" not in code], [
            *net.state_dict().values(),
            torch.get_rng_state(),
        ]

    graphs, state = run()
    with audit() as report:
        audited_graphs, audited_state = run()
    assert report.complete and not report.findings, report
    assert audited_graphs == graphs
    assert all(map(torch.equal, audited_state, state))


def test_a_compiled_optimizer_is_judged_and_ends_a_step(audited, bent):
    def program(backend):
        net = nn.Linear(8, 8)
        step = torch.compile(torch.optim.Adam(net.parameters(), foreach=True).step, backend=backend)
        for _ in range(3):
            train(net)
            step()

    report = audited(lambda: program("aot_eager"), steps=[2])
    assert report.complete and not report.findings, report
    assert regions(report) == ["compiled.0.forward"]

    torch.compiler.reset()
    doubled = bent(torch._foreach_sqrt, lambda roots: [root * 2 for root in roots])
    [finding] = audited(lambda: program(doubled)).findings
    assert (finding.op, finding.lines) == ("_foreach_sqrt", (line_of(program, " step()"),))


def test_code_that_was_compiled_before_the_audit_is_judged_and_not_compiled_again(audited):
    function = compiled(lambda channel: torch.linalg.pinv(channel).abs())
    function(torch.randn(5, 3))
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(2):
            report = audited(lambda: function(torch.randn(5, 3)))
            assert report.complete and regions(report) == ["compiled.0.forward"], report


def test_a_graph_that_an_unknown_backend_had_before_the_audit_is_not_vouched_for(audited, bent):
    function = torch.compile(lambda x: torch.tanh(x), backend=bent(torch.tanh))
    function(torch.randn(4))
    report = audited(lambda: function(torch.randn(4)))
    assert not report.complete and "torch.compiler.reset()" in repr(report)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_fault_is_traced_to_its_line_and_module_once(audited, bent, dtype):
    def program():
        net = torch.compile(model().to(dtype), backend=bent(torch.tanh))
        for _ in range(2):
            train(net, torch.randn(64, 8, dtype=dtype))

    [finding] = [finding for finding in audited(program).findings if finding.kind == "wrong"]
    line = line_of(Block, "torch.tanh")
    assert (finding.op, finding.phase, finding.module, finding.module_type) == (
        "tanh",
        "forward",
        "0",
        "Block",
    )
    assert (finding.file, finding.line, finding.lines, finding.stage) == (__file__, line, (line,), None)
    assert f"torch.compiler.disable on line {line}" in finding.remedies


def test_one_graph_that_serves_several_modules_names_the_one_that_was_called(audited, bent):
    def program():
        net, backend = (
            model(),
            bent(torch.tanh),
        )
        for block in net:
            block.compile(backend=backend)
        train(net)

    [finding] = audited(program).findings
    assert [finding.module, *(each.module for each in finding.repeats)][:2] == ["0", "1"]


def test_a_fault_in_the_backward_pass_alone_is_found_there(audited, bent):
    backend = bent(torch.tanh, lambda y: y.detach() + (y - y.detach()) * 1.01)
    [finding] = audited(lambda: train(torch.compile(Block(), backend=backend))).findings
    assert (finding.op, finding.phase, finding.lines) == ("tanh", "backward", (line_of(Block, "torch.tanh"),))


@pytest.mark.parametrize(
    ("target", "wrong", "words"),
    [
        (torch.clone, lambda x: x, "shares memory with input 0"),
        (torch.t, lambda x: x.t().clone(), "shares no memory"),
        (torch.tanh, lambda x: x.tanh().double(), "is torch.float64"),
        (torch.relu_, torch.relu, "input 0"),
        (torch.relu, lambda x: x.relu_().clone(), "input 0 after the call"),
    ],
)
def test_what_results_alias_their_dtypes_and_the_writes_are_checked(audited, target, wrong, words):
    def backend(graph, inputs):
        return lambda x: (wrong(x),)

    [finding] = audited(
        lambda: torch.compile(lambda x: target(x), backend=backend)(torch.randn(4, 5))
    ).findings
    assert finding.kind == "wrong" and words in finding.message


def test_a_finding_names_its_inputs_as_the_program_does(audited, bent):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 4)

        def forward(self, x):
            hidden = x.tanh()
            return torch.mul(hidden, self.fc.bias)

    [finding] = audited(lambda: torch.compile(Scaled(), backend=bent(torch.mul))(torch.randn(3, 4))).findings
    assert finding.input_names == ("hidden", "self.fc.bias")


def test_past_its_budget_the_search_reports_the_region(audited, bent, monkeypatch):
    monkeypatch.setenv("OPSCOPE_SEARCH_SECONDS", "0")
    [finding] = audited(lambda: train(torch.compile(Block(), backend=bent(torch.tanh)))).findings
    assert finding.op == "compiled" and "OPSCOPE_SEARCH_SECONDS" in finding.message
    assert line_of(Block, "torch.tanh") in finding.lines and finding.line in finding.lines


def test_the_models_own_faults_are_named_as_in_eager_code(audited):
    def function(x):
        positions = torch.arange(600).to(torch.bfloat16)
        masked = x.masked_fill(x > 1, -torch.inf)
        return positions, masked, torch.where(x > 0, x.sqrt(), 0)

    def program(function):
        _, masked, roots = function(leaf(32))
        (masked.softmax(0)[0] + roots.sum()).backward()

    def found(function):
        report = audited(lambda: program(function))
        return [(each.kind, each.op, each.phase, each.line) for each in report.findings]

    assert found(compiled(function)) == found(function)
    assert [kind for kind, *_ in found(function)] == ["lossy", "nonfinite"]


@torch.library.custom_op("opscope_test::twice", mutates_args=())
def twice(x: torch.Tensor, factor: float) -> torch.Tensor:
    return torch.from_numpy(x.numpy() * factor)


twice.register_fake(lambda x, factor: torch.empty_like(x))


def test_a_custom_op_inside_a_region_is_judged_by_its_reference(audited):
    def program(factor):
        compiled(lambda x: twice(x.sin(), factor).cos())(torch.randn(8))

    references = {"opscope_test::twice": lambda x, factor: x * 2}
    report = audited(lambda: program(2.0), references=references)
    assert report.complete and not report.findings and regions(report), report
    [finding] = audited(lambda: program(2.1), references=references).findings
    assert (finding.op, finding.line) == ("twice", line_of(program, "twice("))
    report = audited(lambda: program(2.0))
    assert not report.complete and "--reference" in repr(report)


def test_ops_that_dynamo_leaves_out_make_the_report_incomplete_until_they_are_disabled(audited):
    def program(unique):
        compiled(lambda x: unique(x.round()).sin())(torch.randn(8))

    report = audited(lambda: program(torch.unique))
    assert not report.complete and "unique" in repr(report)
    report = audited(lambda: program(torch.compiler.disable(torch.unique)))
    assert report.complete and "unique" in {row.verdict.op for row in report._rows()}, report


def test_a_version_without_the_private_names_gives_an_incomplete_report(audited, monkeypatch):
    from opscope.hooks.adapters.torch.compiled import internals

    monkeypatch.setattr(internals, "missing", lambda *_: ["torch._dynamo.gone"])
    report = audited(lambda: train(compiled(Block())))
    assert not report.complete and "lacks torch._dynamo.gone" in repr(report)


def test_a_filter_keeps_the_regions_that_hold_what_it_names(audited):
    def program():
        compiled(lambda x: x.sin())(compiled(lambda x: x.cos())(torch.randn(4)))

    assert regions(audited(program, ops=["sin"])) == ["compiled.0.forward"]


def test_a_capture_records_a_region_as_one_op_with_its_gradients():
    net, x = Block(), leaf(6, 8)
    with capture(tensors=True) as trace:
        y = compiled(net)(x)
        y.sum().backward()
    assert [record.name for record in trace] == [
        *("compiled.0.forward", "sum.0.forward", "sum.0.backward", "compiled.0.backward")
    ]
    forward, backward = trace[0], trace[-1]
    assert not trace.notes and len(forward.changed) == 3
    assert (forward.outputs[0].value == y.detach().numpy()).all()
    assert any(
        each and each.shape == x.shape and (each.value == x.grad.numpy()).all()
        for each in backward.grad_inputs
    )


def test_a_hand_written_backward_inside_a_region_is_checked_against_its_forward(audited):
    class Halved(Square):
        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0]

    def function(x):
        squares = Halved.apply(x.sin())
        return squares.cos()

    near_the_edge = torch.tensor([1.541, -0.293, -2.179, 0.568, -1.085], requires_grad=True)  # sin is 0.9996.
    [finding] = audited(lambda: train(compiled(function), near_the_edge)).findings
    assert (finding.op, finding.phase) == ("autograd_function", "backward")
    assert finding.line == line_of(function, "Halved")


@pytest.mark.parametrize("as_module", [torch.export.ExportedProgram.module, torch.export.unflatten])
def test_an_exported_program_is_audited_op_by_op_with_its_original_lines(audited, as_module):
    class Positions(nn.Module):
        def forward(self, x):
            with torch.no_grad():
                positions = torch.arange(600).to(torch.bfloat16)
            return x.sum() + positions

    def program():
        exported = torch.export.export(nn.Sequential(Block().eval(), Positions()), (torch.randn(6, 8),))
        as_module(exported)(torch.randn(6, 8))

    report = audited(program)
    [finding] = report.findings
    assert report.complete, (report, report.unchecked)
    assert (finding.kind, finding.module[0], finding.line) == ("lossy", "1", line_of(Positions, "arange"))
    places = {(row.verdict.op, row.verdict.module, row.verdict.line) for row in report._rows()}
    assert ("tanh", "0", line_of(Block, "torch.tanh")) in places
