"""`client.audit` on real worker processes: what comes back when a run goes wrong, and users' references."""

import os
import signal

import numpy as np
import psutil
import pytest

from opscope.client import Client, LocalCluster, OpscopeError, RemoteError, WorkerCrashed
from opscope.hooks import wrap_primitive


def values():
    return np.linspace(1, 2, 100, dtype=np.float32)


def faulty_double(reference=lambda x: x * 2):
    return wrap_primitive(lambda x: x * np.float32(2.001), "Double", reference=reference)(values())


def unreferenced():
    wrap_primitive(np.exp, "exp")(faulty_double(reference=None))


def test_findings_so_far_come_with_the_targets_exception(client):
    def step():
        faulty_double()
        wrap_primitive(np.reshape, "reshape")(values(), 7)

    with pytest.raises(RemoteError, match="cannot reshape") as caught:
        client.audit(step)
    assert [finding.record for finding in caught.value.report.findings] == ["Double.0.forward"]
    assert "reshape.0.forward" in str(caught.value.report)


def test_a_dead_worker_leaves_its_findings_its_last_op_and_no_reference_process(tmp_path):
    def step():
        faulty_double()
        (tmp_path / "pid").write_text(str(psutil.Process().children()[0].pid))
        wrap_primitive(lambda x: os.kill(os.getpid(), signal.SIGSEGV), "Fatal")(values())

    with LocalCluster("cpu:0") as cluster, Client(cluster.address) as client:
        with pytest.raises(WorkerCrashed) as caught:
            client.audit(step)
        [finding] = caught.value.report.findings
        assert finding.evidence.call.inputs[0].shape == (100,)
        assert "Fatal.0.forward" in str(caught.value.report)
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_a_custom_op_is_unchecked_until_it_has_a_reference(client, tmp_path):
    report = client.audit(unreferenced)
    assert (report.findings, report.checked) == ([], 1)
    assert [(u.record, u.reason) for u in report.unchecked] == [
        ("Double.0.forward", "custom op with no reference")
    ]

    (tmp_path / "plain.py").write_text("FACTOR = 2\ndef double(x):\n    return x * FACTOR\n")
    report = client.audit(unreferenced, references={"Double": f"{tmp_path}/plain.py:double", "Doubel": abs})
    assert [finding.op for finding in report.findings] == ["Double"]
    assert report.notes == ["No op named 'Doubel' ran, so its reference was not used."]


def test_a_reference_that_crashes_costs_only_its_own_op(client):
    report = client.audit(unreferenced, references={"Double": lambda x: os._exit(7)})
    assert report.checked == 1
    assert report.unchecked[0].detail == "its process exited with status 7"


def test_the_reference_process_sees_no_device_and_keeps_no_users_code(client):
    def meddle(x):
        np.exp = np.sin
        return x * (2.001 if os.environ["CUDA_VISIBLE_DEVICES"] == "" else 0)

    pinned = client.options(device="cpu:0")
    assert [f.op for f in pinned.audit(unreferenced, references={"Double": meddle}).findings] == ["exp"]
    assert pinned.audit(unreferenced).findings == []


@pytest.mark.parametrize(
    ("target", "filters", "said"),
    [
        (values, {}, "no op was recorded"),
        (unreferenced, {"ops": "missing"}, "Check the filters"),
        (unreferenced, {"ops": "Double"}, "custom op with no reference: 1"),
    ],
)
def test_a_run_that_checks_nothing_is_an_error(client, target, filters, said):
    with pytest.raises(OpscopeError, match=said) as caught:
        client.audit(target, **filters)
    assert (caught.value.exit_status, caught.value.report.checked) == (2, 0)
