"""A request cannot tell what ran before it on the same worker."""

import os
import sys

import pytest

from opscope.client import Client, LocalCluster, RemoteError


@pytest.fixture
def one(client):
    return client.options(device="cpu:0")


@pytest.fixture
def other(shared_cluster):
    with Client(shared_cluster.address) as client:
        yield client.options(device="cpu:0")


def test_the_processs_settings_are_put_back_even_after_an_error(one, tmp_path):
    def look():
        import logging
        import warnings

        import numpy
        import torch

        return [
            (torch.get_default_dtype(), torch.is_grad_enabled(), torch.get_default_device()),
            (torch.get_num_threads(), torch.is_autocast_enabled("cpu"), torch.backends.mkldnn.enabled),
            (torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled()),
            (torch.distributed.is_initialized(), numpy.geterr(), os.getcwd(), dict(os.environ), sys.path),
            (logging.root.level, len(logging.root.handlers), repr(warnings.filters), sys.stdout.name),
        ]

    def meddle():
        import logging
        import warnings

        import numpy
        import torch

        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)
        torch.set_default_device("meta")
        torch.set_num_threads(3)
        torch.set_autocast_enabled("cpu", True)
        torch.backends.mkldnn.enabled = False
        torch.set_float32_matmul_precision("medium")
        torch.set_deterministic_debug_mode("error")
        numpy.seterr(all="raise")
        os.chdir(tmp_path)
        os.environ["ADDED"] = "1"
        del os.environ["PATH"]
        sys.path.insert(0, "elsewhere")
        logging.basicConfig(level="DEBUG")
        warnings.simplefilter("error")
        sys.stdout = sys.stderr
        raise KeyError("meddled")

    one.run(look)
    before = one.run(look)
    with pytest.raises(RemoteError, match="meddled"):
        one.run(meddle)
    assert one.run(look) == before


def test_modes_that_a_module_enters_for_good_are_its_own_clients_alone(client, one, other, tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch, torch.utils._python_dispatch\n"
        "inference = torch.inference_mode()\ninference.__enter__()\n"
        "def infers(): return torch.is_inference_mode_enabled()\n"
        "def count(): torch.utils._python_dispatch.TorchDispatchMode().__enter__()"
    )

    def gradient():
        import torch

        x = torch.ones(1, requires_grad=True)
        return torch.autograd.grad(3 * x, x)[0].item()

    for _ in range(2):
        assert one.run(f"{tmp_path}/job.py:infers")
        one.run(f"{tmp_path}/job.py:count")
        assert other.run(gradient) == 3
    client.close()
    assert [other.run(gradient) for _ in range(3)] == [3, 3, 3]


def test_a_job_that_takes_over_the_process_costs_the_next_user_nothing(one, other, capsys):
    def look():
        import resource
        import signal

        os.umask(mask := os.umask(0))
        os.system("echo heard")
        hooks = signal.getsignal(signal.SIGCHLD), sys.gettrace(), sys.getprofile()
        return mask, signal.alarm(0), repr(hooks), resource.getrlimit(resource.RLIMIT_AS)

    def meddle():
        import resource
        import signal

        os.umask(0o777)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.alarm(600)
        sys.settrace(lambda *_: None)
        sys.setprofile(lambda *_: None)
        resource.setrlimit(resource.RLIMIT_AS, (1 << 40, resource.getrlimit(resource.RLIMIT_AS)[1]))

    before = other.run(look)
    one.run(meddle)
    assert other.run(look) == before
    assert capsys.readouterr().out == "heard\n" * 2


def test_what_a_clients_modules_hold_is_freed_when_it_leaves(shared_cluster, tmp_path, until):
    (tmp_path / "job.py").write_text(
        "import os, weakref\nclass Model: pass\nmodel = Model()\n"
        "def hold(path): weakref.finalize(model, os.mkdir, path)"
    )
    with Client(shared_cluster.address) as client:
        client.run(f"{tmp_path}/job.py:hold", str(tmp_path / "freed"))
        assert not (tmp_path / "freed").exists()
    until((tmp_path / "freed").exists)


def test_modules_of_one_name_stay_apart(one, other, tmp_path):
    for owner in ("ann", "bo"):
        (tmp_path / owner).mkdir()
        (tmp_path / owner / "config.py").write_text(f"OWNER = {owner!r}")
        (tmp_path / owner / "job.py").write_text("import config\ndef owner(): return config.OWNER")
    for client, owner in [(one, "ann"), (other, "bo"), (one, "ann"), (one, "bo")]:
        assert client.run(f"{tmp_path / owner}/job.py:owner") == owner
    assert [c.run(lambda: {"config", "job"} & set(sys.modules)) for c in (one, other)] == [set(), set()]


def test_a_module_stays_loaded_for_its_own_client_alone(one, other, tmp_path):
    (tmp_path / "job.py").write_text("calls = []\ndef count():\n    calls.append(1)\n    return len(calls)")
    assert [client.run(f"{tmp_path}/job.py:count") for client in (one, one, other, one)] == [1, 2, 1, 3]


def test_what_a_module_sets_on_import_holds_for_each_of_its_requests(one, other, tmp_path):
    (tmp_path / "job.py").write_text(
        "import os\nos.environ['MODE'] = 'x'\ndef mode(): return os.getenv('MODE')"
    )
    assert [one.run(f"{tmp_path}/job.py:mode") for _ in range(2)] == ["x", "x"]
    assert [client.run("os.getenv", "MODE") for client in (one, other)] == [None, None]


def test_a_module_that_is_found_only_at_run_time_is_not_kept(one, tmp_path):
    folder = tmp_path / "plugins"
    folder.mkdir()
    (tmp_path / "job.py").write_text(f"import sys\nsys.path.append({str(folder)!r})\nfrom plugin import f")
    for value in (1, 22):
        (folder / "plugin.py").write_text(f"def f(): return {value}")
        assert one.run(f"{tmp_path}/job.py:f") == value


def test_a_users_module_hides_a_loaded_one_only_for_its_request(one, other, tmp_path):
    (tmp_path / "msgpack.py").write_text("def mine(): return True")
    assert one.run(f"{tmp_path}/msgpack.py:mine")
    assert other.run("msgpack.packb", 1) == b"\x01"


def test_workers_on_threads_share_a_file_and_leave_the_process_as_it_was(tmp_path):
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(0.002)\ndef f(x): return x")
    finders = list(sys.meta_path)
    with LocalCluster("cpu:0,cpu:1,cpu:2", "inproc") as cluster, Client(cluster.address) as client:
        assert list(client.map(f"{tmp_path}/slow.py:f", range(300))) == list(range(300))
    assert "slow" not in sys.modules and sys.meta_path == finders


def test_an_init_file_runs_once_and_its_effects_last(tmp_path):
    (tmp_path / "back_end.py").write_text("loads = []")
    (tmp_path / "init.py").write_text(
        "import os, back_end\nos.environ['VENDOR'] = 'x'\nback_end.loads += [1]"
    )
    (tmp_path / "job.py").write_text(
        "import os, back_end\ndef f(): return os.getenv('VENDOR'), back_end.loads"
    )
    with LocalCluster("cpu:0", init=tmp_path / "init.py") as cluster, Client(cluster.address) as client:
        assert [client.run(f"{tmp_path}/job.py:f") for _ in range(2)] == [("x", [1])] * 2
