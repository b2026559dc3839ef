"""`with audit() as report:`, and what it shares with an audit on a worker."""

import os
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opscope.client import audit
from opscope.hooks import capture, step, wrap_primitive

VALUES = np.linspace(1, 2, 100, dtype=np.float32)


def rough_sqrt(x):
    return np.sqrt(x) * np.float32(1.01)


# It passes for NumPy's own. After a reference of the user's, each audit would start a new reference process.
rough_sqrt.__module__, rough_sqrt.__qualname__ = "numpy", "sqrt"
right, wrong = wrap_primitive(np.sqrt, "Right"), wrap_primitive(rough_sqrt, "Wrong")
opaque = wrap_primitive(lambda x: x * np.float32(2.01), "Opaque")

CUSTOM_OP = """
import sys, torch
from opscope.client import Client, audit

def plain(x, weight):
    return x * x.square().mean(-1, keepdim=True).rsqrt() * weight

@torch.library.custom_op("my::rms", mutates_args=())
def rms(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return plain(x, weight)

def backward(ctx, gradient):
    x, weight = ctx.saved_tensors
    return None, (gradient * rms(x, torch.ones_like(weight))).sum(0) * 1.05

rms.register_autograd(backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))

def by_value():
    rms(torch.randn(4, 8), torch.randn(8, requires_grad=True)).sum().backward()

def by_name():
    torch.ops.my.rms(torch.randn(4, 8), torch.randn(8, requires_grad=True)).sum().backward()

with audit(references={"my::rms": plain}) as report:
    by_value()
with Client(sys.argv[1]) as client:
    client = client.options(device="cpu:0")
    named = client.audit(by_name, references={"rms": plain})
    sent = client.audit(by_value, references={"my::rms": plain})
for each in (report, named, sent):
    print(each.complete, *(finding.record for finding in each.findings))
"""


def test_a_block_is_judged_and_its_report_grows_as_it_runs():
    with audit(steps=[1]) as report:
        wrong(VALUES)
        step()
        right(VALUES), wrong(VALUES)
        assert ([finding.op for finding in report.findings], report.complete) == (["Wrong"], False)
        assert "so far" in str(report)
        wrong(VALUES)
    [finding] = report.findings
    assert (finding.step, len(finding.repeats), finding.file) == (1, 1, __file__)
    assert (report.checked, report.complete, report.stopped, report.device) == (3, True, None, "cpu")


def test_an_exception_goes_on_and_leaves_the_findings_so_far():
    with pytest.raises(KeyError), audit() as report:
        wrong(VALUES)
        raise KeyError("batch")
    assert (len(report.findings), report.complete, report.stopped) == (1, False, "KeyError: 'batch'")
    with audit() as report:
        right(VALUES)
    assert (report.findings, report.complete) == ([], True)


def test_a_block_that_checks_nothing_warns_and_gives_no_verdict():
    with pytest.warns(RuntimeWarning, match="no op was recorded") as warned, audit() as report:
        pass
    assert (report.complete, warned[0].filename) == (False, __file__)
    assert str(report).splitlines()[-1].startswith("No verdict")


@pytest.mark.parametrize(("module", "name"), [("jax", "JAX"), ("onnxruntime", "ONNX Runtime")])
def test_a_block_that_ran_only_another_framework_is_told_so(monkeypatch, module, name):
    monkeypatch.setitem(sys.modules, module, types.ModuleType(module))
    with pytest.warns(RuntimeWarning, match=f"{name} is not supported"), audit():
        pass


def test_a_run_of_onnx_runtime_among_checked_ops_is_a_gap_and_its_import_is_none(monkeypatch):
    class InferenceSession:
        def run(self, outputs, feed):
            return feed

    monkeypatch.setitem(sys.modules, "onnxruntime", types.SimpleNamespace(InferenceSession=InferenceSession))
    with audit() as idle:
        right(VALUES)
    with audit() as used:
        InferenceSession().run(None, {"x": right(VALUES)})
    assert (idle.complete, list(used.unseen)) == (
        True,
        ["ONNX Runtime is not supported, so its ops are not seen"],
    )


@pytest.mark.parametrize("inner", [audit, capture])
def test_a_region_that_an_inner_block_took_leaves_the_outer_one_incomplete(inner):
    with audit() as outer:
        right(VALUES)
        with inner():
            wrong(VALUES)
        right(VALUES)
    assert (outer.findings, outer.checked, outer.complete) == ([], 2, False)
    assert "1 region not seen" in str(outer).splitlines()[-1]


def test_ops_on_another_thread_are_a_gap_and_each_thread_may_have_its_own_audit():
    together = threading.Barrier(2)

    def audited(op):
        with audit() as report:
            together.wait()
            for _ in range(20):
                op(VALUES)
        return len(report.findings), report.checked

    with audit() as report, ThreadPoolExecutor(2) as pool:
        right(VALUES)
        assert list(pool.map(audited, (right, wrong))) == [(0, 20), (1, 20)]
    assert (report.complete, "other threads" in report.notes[0]) == (False, True)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_audits_by_itself_and_leaves_its_parents_audit_alone():
    status = 1
    try:
        with audit() as report:
            right(VALUES)
            if child := os.fork():
                status = os.waitpid(child, 0)[1]
                right(VALUES)
            else:
                with audit() as own:
                    wrong(VALUES)
        status = status if child else len(own.findings) - 1
    finally:
        if not child:
            os._exit(status)
    assert (status, report.findings, report.checked, report.complete) == (0, [], 2, True)


@pytest.mark.parametrize(
    "form", ["callable", "own_plain.py:double", pytest.param("own_plain:double", marks=pytest.mark.slow)]
)
def test_a_reference_of_the_users_own_module_is_judged_with_and_its_module_is_not_run_there(
    tmp_path, monkeypatch, form
):
    (tmp_path / "own_factor.py").write_text("FACTOR = 2")
    (tmp_path / "own_plain.py").write_text(
        f"import os\nassert os.getpid() == {os.getpid()}\n"
        "def double(x):\n    from own_factor import FACTOR\n    return times(x, FACTOR)\n"
        "def times(x, factor):\n    return x * factor\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    try:
        with audit(
            references={"Opaque": __import__("own_plain").double if form == "callable" else form}
        ) as report:
            opaque(VALUES)
    finally:
        sys.modules.pop("own_plain", None)
    assert ([finding.op for finding in report.findings], report.complete) == (["Opaque"], True)


@pytest.mark.slow
def test_a_custom_op_of_the_main_module_is_judged_here_and_on_a_worker(shared_cluster):
    done = subprocess.run(
        [sys.executable, "-c", CUSTOM_OP, shared_cluster.address], capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["True rms.0.backward"] * 3, done.stderr


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_random_draws_are_no_gap_and_a_script_is_one_with_its_own_advice():
    torch = pytest.importorskip("torch")
    scripted = torch.jit.trace(torch.tanh, torch.ones(4))
    with audit() as report:
        x = torch.nn.functional.dropout(torch.empty(4).normal_()).exp()
    assert str(report).splitlines() == [
        "Nothing to judge: uninitialised memory (1), random (1)",
        "No findings; 2 of 4 records checked on cpu",
    ]
    with audit() as report:
        scripted(x).exp()
    assert (report.complete, list(report.unseen)) == (False, ["ops inside TorchScript are not seen"])
    assert "--reference" not in str(report)
