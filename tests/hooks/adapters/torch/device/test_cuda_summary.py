"""The CUDA kernel's own source and the code that drives it, against a stand-in for the driver.

That checks their logic where there is no card. `test_accelerator.py` has the tests that need one.
"""

import ctypes
import shutil
import subprocess
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

from opscope.hooks.adapters.torch.device import cuda_driver, cuda_summary
from opscope.hooks.tensors.layout import layout_of
from opscope.hooks.tensors.summary import BLOCK, Summary, summarize

X = np.random.default_rng(0).standard_normal((200, 301)).astype(np.float32)
ARRAYS = {
    "two blocks": X[:120],
    "transposed": X[:50].T,
    "scalar": X[0, 0, ...],
    "empty": X[:0],
    "sliced": X.astype(ml_dtypes.bfloat16)[3:9, 1:8],
    "permuted": X[:20].astype("f2").reshape(4, 5, 7, 43).transpose(2, 0, 3, 1),
    "expanded": np.broadcast_to(X[:, :1], (3, 200, 4)),
    "bool": X[0] > 0,
    **{name: (X[0] * 30).astype(int).astype(name) for name in ("int8", "uint8", "int16", "int32", "int64")},
    "huge": X[0] * 1e37,
    "partly finite": np.float32([1, np.nan, 3, np.inf, -np.inf]),
    "never finite": np.float16([np.nan, np.inf]),
}


@pytest.fixture(scope="module")
def library(programs, tmp_path_factory):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    path = tmp_path_factory.mktemp("driver") / "stand_in.so"
    source = programs / "cuda_stand_in.cpp"
    folder = Path(cuda_summary.__file__).parent
    subprocess.run(["c++", "-O1", "-shared", "-fPIC", "-I", folder, source, "-o", path], check=True)
    return path


@pytest.fixture
def driver(library, tmp_path, monkeypatch):
    """`driver("failure")` is one of the stand-in's switches. Each test has a copy of its own."""
    path = shutil.copy(library, tmp_path)
    monkeypatch.setattr(cuda_driver, "_DRIVER", path)
    monkeypatch.setattr(cuda_driver, "_compiled", lambda *_: b"")
    monkeypatch.setattr(cuda_summary, "_current_stream", lambda _: 0)
    monkeypatch.setattr(cuda_summary, "_PAUSES_PER_CHECK", 2)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr("torch.version.cuda", "13.0")
    yield lambda name: ctypes.c_int.in_dll(ctypes.CDLL(path), name)
    cuda_summary.card.cache_clear()


def launch(card, array):
    layout = layout_of(array.shape, tuple(step // array.itemsize for step in array.strides), array.dtype.name)
    return card.summarize(array.ctypes.data, layout.walk)


def assert_summarises(launched, array):
    got, expected = Summary.unpacked(launched()), summarize(array)
    assert_allclose(got[:6], expected[:6], rtol=1e-5)
    assert_allclose(got.sketch, expected.sketch, atol=1e-5 * expected.norm)


def test_the_kernel_gives_the_summaries_that_the_host_does(driver):
    card = cuda_summary.Card(0)
    launches = [launch(card, array) for array in ARRAYS.values()]
    for launched, array in zip(launches, ARRAYS.values(), strict=True):
        assert_summarises(launched, array)
    assert driver("contexts").value == 0


def test_a_block_of_threads_may_take_several_of_elements(driver, monkeypatch):
    monkeypatch.setattr(cuda_summary, "_MOST_BLOCKS", 2)
    array = np.resize(X, 5 * BLOCK + 1)
    assert_summarises(launch(cuda_summary.Card(0), array), array)


def test_summaries_outlast_their_slots(driver, monkeypatch):
    monkeypatch.setattr(cuda_summary, "_SLOTS", 2)
    card, arrays = cuda_summary.Card(0), [np.float32([n]) for n in range(5)]
    launches = [launch(card, array) for array in arrays]
    assert [Summary.unpacked(launched()).max for launched in launches] == [0, 1, 2, 3, 4]


def test_a_copys_target_lives_exactly_until_the_copy_is_done(driver):
    target = np.zeros_like(X[0])
    launched, alive = cuda_summary.Card(0).copy(X.ctypes.data, target), weakref.ref(target)
    del target
    assert_allclose(alive(), X[0])
    launched.wait()
    assert alive() is None


def test_when_the_card_fails_only_what_it_had_finished_is_read(driver):
    card = cuda_summary.Card(0)
    finished = launch(card, X[0])
    card.has_stopped(0)
    queued = launch(card, X[1])
    driver("failure").value = 710
    refused = launch(card, X[2])
    assert_summarises(finished, X[0])
    assert (queued(), refused()) == (None, None)
    with pytest.raises(RuntimeError, match="device-side assert"):
        queued.wait()


def test_a_kernel_that_never_answers_is_not_used(driver, caplog):
    driver("loses_launches").value = 1
    assert cuda_summary.card(0) is None
    assert "never came" in caplog.text


def test_a_kernel_that_is_wrong_is_not_used(driver, monkeypatch, caplog):
    monkeypatch.setattr("opscope.hooks.tensors.summary.summarize", lambda array: summarize(array.T))
    assert cuda_summary.card(0) is None
    assert "in place of" in caplog.text
