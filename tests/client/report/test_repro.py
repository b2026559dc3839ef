"""Repro scripts run in a process that can't import opscope."""

import math
import subprocess
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from opscope.hooks.auditing.results import Evidence, Worst
from opscope.hooks.ops.arguments import Constant, Opaque, TensorSlot
from opscope.hooks.ops.call import OpCall

pytestmark = pytest.mark.numpy1

WITHOUT_OPSCOPE = """
import runpy, sys
sys.modules["opscope"] = None
for script in sys.argv[1:]:
    sys.argv = [script]
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as end:
        print("exit", end.code)
"""


def run(*scripts):
    done = subprocess.run([sys.executable, "-c", WITHOUT_OPSCOPE, *scripts], capture_output=True, text=True)
    return done.stdout + done.stderr


@pytest.fixture
def finding_in(finding):
    """A finding whose call gets `inputs` and then `more`, and should have given `expected`."""

    def make(function, inputs, expected, *more, kwargs=None, worst=None, kind="wrong", file="", **call):
        framework = "torch" if function.startswith("torch") else "numpy"
        template = ((*(TensorSlot(n, framework) for n in range(len(inputs))), *more), kwargs or {})
        called = OpCall(framework, "op", function, template, inputs, **call)
        evidence = Evidence(called, np.asarray(expected), np.array(1e-6))
        return finding(
            evidence=evidence, worst=worst or Worst("output", 0, (0,), 0, 0, 0), kind=kind, file=file
        )

    return make


def test_a_script_exits_with_1_only_while_the_fault_shows(report_of, finding_in, tmp_path):
    x = np.array([1.0, 4.0, 9.0], np.float32)
    report = report_of(finding_in("numpy.sqrt", [x], [1.0, 2.0, 3.0]))
    (tmp_path / "back end.py").write_text("import numpy\nnumpy.sqrt = lambda x: x**0.5 + (x == 4)")
    [correct] = report.save_repros(tmp_path / "correct")
    [faulty] = report.save_repros(tmp_path / "faulty", init=str(tmp_path / "back end.py"))
    assert run(correct, faulty).splitlines() == [
        "numpy.sqrt on cpu gave the expected result 5 times",
        "exit 0",
        "FAULT in numpy.sqrt on cpu: 1 of 3 elements are outside their allowance",
        "at [1]: got 3.0, expected 2.0 +/- 1e-06",
        "exit 1",
    ]


def test_strides_and_values_are_kept(report_of, finding_in, tmp_path):
    (tmp_path / "probe.py").write_text(
        "import numpy\ndef layout(x): return numpy.r_[x.strides, x.ravel().astype(complex)]"
    )
    grid = np.arange(24.0).reshape(4, 6)
    views = [grid.T, grid[::2, 1::3], grid[::-1], np.broadcast_to(grid[0], (3, 6)), grid[:0], grid[0, 0, ...]]
    views += [grid.astype(ml_dtypes.bfloat16).T, grid.astype(ml_dtypes.float8_e4m3fn), grid * 1j, grid > 5]
    findings = []
    for view in views:
        strides = view.strides if view.size else (0, 0)
        expected = np.r_[strides, view.ravel().astype(complex)]
        on_device = [tuple(stride // view.itemsize for stride in view.strides)]
        file = str(tmp_path / "probe.py")
        findings.append(finding_in("probe.layout", [view.copy()], expected, strides=on_device, file=file))
    assert run(*report_of(*findings).save_repros(tmp_path)).count("exit 0") == len(views)


def test_pytorch_calls_are_made_as_on_the_device(report_of, finding_in, tmp_path):
    x = np.array([[1.0, -2.0], [3.0, 4.0]], np.float32)
    ones, gradient = np.ones_like(x), Worst("grad_input", 0, (0, 0), 0, 0, 0)
    backward = {"grad_outputs": [ones], "grad_strides": [(0, 0)], "worst": gradient}
    right = [
        finding_in("torch.Tensor.to", [x.astype(ml_dtypes.bfloat16)], x, Constant("dtype", "float16")),
        finding_in("torch.Tensor.__getitem__", [x], x[..., 1:], (..., slice(1, None))),
        finding_in("torch.clamp", [x], x.clip(0), kwargs={"min": 0, "max": math.inf}),
        finding_in("torch.Tensor.T", [x], x.T),
        finding_in("torch.Tensor.as_strided", [x], [1.0, 3.0], (2,), (1,), strides=[(1, 2)]),
        finding_in("torch.mm", [x * 1.001, ones], [[-1, -1], [7, 7]], precision={"autocast": "bfloat16"}),
        finding_in("torch.Tensor.neg_", [x], -x, worst=Worst("changed", 0, (0, 0), 0, 0, 0)),
        finding_in("torch.relu_", [x], (x > 0) * 1.0, requires_grad=[True], **backward),
        finding_in("torch.mul", [x, x], 2 * x, requires_grad=[True, True], repeats={1: 0}, **backward),
    ]
    born = finding_in(
        "torch.log", [x], np.log(abs(x)), kind="nonfinite", worst=Worst("output", 0, (0, 1), 0, 0, 0)
    )
    printed = run(*report_of(*right, born).save_repros(tmp_path))
    assert printed.count("exit 0") == len(right), printed
    assert printed.endswith(
        "1 of 4 elements are not finite\nat [0, 1]: got nan, in float64 0.6931471824645996\nexit 1\n"
    )


def test_text_in_a_finding_never_runs(report_of, finding_in, tmp_path):
    attack = '\n"""\'\rprint("ran" * 2)\n# coding: rot13 \\'
    honest = finding_in("numpy.negative", [np.ones(1)], [-1.0])
    named = replace(honest, record=f"../{attack}", module=attack, message=attack, file=attack)
    passed = finding_in("numpy.negative", [np.ones(1)], [-1.0], kwargs={attack: attack})
    scripts = report_of(named, passed).save_repros(tmp_path / "out")
    assert {script.parent for script in scripts} == {tmp_path / "out"}
    printed = run(*scripts)
    assert "ranran" not in printed
    assert [line for line in printed.splitlines() if line.startswith("exit")] == ["exit 0", "exit 2"]


def test_a_wrapped_kernel_is_imported_without_opscope(report_of, finding_in, tmp_path):
    kernels = tmp_path / "kernels.py"
    kernels.write_text(
        "from opscope.hooks import wrap_primitive\n"
        "def double(x): return x * 2.1\n"
        "double = wrap_primitive(double, 'Double')"
    )
    names = ("kernels.double", "kernels.<lambda>")
    report = report_of(*(finding_in(name, [np.ones(1)], [2.0], file=str(kernels)) for name in names))
    assert "got 2.1, expected 2.0" in run(report.save_repros(tmp_path / "out")[0])
    assert [note.split(". ")[0] for note in report.notes] == ["Repro 2 can't import kernels.<lambda>"]


def test_a_finding_that_can_have_no_script_is_named(report_of, finding, finding_in, tmp_path):
    report = report_of(finding(), finding_in("numpy.sum", [np.ones(1)], 1.0, Opaque("Generator")))
    assert report.save_repros(tmp_path) == []
    assert "Finding 1 has no repro: its tensors were not kept" in str(report)
    assert "Finding 2 has no repro: an argument of type Generator" in str(report)
