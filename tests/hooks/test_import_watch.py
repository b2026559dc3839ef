import importlib.util
import sys

import pytest

from opscope.hooks.import_watch import when_imported


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "watched.py").write_text("READY = True")
    monkeypatch.syspath_prepend(tmp_path)
    yield "watched"
    sys.modules.pop("watched", None)


def test_the_callback_sees_the_whole_module_and_a_mere_search_does_not_call_it(module):
    seen, finders = [], list(sys.meta_path)
    when_imported(module, lambda: seen.append(sys.modules[module].READY))
    assert importlib.util.find_spec(module) and not seen
    importlib.import_module(module)
    assert seen == [True] and sys.meta_path == finders


def test_a_module_that_is_already_imported_calls_back_at_once():
    seen = []
    when_imported("sys", lambda: seen.append("sys"))
    assert seen == ["sys"]


def test_a_cancelled_watch_stays_silent_beside_a_live_one(module):
    seen = []
    cancel = when_imported(module, lambda: seen.append("cancelled"))
    when_imported(module, lambda: seen.append("live"))
    cancel()
    importlib.import_module(module)
    assert seen == ["live"]
