"""Fixtures for every test folder."""

import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_ignore_collect(collection_path):
    """Files named for MindSpore may import it at the top: they are left out where it is not installed."""
    if "mindspore" in collection_path.name and importlib.util.find_spec("mindspore") is None:
        return True
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def each_device(request):
    return request.param


@pytest.fixture
def cpu_formats(monkeypatch):
    """`cpu_formats("tf32")` has this process take its CPU for one that can lower float32 to those alone."""
    from opscope.hooks.adapters.torch.device import precision

    def pretend(*formats):
        monkeypatch.setattr(precision, "_CPU_FORMATS", set(formats))
        precision._on_cpu.cache_clear()

    yield pretend
    precision._on_cpu.cache_clear()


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
def until():
    """`until(condition)` polls for what no event announces, and gives the condition's first true value."""

    def wait(condition, seconds=30):
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            assert time.monotonic() < deadline, "the condition never held"
            time.sleep(0.01)
        return value

    return wait


@pytest.fixture
def trouble(programs):
    """`trouble("name")` is the target for a function of programs/troubles.py."""
    return lambda name: f"{programs / 'troubles.py'}:{name}"


@pytest.fixture
def gates(tmp_path, trouble, until):
    """`gates(client)` submits a job that holds its device until the gate is opened."""

    class Gate:
        def __init__(self, client):
            self.folder = Path(tempfile.mkdtemp(dir=tmp_path))
            self.future = client.submit(trouble("hold"), str(self.folder))
            made.append(self)

        def runs(self):
            """The pid of each process that has started the job."""
            return [int(path.stem) for path in self.folder.glob("*.pid")]

        def reached(self):
            until(self.runs)
            return self

        def open(self):
            (self.folder / "open").touch()
            return self.future

    made = []
    yield Gate
    for gate in made:
        gate.open()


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


@pytest.fixture(scope="session")
def capture_ranks(programs):
    """`capture_ranks(folder, ranks, *names)` captures runs of programs/split_runs.py."""

    def capture(folder, ranks, *names):
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
        command = [sys.executable, programs / "split_runs.py", folder]
        started = [
            subprocess.Popen([*command, str(r), str(ranks), *names], env=environment) for r in range(ranks)
        ]
        try:
            assert [process.wait(300) for process in started] == [0] * ranks
        finally:
            for process in started:
                process.kill()
        return folder

    return capture


@pytest.fixture(scope="session")
def torchrun():
    """`torchrun(folder, *words)` runs two ranks there, which talk over loopback."""

    def run(folder, *words):
        launch = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--local-addr=127.0.0.1",
        ]
        return subprocess.run(
            [*launch, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", *map(str, words)],
            cwd=folder,
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"},
            capture_output=True,
            text=True,
            timeout=500,
        )

    return run
