"""The code that reads an accelerator's tensors. What needs no streams runs on a CPU too."""

import dataclasses
import gc
import threading

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from opscope.hooks import Trace, capture, wrap_primitive
from opscope.hooks.adapters.torch.capture.reader import TorchReader
from opscope.hooks.adapters.torch.device import async_read, checked_read, cuda_summary, op_summary
from opscope.hooks.adapters.torch.tensors import TorchTensors
from opscope.hooks.tensors.summary import Summary, summarize

TENSORS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.t(),
    "scalar": lambda x: x[0, 0],
    "empty": lambda x: x[:0],
    "sliced": lambda x: x.bfloat16()[3:, 1:8],
    "permuted": lambda x: x.half().view(10, 30, 7, 43).permute(2, 0, 3, 1),
    "expanded": lambda x: x[:, :1].expand(5, 300, 40),
    "subnormal": lambda x: (x * 1e-6).half(),
    "bool": lambda x: x > 0,
    "int8": lambda x: (x * 20).char(),
    "uint8": lambda x: (x * 20).abs().byte(),
    "int16": lambda x: (x * 2000).short(),
    "int32": lambda x: (x * 1e8).int(),
    "int64": lambda x: (x * 1e15).long(),
    "float8": lambda x: x.to(torch.float8_e4m3fn),
    "float64": lambda x: x.double() * 1e200,
    "huge": lambda x: x * 1e30,
    "tiny": lambda x: x * 1e-30,
    "partly finite": lambda x: x.log() / (x < 2),
    "never finite": lambda x: x[0] / 0,
    "complex": lambda x: torch.complex(x, x + 1).conj(),
    "negated": lambda x: torch._neg_view(x),
}


@pytest.fixture(autouse=True)
def unchecked():
    """Each test starts with no verdict on any device."""
    yield
    checked_read._copies.cache_clear()
    checked_read._summaries.cache_clear()


@pytest.fixture
def disguised(monkeypatch):
    """Tensors on the host are taken for an accelerator's."""
    locate, describe = TorchReader.locate, TorchTensors.describe

    def elsewhere(self, tensor):
        place = locate(self, tensor)
        return place and (*place[:2], "elsewhere:0", place[3])

    def described_elsewhere(self, tensor):
        return dataclasses.replace(describe(self, tensor), device="elsewhere:0")

    monkeypatch.setattr(TorchTensors, "describe", described_elsewhere)
    monkeypatch.setattr(TorchReader, "locate", elsewhere)


@pytest.fixture
def device(each_device, request):
    if each_device == "cpu":
        request.getfixturevalue("disguised")
    return each_device


def entry_of(tensor):
    with capture(tensors=True) as trace:
        tensor.detach()
    return trace[0].inputs[0]


def assert_alike(summary, expected):
    assert_allclose(summary[:6], expected[:6], rtol=1e-5)
    assert_allclose(summary.sketch, expected.sketch, atol=1e-5 * expected.norm)


def sample():
    return torch.randn(300, 301, generator=torch.Generator().manual_seed(0)) + 0.5


def moved(tensor, device):
    """With its strides and its offset."""
    storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).to(device, copy=True)
    there = storage.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return there.conj() if tensor.is_conj() else torch._neg_view(there) if tensor.is_neg() else there


def keep_busy():
    if torch.cuda.is_available():
        torch.cuda._sleep(200_000_000)


@pytest.mark.parametrize("make", TENSORS.values(), ids=TENSORS)
def test_pytorchs_own_ops_give_the_summary_that_the_host_does(each_device, make, monkeypatch):
    monkeypatch.setattr(op_summary, "_CHUNK", 2 * op_summary.BLOCK)
    tensor = make(sample())
    expected, there = entry_of(tensor), moved(tensor, each_device)
    summary, copy = checked_read.summarize(there, None), checked_read.copy_to_host(there)
    there.untyped_storage().fill_(0)
    assert_alike(Summary.unpacked(summary()), expected.summary)
    assert copy().tobytes() == expected.stored_value().read().tobytes()


def test_values_on_their_way_take_bounded_memory_and_are_stored_once(device, monkeypatch, tmp_path):
    monkeypatch.setattr("opscope.hooks.recording.pending_copies._MOST_BYTES", 8 << 20)
    x = torch.rand(1 << 20, device=device)
    with capture(tensors=True) as trace:
        keep_busy()
        for _ in range(20):
            x.clone()
        entries = [entry for record in trace for entry in (*record.inputs, *record.outputs)]
        assert sum(entry.value_is_pending for entry in entries) <= 2
    assert len({id(entry.stored_value()) for entry in entries}) == 1
    with capture(tensors=True, path=tmp_path / "trace"):
        for _ in range(20):
            x.clone()
    assert (tmp_path / "trace").stat().st_size < 5 << 20
    assert_array_equal(Trace.load(tmp_path / "trace")[-1].outputs[0].value, x.cpu())


@pytest.mark.parametrize("returns", [False, True])
def test_a_write_through_a_raw_pointer_is_seen(device, returns):
    def kernel(x, out):
        keep_busy()
        torch.mul(x, 2, out=out.data)
        return out if returns else None

    x, out = torch.ones(4, device=device), torch.zeros(4, device=device)
    with capture() as trace:
        wrap_primitive(kernel, "Double")(x, out)
    assert {position: entry.max for position, entry in trace[0].changed.items()} == {1: 2}


def test_a_step_on_a_device_has_the_entries_of_one_on_the_host(device, tmp_path):
    x = torch.arange(12.0).view(3, 4).to(device).requires_grad_()
    with capture(tensors=True, path=tmp_path / "trace") as trace:
        (x.view(4, 3).t()[1:] * 2).sum().backward()
    values = [(record.outputs or record.grad_inputs)[0].value for record in trace]
    assert_array_equal(values[3], np.arange(12).reshape(4, 3).T[1:] * 2)
    assert_array_equal(values[-1], x.grad.cpu())
    for record in trace:
        for entry in (*record.inputs, *record.outputs, *record.grad_outputs, *record.grad_inputs):
            assert_alike(entry.summary, summarize(entry.value))
    assert trace.header["device"] != "cpu"


def test_what_a_failed_device_never_sent_is_not_read_and_the_rest_is_kept(disguised, monkeypatch, tmp_path):
    def fail():
        raise RuntimeError("device-side assert triggered")

    with capture(tensors=True, path=tmp_path / "trace") as trace:
        x = torch.ones(3)
        monkeypatch.setattr(async_read, "_stream_waiter", lambda _: fail)
        x + 1
    before, after = (record.outputs[0] for record in trace)
    assert (before.max, before.value.tolist(), after.summary, after.value) == (1, [1, 1, 1], None, None)
    assert not trace.cut


def missing(*_):
    raise NotImplementedError("this kernel is not written yet")


@pytest.mark.parametrize(
    ("op", "kernel"),
    [
        ("nan_to_num", lambda real: missing),
        ("amax", lambda real: lambda x: real(x) * 0.5),
        ("isinf", lambda real: lambda x: x != x),
        ("amin", lambda real: lambda x: real(x) - (len(x) == 77)),
    ],
    ids=["missing", "wrong", "wrong on special values", "wrong at one size"],
)
def test_a_device_with_a_bad_op_does_not_summarise_itself(disguised, monkeypatch, op, kernel):
    x = torch.randn(77)
    x[3] = torch.inf
    with monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, op, kernel(getattr(torch.Tensor, op)))
        with capture() as trace:
            x.detach()
    assert trace[0].inputs[0].summary == summarize(x.numpy())


def test_a_copy_that_does_not_block_is_not_used_if_it_is_wrong(disguised, monkeypatch, caplog):
    send = async_read.send
    monkeypatch.setattr(async_read, "send", lambda tensor: send(torch.zeros_like(tensor)))
    assert entry_of(torch.arange(5.0)).value.tolist() == [0, 1, 2, 3, 4]
    assert "asynchronous copies of cpu differ from the host's" in caplog.text


@pytest.mark.gpu
class TestOnCuda:
    @pytest.mark.parametrize("make", TENSORS.values(), ids=TENSORS)
    def test_an_entry_is_as_on_the_host(self, make):
        assert cuda_summary.card(0)
        tensor = make(sample())
        expected, entry = entry_of(tensor), entry_of(moved(tensor, "cuda"))
        assert_alike(entry.summary, expected.summary)
        assert (entry.device, entry.strides, entry.content_id) == (
            "cuda:0",
            expected.strides,
            expected.content_id,
        )

    def test_a_tensor_of_more_blocks_than_weights_has_one_summary_every_time(self):
        tensor = torch.randn(4100 * op_summary.BLOCK + 7, device="cuda", dtype=torch.bfloat16) + 1
        with capture() as trace:
            tensor.detach().detach().cpu()
        *on_the_card, on_the_host = [entry.summary for r in trace for entry in (*r.inputs, *r.outputs)]
        assert len(set(on_the_card)) == 1
        assert_alike(on_the_card[0], on_the_host)

    def test_summaries_outlast_their_slots(self):
        x = torch.zeros(3, device="cuda")
        with capture() as trace:
            for _ in range(cuda_summary._SLOTS):
                x = x + 1
        assert [record.outputs[0].max for record in trace] == list(range(1, cuda_summary._SLOTS + 1))

    @pytest.mark.parametrize("tensors", [False, True])
    def test_the_host_never_waits_for_the_device_during_a_step(self, tensors):
        model, x = torch.nn.Linear(8, 8).cuda(), torch.ones(4, 8, device="cuda")
        for _ in range(2):  # The first time, kernels are loaded and buffers pinned.
            model.zero_grad()
            with capture(tensors=tensors) as trace:
                torch.cuda._sleep(2_000_000_000)
                slept = torch.cuda.current_stream().record_event()
                model(x).relu().sum().backward()
                ran_ahead = not slept.query()
            torch.cuda.synchronize()
        assert ran_ahead
        entry = trace["linear.0.backward"].grad_inputs[1]
        assert entry.norm == pytest.approx(model.weight.grad.norm().item())
        assert not tensors or np.array_equal(entry.value, model.weight.grad.cpu())
        assert trace.header["device"] == "cuda:0"

    def test_each_stream_is_read_in_its_own_order(self):
        streams = [torch.cuda.Stream() for _ in range(3)]
        with capture(tensors=True, ops="mul") as trace:
            for number, stream in enumerate(streams):
                with torch.cuda.stream(stream):
                    keep_busy()
                    (torch.ones(1 << 20, device="cuda", requires_grad=True) * number).sum().backward()
        entries = [(record.outputs or record.grad_inputs)[0] for record in trace]
        assert [(entry.mean, entry.value.mean()) for entry in entries] == [(n, n) for n in (0, 0, 1, 1, 2, 2)]

    def test_a_cuda_graph_is_built_as_if_there_were_no_capture(self, tmp_path):
        x, graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
        with capture(tensors=True, path=tmp_path / "trace") as trace:
            x.add_(1)
            with torch.cuda.graph(graph):
                y = x * 3
                threading.Event().wait(0.2)  # Long enough for the trace's own thread to write meanwhile.
            graph.replay()
            y.sum()
        assert [record.outputs[0].max for record in trace if record.op in ("add_", "mul", "sum")] == [
            2,
            None,
            24,
        ]
        assert ["CUDA graph" in note for note in trace.notes] == [True, True]

    def test_a_copy_to_the_host_that_does_not_block_is_read_once_it_is_there(self):
        x, pinned = torch.full((1000,), 7.0, device="cuda"), torch.zeros(1000).pin_memory()
        with capture() as trace:
            keep_busy()
            x.to("cpu", non_blocking=True)
            keep_busy()
            pinned.copy_(x, True)
        assert [record.outputs[0].min for record in trace] == [7, 7]

    def test_capture_changes_neither_results_nor_the_devices_peak_memory(self):
        def step():
            gc.collect()
            torch.manual_seed(0)
            torch.cuda.reset_peak_memory_stats()
            layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).cuda()
            with torch.autocast("cuda", torch.bfloat16):
                loss = layer(torch.randn(2, 16, 64, device="cuda")).pow(3).mean()
            loss.backward()
            return loss.item(), layer.linear1.weight.grad.tolist(), torch.cuda.max_memory_allocated()

        step()
        plain = step()
        with capture() as trace:
            captured = step()
        assert captured[:2] == plain[:2]
        assert captured[2] < 1.01 * plain[2]
        assert trace["linear.0.backward"].grad_inputs[1].norm > 0
