"""Fixtures for every test folder."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_ignore_collect(collection_path):
    """Files named for MindSpore may import it at the top: they are left out where it is not installed."""
    if "mindspore" in collection_path.name and importlib.util.find_spec("mindspore") is None:
        return True
    return None


@pytest.fixture(scope="session", autouse=True)
def private_home():
    """Keeps the tests away from the developer's own cluster and keys."""
    with tempfile.TemporaryDirectory(prefix="opscope-") as home, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPSCOPE_HOME", home)
        patch.delenv("OPSCOPE_ADDRESS", raising=False)
        yield Path(home)


@pytest.fixture(scope="session")
def programs():
    """The folder of user code that the tests run."""
    return Path(__file__).parent / "programs"


@pytest.fixture(scope="session")
def shared_cluster(private_home):
    """Two real worker processes, kept warm between tests. Not for a test that kills or changes them."""
    from opscope.client import LocalCluster

    with LocalCluster("cpu:0,cpu:1") as cluster:
        yield cluster


@pytest.fixture
def client(shared_cluster):
    from opscope.client import Client

    with Client(shared_cluster.address) as client:
        yield client


@pytest.fixture
def cli(tmp_path):
    """Runs the installed command in the test's folder: `cli("show", path, NAME="value")`."""

    def run(*words, **environment):
        return subprocess.run(
            [Path(sys.executable).with_name("opscope"), *map(str, words)],
            cwd=tmp_path,
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
            timeout=170,
        )

    return run
