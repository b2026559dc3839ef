"""Reports made up by hand, so that each test says just what is in its own, and a browser."""

import shutil
from dataclasses import replace

import pytest

from opscope.client import Report
from opscope.hooks.auditing.results import Finding, Outcome, Unchecked, Verdict, Worst


@pytest.fixture
def finding():
    def make(**changes):
        usual = {
            "record": "gelu.1.forward",
            "op": "gelu",
            "phase": "forward",
            "step": 0,
            "module": "blocks.1",
            "file": "/project/model.py",
            "line": 27,
            "kind": "wrong",
            "message": "It is far from the replay.",
            "inputs": (((2, 8), "float32"),),
            "outputs": (((2, 8), "float32"),),
            "worst": Worst("output", 0, (1, 3), 1.0000002, 1.0000001, 1e-8),
            "excess": 1234.5,
            "source": ((26, "    def forward(self, x):"), (27, "        return F.gelu(x)")),
        }
        return Finding(**{**usual, **changes})

    return make


@pytest.fixture
def report_of():
    """A report of `findings` among `fine` other records, a hundred to a module."""

    def make(*findings, fine=3, unchecked=(), notes=(), stopped=None, last_op=""):
        verdicts = [
            Verdict(f"add.{n}.forward", "add", "forward", 0, f"blocks.{n // 100}", "model.py", 9, n % 7 / 10)
            for n in range(fine)
        ]
        verdicts += [Verdict(each.record, each.op, "forward", 0, "", "", 0) for each in unchecked]
        verdicts += [
            Verdict(f.record, f.op, f.phase, f.step, f.module, f.file, f.line, 50.0) for f in findings
        ]
        outcome = Outcome(
            list(findings), verdicts, list(unchecked), list(notes), device="cpu:0", last_op=last_op
        )
        return Report(outcome, stopped=stopped)

    return make


@pytest.fixture
def training(finding):
    """Twelve layers over three steps of 26 records, with five findings."""
    layers = "/site-packages/transformers/modeling_gpt2.py"
    calls = [
        ("fused.0.forward", "", "", "train.py", None),
        ("to.0.forward", "transformer.wpe", "", "train.py", 0.98),
    ]
    for n in range(12):
        calls.append((f"layer_norm.{n}.backward", f"transformer.h.{n}.norm", "LayerNorm", layers, 0.2))
        calls.append((f"gelu.{n}.forward", f"transformer.h.{n}", "Block", layers, 0.01))
    steps = 0, 1, 12345
    verdicts = [
        Verdict(record, *record.split(".")[::2], step, module, file, 27, score, module_type=module_type)
        for step in steps
        for record, module, module_type, file, score in calls
    ]
    unchecked = [
        Unchecked("fused.0.forward", "fused", "no reference", f"needs layer_norm {n}") for n in steps
    ]

    def at(order, **changes):
        place = ("record", "op", "phase", "step", "module", "module_type", "file")
        return finding(**{name: getattr(verdicts[order], name) for name in place}, **changes)

    findings = [
        at(1, kind="lossy", message="Integers merge.", excess=None),
        at(
            30,
            message="the gradient of input 2 is too large",
            input_names=("input", "weight", "bias"),
            worst=Worst("grad_input", 2, (3,), 2.0, 1.0, 0.1),
        ),
        *map(at, (61, 65, 67)),
    ]
    for order in (30, 61, 65, 67):
        verdicts[order] = replace(verdicts[order], score=50.0)
    return Report(Outcome(findings, verdicts, unchecked))


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if path is None:
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a report or a page's text, and fails the test if it logs an error or asks for another file."""
    path, pages, trouble = tmp_path / "report.html", [], []

    def open_page(report, fragment="", **device):
        if isinstance(report, str):
            path.write_text(report, encoding="utf-8")
        else:
            report.save_html(path)
        pages.append(page := browser.new_page(offline=True, **device))
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("console", lambda message: message.type == "warning" or trouble.append(message.text))
        page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
        page.goto(path.as_uri() + fragment)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not trouble


@pytest.fixture
def point_of():
    """Where the plot has the record of some order."""
    script = "n => ({x: explorer.plot.scales.x(n), y: explorer.plot.scales.y(explorer.run.records[n])})"
    return lambda page, order: page.evaluate(script, order)
