"""Runs the manual's snippets, and checks its links.

A page's `python` and `sh` blocks run in order, in an empty folder with a copy of `docs/examples`. Its
Python blocks share one `__main__`. A command must succeed unless its line ends in `# exits with N`.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = sorted([ROOT / "README.md", *(ROOT / "docs").glob("*.md")])
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
EXPECTED_STATUS = re.compile(r"\s+# exits with (\d)\b.*$", re.MULTILINE)


def as_python(language, code):
    if language == "python":
        return code
    script = EXPECTED_STATUS.sub(r" && status=0 || status=$?; test $status = \1", code)
    return f"__import__('subprocess').run(['bash', '-euxo', 'pipefail', '-c', {script!r}], check=True)\n"


def runnable_pages():
    for page in PAGES:
        text = page.read_text()
        needs_mindspore = any("mindspore" in code for _, code in BLOCK.findall(text))
        if BLOCK.search(text):
            marks = [pytest.mark.mindspore] if needs_mindspore else [pytest.mark.manual]
            yield pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", list(runnable_pages()))
def test_snippets_run(page, tmp_path):
    folder = tmp_path / "my project"
    shutil.copytree(ROOT / "docs/examples", folder / "docs/examples")
    program = folder / "snippets.py"
    program.write_text("\n".join(as_python(*block) for block in BLOCK.findall(page.read_text())))
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = {**os.environ, "PATH": path, "OPSCOPE_HOME": str(tmp_path / "home")}
    try:
        subprocess.run([sys.executable, program], cwd=folder, env=environment, check=True)
    finally:
        subprocess.run(["opscope", "down"], env=environment, capture_output=True)


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
