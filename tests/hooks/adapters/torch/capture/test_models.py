"""Module paths, steps and filters, and what a capture can't see."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from opscope.hooks import Trace, capture, wrap_primitive


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        act = nn.Tanh()
        self.first = nn.Sequential(nn.Linear(2, 2), act)
        self.second = nn.Sequential(nn.Linear(2, 2), act)

    def forward(self, x):
        hidden = self.first(self.first(x))
        return {"hidden": hidden, "more": {"out": nn.Softplus()(self.second(hidden))}}

    def generate(self, x):
        return self.second(x)


def places(trace, phase="forward"):
    return [(record.op, record.module) for record in trace if record.phase == phase]


def train(times, optimizer_of=lambda parameters: torch.optim.SGD(parameters, 0.1), **filters):
    model, x = Model(), torch.ones(2)
    optimizer = optimizer_of(model.parameters())
    with capture(**filters) as trace:
        for _ in range(times):
            model(x)["more"]["out"].sum().backward()
            optimizer.step()
    return trace


def test_modules_that_are_called_twice_shared_or_made_on_the_spot_have_the_right_path():
    first = [("linear", "first.0"), ("tanh", "first.1")]
    expected = [*first, *first, ("linear", "second.0"), ("tanh", "second.1"), ("softplus", "")]
    trace = train(1, ops=["linear", "tanh", "softplus"])
    assert places(trace) == expected == places(trace, "backward")[::-1]


def test_a_path_starts_at_the_model_whose_method_was_called():
    model, x = Model(), torch.ones(2)
    with capture() as trace:
        model.generate(x)
    assert places(trace) == [("linear", "second.0"), ("tanh", "second.1")]


def test_a_module_record_has_the_tensors_of_a_dict_output():
    model, x = Model(), torch.ones(2, requires_grad=True)
    with capture(level="module", tensors=True) as trace:
        result = model(x)
        (result["more"]["out"] * 3).sum().backward()
    forward, backward = trace["Model.0.forward"], trace["Model.0.backward"]
    assert [entry.value.tolist() for entry in forward.outputs] == [
        result["hidden"].tolist(),
        result["more"]["out"].tolist(),
    ]
    assert [entry and entry.value.tolist() for entry in backward.grad_outputs] == [None, [3, 3]]
    assert backward.grad_inputs[0].value.tolist() == x.grad.tolist()
    assert {record.kind for record in trace} == {"module"}


def test_names_do_not_depend_on_the_filters():
    trace = train(1, modules="sec*", ops="lin*", phases="backward")
    assert [(record.name, record.module) for record in trace] == [("linear.2.backward", "second.0")]


def test_each_step_counts_its_calls_from_0():
    trace = train(4, steps=[0, 2, 7], ops="sum", phases="forward")
    assert [(record.step, record.name) for record in trace] == [(0, "sum.0.forward"), (2, "sum.0.forward")]
    assert trace["sum.0.forward", 2] is trace[1]
    assert trace.notes == ["the run ended in step 4, before step 7"]


def test_an_optimizer_that_wraps_another_is_one_step():
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, parameters):
            self.inner = torch.optim.SGD(parameters, 0.1)
            super().__init__(self.inner.param_groups, {})

        def step(self):
            self.inner.step()

    assert [record.step for record in train(2, Wrapper, ops="sum", phases="forward")] == [0, 1]


def test_nothing_is_intercepted_while_paused_or_filtered_out():
    plain = nn.Module._call_impl

    def is_intercepted():
        return nn.Module._call_impl is not plain or torch.overrides.has_torch_function((torch.ones(1),))

    with capture(steps=1) as trace:
        seen = [is_intercepted()]
        for switch in (trace.step, trace.pause, trace.resume, trace.step):
            switch()
            seen.append(is_intercepted())
    assert seen == [False, True, False, True, False]


def test_capture_can_be_switched_inside_the_users_own_mode():
    with capture() as trace:
        with torch.device("meta"):
            trace.pause()
            assert torch.ones(1).is_meta
        with torch.overrides.BaseTorchFunctionMode():
            trace.resume()
        torch.zeros(1)
    assert places(trace) == [("zeros", "")]
    assert not torch.overrides.has_torch_function((torch.ones(1),))


def test_loss_gradients_state_and_random_numbers_are_bit_identical():
    torch.manual_seed(0)
    start = nn.Sequential(
        *(nn.Conv1d(3, 4, 2), nn.BatchNorm1d(4), nn.ReLU(inplace=True)),
        nn.TransformerEncoderLayer(4, 2, 8, dropout=0.3, batch_first=True),
    )

    def run():
        torch.manual_seed(1)
        model = copy.deepcopy(start)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for autocast in (False, True):
            with torch.autocast("cpu", enabled=autocast):
                loss = model(torch.randn(2, 3, 5)).prod(-1).mean()
            loss.backward()
            optimizer.step()
        gradients = [each.grad for each in model.parameters()]
        return [loss, *gradients, *model.state_dict().values(), torch.get_rng_state()]

    with capture(tensors=True) as trace:
        captured = run()
    assert all(map(torch.equal, captured, run()))
    assert trace.notes == []


def test_the_trace_says_when_capture_turned_a_fast_path_off():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    with capture() as trace, torch.no_grad():
        model(torch.ones(1, 2, 4))
    assert ["fused inference path" in note for note in trace.notes] == [True]


def test_a_compiled_region_runs_as_without_capture_and_is_one_record():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model, x = torch.compile(Model(), backend=backend, fullgraph=False), torch.ones(2)
    plain, compiled = model(x)["hidden"], len(graphs)
    with capture() as trace:
        captured = model(x.abs())["hidden"]
        captured.sum().backward()
    assert torch.equal(captured, plain)
    assert len(graphs) == compiled > 0
    assert [record.op for record in trace] == ["abs", "compiled", "sum", "sum", "compiled"]
    assert trace.notes == []


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_noted():
    x = torch.ones(2)
    with capture() as trace:
        assert torch.jit.trace(lambda x: x * 2, x)(x).tolist() == [2, 2]
    assert "ops inside TorchScript are not seen" in trace.notes


def test_work_on_other_threads_is_noted_and_not_recorded():
    x = torch.ones(2)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with capture() as pooled:
            pool.submit(torch.exp, x).result()
    with capture() as started:
        thread = threading.Thread(target=wrap_primitive(torch.exp), args=(x,))
        thread.start()
        thread.join()
    for trace in (pooled, started):
        assert len(trace) == 0
        assert ["other threads" in note for note in trace.notes] == [True]


def test_two_threads_capture_side_by_side():
    both_inside = threading.Barrier(2)

    def run(layer):
        x = torch.ones(1)
        with capture() as trace:
            both_inside.wait()
            nn.Sequential(layer)(x)
            both_inside.wait()
        return places(trace)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, [nn.Tanh(), nn.ReLU()])) == [[("tanh", "0")], [("relu", "0")]]


@pytest.mark.filterwarnings("ignore")
def test_a_data_loaders_processes_do_not_write_to_the_trace(tmp_path):
    loader = DataLoader(list(torch.ones(4, 2)), batch_size=2, num_workers=1, multiprocessing_context="fork")
    with capture(path=tmp_path / "trace", tensors=True, ops=["stack", "sum"]):
        for batch in loader:
            batch.sum()
    trace = Trace.load(tmp_path / "trace")
    assert (places(trace), trace.cut, trace.notes) == ([("sum", "")] * 2, False, [])


def test_a_lazy_module_can_be_cast_and_called():
    with capture() as trace:
        nn.LazyLinear(2).double()(torch.ones(3, dtype=torch.float64))
    assert [entry.shape for entry in trace["linear.0.forward"].inputs] == [(3,), (2, 3), (2,)]


def test_a_checkpointed_function_is_recomputed_as_part_of_its_module():
    class Block(nn.Module):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=True)

    with capture(ops="sin") as trace:
        nn.Sequential(Block())(torch.ones(1, requires_grad=True)).backward()
    assert [record.module for record in trace] == ["0"] * 3


def test_tensors_can_be_swapped():
    with capture():
        ones, zeros = torch.ones(1), torch.zeros(1)
        torch.utils.swap_tensors(ones, zeros)
    assert (ones.item(), zeros.item()) == (0, 1)
