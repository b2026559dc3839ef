import pytest
import torch

from opscope.client import audit


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    yield
    torch.compiler.reset()


@pytest.fixture
def audited():
    def run(program, **options):
        with audit(**options) as report:
            program()
        return report

    return run


@pytest.fixture
def bent():
    """`bent(torch.tanh, change)` is a backend that calls `change(result)` after each `torch.tanh`."""

    def make(target, change=lambda result: result * 1.02):
        def bending_backend(graph, inputs):
            for node in graph.graph.find_nodes(op="call_function", target=target):
                node.target = lambda *args, **kwargs: change(target(*args, **kwargs))
            graph.recompile()
            return graph

        return bending_backend

    return make
