"""The user's code and arguments reach the worker as they are at the time of the call."""

import functools
import importlib
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from opscope.client import RemoteError
from opscope.client.request import Request
from opscope.client.shipping.packing import Named, Packer
from opscope.hooks.auditing.reference import pickling
from opscope.worker.user_code import wire


@pytest.fixture
def imported(write, tmp_path, monkeypatch):
    """Imports a module from the test's folder, and forgets it afterwards."""
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


def modules_sent(target):
    header = Packer().pack(Request("run", target)).header
    _, length = wire.PREFIX.unpack_from(header)
    return set(wire.Context.from_bytes(header[wire.PREFIX.size :][:length]).modules)


def test_names_lambdas_closures_and_partials_run(client):
    scale = np.arange(3.0)
    assert client.run("os.path.join", "a", "b") == "a/b"
    assert client.run("xml.sax.saxutils.escape", "<") == "&lt;"
    assert client.run("pathlib:PurePath.as_posix", Path("a")) == "a"
    assert client.run("len", "abc") == 3
    assert client.run(lambda x: x + 1, 1) == 2
    assert client.run(lambda x: scale * x, x=2).tolist() == [0, 2, 4]
    assert client.run(functools.partial(pow, exp=2), 3) == 9


def test_plain_arguments_keep_their_places_and_their_names(client):
    def told(*args, **kwargs):
        return repr((args, kwargs))

    x = np.arange(4.0)
    for args, kwargs in [
        ((), {}),
        ((0,), {}),
        ((), {"a": 1}),
        (("a", 2**70, x), {"b": "a", "\udc80": x[::-2]}),
    ]:
        assert client.run(told, *args, **kwargs) == told(*args, **kwargs)


def test_a_function_sees_the_globals_of_the_moment(client):
    scope = {"__name__": "__main__"}
    exec("def scaled(x): return SCALE * x", scope)
    for scope["SCALE"] in (2, 3):
        assert client.run(scope["scaled"], 1) == scope["SCALE"]


def test_a_module_arrives_with_its_tied_weights_gradients_and_layout(client):
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(20, 20), torch.nn.Linear(20, 20)).bfloat16()
    model[1].weight = model[0].weight
    x = torch.randn(20, 30).bfloat16().T.requires_grad_()

    def step(model, x):
        model(x).sum().backward()
        return model[0].weight is model[1].weight, x.stride(), model[0].weight.grad, x.grad

    assert torch.equal(client.run(model, x), model(x))
    (tied, strides, *got), (_, _, *expected) = client.run(step, model, x), step(model, x)
    assert tied and strides == x.stride() and all(map(torch.equal, got, expected))


def test_what_pytorch_itself_does_not_pickle_is_sent(client):
    import torch

    normed, x = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2)), torch.ones(2)
    assert torch.equal(client.run(normed, x), normed(x))
    assert [client.run(op, x).tolist() for op in (torch.ops.aten.neg, torch.ops.aten.neg.default)] == [
        [-1, -1]
    ] * 2


def test_a_function_may_use_a_module_that_has_a_class_of_its_own(client):
    torch = pytest.importorskip("torch")
    assert client.run(lambda: torch.backends.cudnn.enabled) is True


def test_code_that_is_sent_by_value_keeps_its_file_and_lines(client):
    def fail():
        return [1 / n for n in (0,)]

    with pytest.raises(RemoteError) as caught:
        client.run(fail)
    assert (
        f'File "{__file__}"' in caught.value.traceback and "[1 / n for n in (0,)]" in caught.value.traceback
    )
    assert "dynamic-code" not in caught.value.traceback


def test_an_argument_that_is_given_twice_is_one_writable_object(client):
    def add_in_place(a, b):
        a += 1
        return b

    for x in (np.zeros(2), np.zeros(5000)):
        assert client.run(add_in_place, x, x).all() and not x.any()


def test_a_file_runs_with_its_local_imports_and_as_edited(one, write):
    write("lib/factor.py", "FACTOR = 2")
    write("model.py", "def scaled(x):\n    from lib import factor\n    return x * factor.FACTOR")
    assert one.run("model.py:scaled", 5) == 10
    write("lib/factor.py", "FACTOR = 3")  # The same size, and within the same second.
    assert one.run("model.py:scaled", 5) == 15
    assert one.run("model:scaled", 5) == 15


def test_an_edit_is_seen_long_after_the_first_request(one, write, monkeypatch):
    monkeypatch.setattr("opscope.client.shipping.sources._CLOCK_TICK", 0)
    write("model.py", "def f(): return 1")
    assert one.run("model.py:f") == 1
    write("model.py", "def f(): return 22")
    assert one.run("model.py:f") == 22


def test_a_file_in_a_package_may_import_relatively(one, write):
    write("net/__init__.py", "from .layers import WIDTH")
    write("net/layers.py", "WIDTH = 7")
    path = write("net/train step.py", "from . import WIDTH\ndef f(): return WIDTH")
    assert one.run(f"{path}:f") == 7


def test_a_users_own_worker_and_client_modules_do_not_collide(one, write):
    write("worker.py", "NAME = 'my worker'")
    write("client.py", "import worker\ndef f(): return worker.NAME")
    assert one.run("client.py:f") == "my worker"


def test_a_file_that_is_not_imported_hides_no_standard_module(one, write):
    write("colorsys.py", "raise SystemExit('not the standard one')")
    write("job.py", "def f(name): return __import__(name).ONE_THIRD")
    assert one.run("job.py:f", "colorsys") == 1 / 3


def test_only_the_users_imported_files_are_sent(write):
    write("main.py", "import json, numpy, torch, used, data.tables\nimport_module('late')")
    for name in ("used.py", "unused.py", "late.py", "data/tables.py", "data/other.py", "json/notes.py"):
        write(name)
    assert modules_sent("main.py:f") == {"main", "used", "late", "data", "data.tables"}
    assert modules_sent("numpy.sum") == set()


def test_an_imported_function_or_class_brings_its_module(one, write, imported):
    write("shapes.py", "class Square:\n    side = 3\ndef area(square): return square.side**2")
    shapes = imported("shapes")
    assert modules_sent(shapes.area) == modules_sent(lambda: __import__("os") and shapes) == {"shapes"}
    assert one.run(shapes.area, shapes.Square()) == 9


def test_a_stored_value_keeps_its_module_in_later_requests(one, write, imported):
    write("shapes.py", "class Square: pass")
    square = one.put(imported("shapes").Square())
    for _ in range(2):
        assert one.run(lambda square: sys.modules["shapes"].Square is type(square), square)


def test_an_import_inside_a_closure_brings_its_module(write, imported):
    def inner():
        import late

        return late

    write("late.py")
    assert modules_sent(inner) == {"late"}


def test_code_runs_on_a_host_that_lacks_the_clients_files(one, write, monkeypatch):
    source = "import inspect, part\ndef f(): return inspect.getsource(f), open(__file__).read()"
    files = [
        write("gone/job.py", source + "\ndef g(): part.fail()"),
        write("gone/part.py", "def fail(): 1 / 0"),
    ]
    pack = Packer.pack

    def pack_and_remove(packer, request):
        packed = pack(packer, request)
        texts.update({file: file.read_text() for file in files})
        for file in files:
            file.unlink()
        return packed

    texts = {}
    monkeypatch.setattr(Packer, "pack", pack_and_remove)
    function, module = one.run("gone/job.py:f")
    assert function.startswith("def f()") and module.startswith(source)
    for file, text in texts.items():
        file.write_text(text)
    with pytest.raises(RemoteError) as caught:
        one.run("gone/job.py:g")
    assert f'File "{files[1]}", line 1' in caught.value.traceback and "1 / 0" in caught.value.traceback


def test_a_file_saved_with_a_byte_order_mark_or_a_declared_encoding_runs(one, write):
    write("bom.py").write_bytes("\ufeffdef f():\r\n    return 'é'\r\n".encode())
    write("latin.py").write_bytes("# coding: latin-1\ndef f(): return 'é'".encode("latin-1"))
    assert one.run("bom.py:f") == one.run("latin.py:f") == "é"


def test_a_users_function_is_told_its_device_unless_it_was_given_one(client):
    def where(x=0, device="unset"):
        return device

    @functools.wraps(where)
    def wrapped(*args, **kwargs):
        return where(*args, **kwargs)

    assert client.run(where) == client.run(wrapped, 1) == client.run(lambda *, device: device) == "cpu"
    assert client.run(where, 1, "mine") == client.run(where, device="mine") == "mine"
    assert client.run(functools.partial(where, device="mine")) == "mine"
    assert client.run(lambda **kwargs: kwargs) == {}


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("model.py:stepp", "model.py has no function 'stepp'; did you mean 'step'"),
        ("model.py:WIDTH", "is a int, not a function"),
        ("numpy.linalg.nrom", "numpy.linalg has no function 'nrom'; did you mean 'norm'"),
        ("nowhere.f", "No module named 'nowhere'"),
    ],
)
def test_a_wrong_name_gets_one_line(client, write, target, message):
    write("model.py", "WIDTH = 1\ndef step(): pass")
    with pytest.raises(RemoteError, match=message) as caught:
        client.run(target)
    assert "\n" not in str(caught.value)


def test_a_traceback_starts_in_the_users_code(client, write):
    write("broken.py", "def f(:")
    write("model.py", "import broken")
    with pytest.raises(RemoteError, match="SyntaxError") as caught:
        client.run("model.py:f")
    assert "def f(:" in caught.value.traceback and "runner.py" not in caught.value.traceback


def test_a_traceback_through_a_capture_shows_no_frame_of_ours(client, write):
    write("model.py", "import torch\ndef f(): return torch.ones(2) @ torch.ones(3)")
    with pytest.raises(RemoteError) as caught:
        client.capture("model.py:f")
    assert caught.value.traceback.count("File ") == 1 and "model.py" in caught.value.traceback


def test_what_cannot_be_sent_is_refused_at_once(client, write):
    with pytest.raises(FileNotFoundError, match=r"missing\.py"):
        client.submit("missing.py:f")
    with pytest.raises(ValueError, match=r"Script\(path\)"):
        client.submit("model.py")
    with pytest.raises(TypeError, match="nesting"):
        client.submit(len, functools.reduce(lambda inner, _: [inner], range(100_000), []))
    with pytest.raises(TypeError, match="cannot run a int"):
        client.submit(3)
    with pytest.raises(TypeError, match=r"cannot send print to a worker: .*lock"):
        client.submit(print, threading.Lock())


def test_another_python_version_is_named_where_it_matters(client, write, monkeypatch):
    monkeypatch.setattr(wire, "PYTHON", "3.99")
    write("model.py", "def f(x): return x + 1")
    assert client.run("model.py:f", np.ones(1)) == 2
    for function in (lambda: 1, lambda x=1: x):
        with pytest.raises(RemoteError, match=r"Python version mismatch: the client has Python 3\.99"):
            client.run(function)


def test_a_name_among_the_arguments_arrives_as_its_function(client, write):
    write("plain.py", "OFFSET = 1\ndef f(x): return x + OFFSET")

    def in_another_process(function):
        program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)(1))"
        data = pickling.dumps(function)
        return subprocess.run([sys.executable, "-I", "-c", program], input=data, capture_output=True).stdout

    assert client.run(in_another_process, Named("plain.py:f")) == b"2\n"


def test_a_spawned_child_sends_functions_of_its_main_module(shared_cluster, write):
    program = """
        import multiprocessing, sys
        from opscope.client import Client

        def double(x):
            import multiprocessing
            return 2 * x

        def child(address):
            with Client(address) as client:
                print(client.run(double, 1), client.run(lambda: double(2)))

        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=child, args=sys.argv[1:]).start()
    """
    command = [sys.executable, write("main.py", program), shared_cluster.address]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "2 4\n", done.stderr


def test_a_client_without_pytorch_gets_arrays(shared_cluster, write):
    write("job.py", "import torch\ndef ones(): return torch.ones(2, dtype=torch.bfloat16), torch.bfloat16")
    program = """
        import sys
        sys.modules["torch"] = None
        from opscope.client import Client
        with Client(sys.argv[1]) as client:
            ones, dtype = client.run("job.py:ones")
        print(type(ones).__name__, ones.dtype, ones.tolist(), dtype)
    """
    command = [sys.executable, write("main.py", program), os.fspath(shared_cluster.address)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "ndarray bfloat16 [1.0, 1.0] bfloat16\n", done.stderr
