import textwrap

import pytest


@pytest.fixture
def one(client):
    """Always the same worker, so that a request meets what the last one left."""
    return client.options(device="cpu:0")


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes files in a folder that is the working directory."""
    monkeypatch.chdir(tmp_path)

    def write(name, text=""):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    return write
