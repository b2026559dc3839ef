import importlib
import sys

import pytest


@pytest.fixture(scope="session")
def runs(programs):
    sys.path.append(str(programs))
    try:
        return importlib.import_module("watched_runs")
    finally:
        sys.path.remove(str(programs))


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def place():
    """The kind, op, phase, step and line of a report's only finding."""

    def of(report):
        [finding] = report.findings
        return finding.kind, finding.op, finding.phase, finding.step, finding.line

    return of
