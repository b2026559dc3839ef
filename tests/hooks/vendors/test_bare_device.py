"""The main jobs, on a device that an init file registers and that has nothing but kernels."""

import pytest

from opscope.client import Client, LocalCluster, OpscopeError, compare
from opscope.hooks import wrap_primitive


@pytest.fixture(scope="module")
def cluster(devices):
    with LocalCluster("toy:0", init=devices / "toy.py") as cluster:
        yield cluster


@pytest.fixture
def toy(cluster):
    with Client(cluster.address) as client:
        yield client


@pytest.fixture
def step(devices):
    return lambda name: f"{devices / 'steps.py'}:{name}"


@pytest.mark.slow
def test_an_audit_blames_the_faulty_kernels_that_ran_and_no_others(toy, step):
    report = toy.audit(step("faulty"))
    assert [(each.op, each.phase) for each in report.findings] == [("gelu", "forward"), ("silu", "backward")]
    clean = toy.audit(step("sound"))
    assert (clean.findings, clean.complete, clean.device) == ([], True, "toy:0")


def test_with_its_faulty_ops_bypassed_the_loss_and_gradients_are_the_hosts(toy, client, step):
    from torch.testing import assert_close

    expected = client.run(step("loss_and_gradients"))
    got = toy.capture(step("loss_and_gradients"), bypass="gelu,silu").value
    assert_close(got, expected, atol=1e-8, rtol=1e-5)
    with pytest.raises(AssertionError):
        assert_close(toy.capture(step("loss_and_gradients"), bypass="gelu").value, expected)


def test_an_audit_goes_on_past_a_missing_kernel_that_is_bypassed_and_finds_the_next_fault(toy, step):
    report = toy.audit(step("with_a_missing_kernel"), bypass="nan_to_num")
    assert ([each.op for each in report.findings], report.bypassed) == (["amax"], ["nan_to_num"])


def test_an_op_with_dropout_is_judged_on_a_rerun(toy, step):
    report = toy.audit(step("attention"))
    assert (report.findings, report.complete) == ([], True)


@pytest.mark.parametrize("tensors", [False, True])
def test_a_trace_compares_with_the_hosts(toy, client, step, tensors):
    def first_difference(name):
        traces = [each.capture(step(name), tensors=tensors) for each in (client, toy)]
        assert traces[1].header["device"] == "toy:0" and not traces[1].notes
        return [finding.op for finding in compare(*traces).findings][:1]

    assert (first_difference("sound"), first_difference("faulty")) == ([], ["gelu"])


def test_a_write_that_pytorch_does_not_count_is_seen(toy):
    def double(device):
        import torch

        wrap_primitive(lambda x: x.data.mul_(2) is None or None, "Double")(torch.ones(4).to(device))

    assert toy.capture(double)["Double.0.forward"].changed[0].max == 2


def test_a_timing_uses_the_hosts_clock(toy, step):
    timing = toy.measure(step("sound"), repeats=3, by_op=True)
    assert (timing.clock, timing.peak_memory) == ("host", None)
    assert "layer_norm" in {each.op for each in timing.ops}


def test_a_table_runs_on_it(cluster, run_table):
    names = ("torch.tanh", "torch.nn.functional.gelu", "torch.nan_to_num", "numpy.tanh")
    rows = [[name, "((4,33),)", "fp32"] for name in names]
    results = run_table(cluster, ["attributes"], *rows, ["torch.ones", "", "", "{'size': (2, 3)}"])
    assert [status for status, _ in results] == ["pass", "fail", "skip", "error", "pass"]
    assert "numpy.tanh ran on cpu" in results[3][1]


@pytest.mark.parametrize("job", ["audit", "capture", "measure"])
def test_work_that_stays_on_the_host_is_an_error(toy, step, job):
    with pytest.raises(OpscopeError, match="nothing ran on toy:0"):
        getattr(toy, job)(step("on_the_host"))


def test_a_kind_that_nothing_registers_is_refused(tmp_path):
    with pytest.raises(ValueError, match="any that a plug-in or the --init file registers"):
        LocalCluster("toy:0")
    (tmp_path / "init.py").touch()
    with pytest.raises(OpscopeError, match="has not registered a device toy:0"):
        LocalCluster("toy:0", init=tmp_path / "init.py")
