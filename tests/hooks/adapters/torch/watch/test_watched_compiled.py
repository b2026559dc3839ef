"""A watch of compiled code names the op, and changes nothing of what is compiled."""

import copy
from functools import partial

import pytest
import torch

from opscope.client import watch

pytestmark = pytest.mark.slow


def whole_model(model, compile):
    return compile(model), None


def in_place(model, compile):
    model.compile(backend=compile.keywords["backend"])
    return model, None


def one_part(model, compile):
    model.gate = compile(model.gate)
    return model, None


def loss_function(model, compile):
    compiled = compile(lambda x, shift: model(x, shift).square().mean())
    return model, lambda _, fault: compiled(torch.randn(6, 4), torch.tensor(-1.0 if fault else 2.0))


@pytest.fixture
def compile():
    from torch._dynamo.backends.registry import lookup_backend

    def backend(graph, inputs):
        compile.graphs.append([node.name for node in graph.graph.nodes])
        return lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compile = partial(torch.compile, backend=backend)
    compile.graphs = []
    yield compile
    torch.compiler.reset()


@pytest.mark.parametrize("way", [whole_model, in_place, one_part, loss_function])
def test_a_nan_in_compiled_code_is_named_and_the_run_is_unchanged(runs, place, compile, way):
    def run():
        model, loss_of = way(runs.made(), compile)
        optimizer = runs.train(model, "module", loss_of=loss_of or runs.loss_of)
        graphs, compile.graphs = compile.graphs, []
        return runs.state_of(model, optimizer), graphs

    with watch(keep_going=True) as report:
        watched = run()
    assert place(report) == ("nonfinite", "log", "forward", runs.BAD_STEP, runs.line_of("module"))
    assert report.findings[0].module == "gate" and "step_3.py" in str(report)
    assert report.norms["modules"].keys() == {"first", "norm", "last"}
    torch.compiler.reset()
    assert watched == run()


def test_a_step_that_is_compiled_whole_stops_before_its_update(runs, place, compile):
    model = runs.made()
    optimizer = torch.optim.Adam(model.parameters())

    @compile
    def step(x, shift):
        optimizer.zero_grad()
        model(x, shift).mean().backward()
        optimizer.step()

    step(torch.randn(6, 4), torch.tensor(2.0))
    with watch(repro=None) as report:
        for shift in (2.0, 2.0, -1.0, 2.0):
            step(torch.randn(6, 4), torch.tensor(shift))
    assert place(report) == ("nonfinite", "log", "forward", 2, runs.line_of("module"))
    assert all(each.isfinite().all() for each in model.parameters())


def test_an_audit_of_compiled_code_leaves_the_run_as_it_was(runs):
    def run():
        torch.compiler.reset()
        model = torch.compile(runs.made(), backend="aot_eager")
        return runs.state_of(model, runs.train(model, steps=3))

    with watch(every=2) as report:
        watched = run()
    assert watched == run() and report.complete and not report.findings, report


def test_a_nan_that_only_the_compiled_code_makes_is_blamed_on_that(runs):
    def miscompiling(graph, inputs):
        graph = copy.deepcopy(graph)
        for node in graph.graph.find_nodes(op="call_function", target=torch.sqrt):
            node.target = torch.log
        graph.recompile()
        return graph

    optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 2, bias=False)).parameters(), lr=0)
    compiled = torch.compile(lambda x: (model(x) * torch.sqrt(x)).sum(), backend=miscompiling)
    with watch(repro=None) as report:
        for value in (1.0, 0.0):
            compiled(torch.full((2,), value)).backward()
            optimizer.step()
    first = report.findings[0]
    assert (first.kind, first.op, first.step) == ("wrong", "sqrt", 1), report
