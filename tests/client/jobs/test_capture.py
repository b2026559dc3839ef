import os
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opscope.client import Client, LocalCluster, NoSuchDevice, RemoteError, WorkerCrashed
from opscope.hooks import Trace, wrap_primitive

add = wrap_primitive(np.add)


def count_up(times, size=1):
    x = np.zeros(size)
    for _ in range(times):
        x = add(x, 1)
    return x[0]


def test_a_training_step_comes_back_with_the_gradients_of_a_plain_run(client):
    torch = pytest.importorskip("torch")  # Not at the top, where each worker below would import it too.

    def step(model, x):
        loss = model(x).square().sum()
        loss.backward()
        return loss

    model, x = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.GELU()), torch.randn(4, 3)
    trace = client.capture(step, args=(model, x), tensors=True)
    assert trace.value == step(model, x)
    record = trace["linear.0.backward"]
    assert record.grad_inputs[1].value.tolist() == model[0].weight.grad.tolist()
    assert (record.module, record.line) == ("0", step.__code__.co_firstlineno + 1)
    assert os.path.basename(record.file) == "test_capture.py"
    assert trace.header["device"] in ("cpu:0", "cpu:1")
    assert trace.header["versions"]["torch"] == torch.__version__


def test_records_reach_the_file_while_the_job_runs(client, tmp_path):
    path, gate = tmp_path / "trace", tmp_path / "gate"
    os.mkfifo(gate)
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(client.capture, lambda: (count_up(100), gate.read_text())[1], path=path)
        with open(gate, "w") as opened:
            while not (path.exists() and path.stat().st_size and len(Trace.load(path)) == 100):
                time.sleep(0.01)
            assert Trace.load(path).cut
            opened.write("go")
        assert (done.result().value, done.result().cut) == ("go", False)


def test_neither_side_holds_the_tensors_that_pass_through(client):
    def measured():
        tracemalloc.start()
        count_up(100, size=1 << 17)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    tracemalloc.start()
    trace = client.capture(measured, tensors=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert trace[-1].outputs[0].value.tolist() == [100] * (1 << 17)
    assert max(peak, trace.value) < 20 << 20


def test_an_error_has_the_records_so_far_and_the_failing_call(client):
    with pytest.raises(RemoteError, match="broadcast") as raised:
        client.capture(lambda: add(count_up(3) + np.ones(2), np.ones(3)))
    trace = raised.value.trace
    assert (len(trace), trace.cut) == (4, False)
    assert [entry.shape for entry in trace[-1].inputs] == [(2,), (3,)]
    assert trace[-1].error.startswith("ValueError")


def test_a_crash_leaves_the_records_that_had_been_streamed(tmp_path):
    path = tmp_path / "trace"

    def crash():
        count_up(3)
        while not (path.exists() and path.stat().st_size and len(Trace.load(path)) == 3):
            time.sleep(0.01)
        os._exit(7)

    with LocalCluster("cpu:0") as cluster, Client(cluster.address) as client:
        with pytest.raises(WorkerCrashed) as raised:
            client.capture(crash, path=path)
        assert (raised.value.trace.cut, raised.value.trace[-1].outputs[0].max) == (True, 3)

        def crash_once():
            count_up(2)
            if not (tmp_path / "crashed").exists():
                (tmp_path / "crashed").touch()
                os._exit(7)

        retried = client.options(retries=1).capture(crash_once, path=path)
        assert ([record.number for record in retried], retried.cut) == ([0, 1], False)


def test_a_request_that_never_runs_leaves_an_earlier_trace_alone(client, tmp_path):
    client.capture(count_up, args=(2,), path=tmp_path / "trace")
    with pytest.raises(NoSuchDevice):
        client.options(device="cuda").capture(count_up, args=(1,), path=tmp_path / "trace")
    assert len(Trace.load(tmp_path / "trace")) == 2


def test_a_path_that_cannot_be_written_is_refused_before_the_job_runs(client, tmp_path):
    with pytest.raises(FileNotFoundError):
        client.capture((tmp_path / "ran").touch, path=tmp_path / "missing" / "trace")
    assert not (tmp_path / "ran").exists()
