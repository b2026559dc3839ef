"""Ascend's plug-in, on a stand-in for torch_npu."""

import pytest

from opscope.client import Client, LocalCluster

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(devices):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(devices))
        patch.setenv("ASCEND_RT_VISIBLE_DEVICES", "3")
        started = LocalCluster("npu")
    with started:
        yield started


@pytest.fixture
def audit(cluster, devices):
    with Client(cluster.address) as client:
        yield lambda name, **kwargs: client.audit(f"{devices / 'steps.py'}:{name}", kwargs=kwargs)


def test_a_convolution_is_judged_at_hf32_only_while_that_is_allowed(audit):
    report = audit("convolution")
    assert (report.findings, report.device) == ([], "npu:3")
    assert report.notes == ["Float32 convolutions were allowed HF32, and were judged at it."]
    for fault in ({"allow_hf32": False}, {"error": 1.01}):
        assert [finding.op for finding in audit("convolution", **fault).findings] == ["conv2d"]


def test_a_script_that_is_ported_by_patching_is_audited(audit):
    report = audit("ported")
    assert [(finding.kind, finding.op) for finding in report.findings] == [("lossy", "to")]
    assert report.findings[0].file.endswith("steps.py")
    assert report.complete


def test_a_trace_names_the_chip_and_the_back_end(cluster, devices):
    with Client(cluster.address) as client:
        versions = client.capture(f"{devices / 'steps.py'}:convolution").header["versions"]
    assert (versions["card"], versions["torch_npu"]) == ("Ascend910B3", "2.9.post1")


def test_ops_test_kits_own_columns_are_obeyed_or_warned_of(cluster, run_table, capsys):
    product = ["torch.mm", "((4,8),(8,4))", "fp32"]
    results = run_table(
        cluster,
        ["tensor_formats", "soc_series", "attributes", "precision_tolerances"],
        [*product, "('ND','ND')", "('Ascend910B',)"],
        [*product, "('ND','FRACTAL_NZ')"],
        [*product, "", "('Ascend910A', 'Ascend310P')"],
        [*product, "", "('-Ascend910B',)"],
        [*product, "", "('-Ascend910A',)", "{'CubeMathType': 0}", "((0.1, 0),)"],
    )
    assert [status for status, _ in results] == ["pass", "skip", "skip", "skip", "pass"]
    assert "FRACTAL_NZ" in results[1][1]
    assert results[3][1] == "soc_series leaves out Ascend910B3"
    warnings = capsys.readouterr().err
    assert "CubeMathType is not applied in row 6" in warnings
    assert "the tolerance columns replace the judge in row 6" in warnings
