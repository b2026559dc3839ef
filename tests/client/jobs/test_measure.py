"""`Client.measure` and `opscope measure`. Sleeps give the calls a least time; no test sets a most."""

import json
import time

import numpy as np
import pytest

from opscope.client import Client, LocalCluster, RemoteError, Timing
from opscope.client.jobs.measure import OpTime


def timing_of(samples, **fields):
    usual = {"calls_per_sample": 1, "first_call": 1, "warmups": 4, "clock": "host", "restored": False}
    return Timing(tuple(samples), **{"settled": True, "device": "cpu:0", **usual, **fields})


def test_the_first_call_is_kept_out_of_the_samples(client):
    def compiles_at_first(state=[]):  # noqa: B006
        time.sleep(0.002 if state else 0.5)
        state.append(None)

    timing = client.measure(compiles_at_first, repeats=7)
    assert len(timing.samples) == 7
    assert 0.002 <= timing.median < 0.5 <= timing.first_call
    assert (timing.clock, timing.restored, timing.output) == ("host", False, None)
    assert timing.device in ("cpu:0", "cpu:1")


def test_very_short_calls_are_timed_in_blocks(client):
    assert client.measure("math.sqrt", args=(2.0,), repeats=3).calls_per_sample > 1


@pytest.mark.numpy1
def test_every_repeat_sees_the_inputs_as_they_were_given(client):
    held = np.ones(3)

    def change_held():
        assert held.tolist() == [1, 1, 1]
        held[:] = 0

    def changes_everything(array, nested, *, words):
        assert (array.tolist(), nested["deep"][0].tolist(), words) == ([1, 2], [0], ["b", "a"])
        change_held()
        for changed in (array, nested.pop("deep")[0]):
            changed += 1
        words.sort()
        return array

    args = np.array([1, 2]), {"deep": (np.zeros(1),)}
    timing = client.measure(changes_everything, args, {"words": ["b", "a"]}, repeats=3, output=True)
    assert timing.restored
    assert timing.output.tolist() == [2, 3]


def test_restoring_is_left_out_of_the_time(client):
    def touch(array):
        array[0] += 1

    def copy(array):
        array.copy()

    large = np.zeros(4_000_000)
    touching, copying = (client.measure(function, (large,), repeats=5) for function in (touch, copy))
    assert touching.restored
    assert min(touching.samples) < min(copying.samples) / 5


def test_a_training_step_starts_each_time_from_the_same_weights_statistics_and_gradients(client):
    import torch

    def step(model, x):
        assert x.shape == (4, 3)
        assert (model.weight == 1).all() and (model.running_mean == 0).all() and model.weight.grad is None
        model(x).square().sum().backward()
        model.weight.data.add_(model.weight.grad)
        x.t_()

    assert client.measure(step, args=(torch.nn.BatchNorm1d(3), torch.randn(4, 3)), repeats=3).restored


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_peak_memory_counts_what_is_alive_at_once(client, framework):
    def two_then_one():
        ones = __import__(framework).ones
        held = ones(1 << 20), ones(1 << 20)
        del held
        return ones(1 << 20)

    each = (8 if framework == "numpy" else 4) << 20
    assert client.measure(two_then_one, repeats=1).peak_memory == pytest.approx(2 * each, rel=0.01)


def test_by_op_gives_each_op_its_own_time_forward_and_backward(client):
    import torch

    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            time.sleep(0.05)
            return gradient

    def step(x):
        Slow.apply(x.exp().exp()).sum().backward()

    ops = client.measure(step, args=(torch.ones(4, requires_grad=True),), repeats=1, by_op=True).ops
    assert ops[0][:3] == ("Slow", "backward", 1)
    assert ops[0].seconds >= 0.05
    assert ops[0].file == __file__
    assert {op.phase: op.calls for op in ops if op.op == "exp"} == {"forward": 2, "backward": 2}


def test_an_error_in_the_target_comes_back(client):
    with pytest.raises(RemoteError, match="ZeroDivisionError"):
        client.measure(lambda: 1 / 0)


@pytest.mark.parametrize("wrong", [{"repeats": 0}, {"min_time": float("nan")}, {"repeats": 2, "min_time": 1}])
def test_settings_that_make_no_sense_are_refused(client, wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        client.measure("time.time", **wrong)


def test_only_a_large_spread_gets_a_warning():
    steady, noisy = timing_of([1.0, 1.01, 1.02, 1.03, 9]), timing_of([1, 2, 3, 4, 5])
    assert (steady.median, steady.warnings) == (1.02, [])
    assert (noisy.median, noisy.iqr) == (3, 2)
    assert "warning: the spread is large: the IQR is 67% of the median" in str(noisy)
    assert "still getting faster" in str(timing_of([1], settled=False))


def test_a_timing_prints_names_as_text():
    ops = (OpTime("<script>\x1b[2J", "forward", 2, 0.003, "blocks.0", "/src/model.py", 7),)
    timing = timing_of([0.0025] * 3, peak_memory=3 << 20, ops=ops)
    assert str(timing).splitlines() == [
        "median 2.5 ms, IQR 0 ns on cpu:0",
        "  3 samples on the host's clock, from 2.5 ms to 2.5 ms",
        "  first call 1 s, then 4 to warm up",
        "  peak memory 3.0 MiB",
        "",
        " share  time  calls  op               phase    slowest in",
        "100.0%  3 ms      2  <script>\\x1b[2J  forward  blocks.0 (model.py:7)",
    ]
    assert "<td>&lt;script&gt;\\x1b[2J</td>" in timing._repr_html_()


def test_the_command_prints_a_timing_and_writes_its_samples(cli, shared_cluster, tmp_path):
    (tmp_path / "model.py").write_text(
        "import torch\ndef step(device): torch.ones(9, device=device).cumsum(0)"
    )
    flags = "--by-op", "--repeats", 4, "--json", "timing.json", "--address", shared_cluster.address
    done = cli("measure", "model.py:step", *flags)
    assert done.returncode == 0, done.stderr
    assert "cumsum  forward  model.py:2" in done.stdout
    written = json.loads((tmp_path / "timing.json").read_text())
    assert written["median"] == np.median(written["samples"])
    assert (len(written["samples"]), {op["op"] for op in written["ops"]}) == (4, {"ones", "cumsum"})


@pytest.mark.gpu
def test_a_gpu_is_timed_on_its_own_clock():
    import torch

    with LocalCluster("cuda") as cluster, Client(cluster.address) as client:
        small, large = (client.measure("torch.mm", args=[torch.ones(n, n)] * 2) for n in (512, 4096))
    assert large.clock == "device"
    assert large.median > 20 * small.median
    assert large.peak_memory >= 4 * 4096**2
