import contextlib
import dataclasses
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from opscope.hooks import Trace, capture, wrap_primitive
from opscope.hooks.tensors.summary import summarize
from opscope.hooks.trace import format as form

pytestmark = pytest.mark.numpy1

FIXTURE = Path(__file__).parents[2] / "fixtures" / "trace-v1.opscope"
same = wrap_primitive(lambda x, *args, **kwargs: x, "same")
add = wrap_primitive(np.add)


def contents(trace):
    def plain(value):
        if dataclasses.is_dataclass(value) and hasattr(value, "summary"):
            public = [getattr(value, field.name) for field in dataclasses.fields(value)[:-2]]
            return public, repr(value.summary), None if value.value is None else value.value.tobytes()
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return [plain(item) for item in value] if isinstance(value, list | tuple) else value

    return [[plain(getattr(record, field.name)) for field in dataclasses.fields(record)] for record in trace]


def run():
    same(np.arange(6, dtype=ml_dtypes.bfloat16).reshape(2, 3).T, 2**70, 1j, b"\xff", "\ud800", None, ...)
    same(np.array(np.nan), {1: [slice(1, None)], "k": (True, 0.5)}, dtype=np.dtype("i2"), other=object())
    same(np.empty((0, 2)))
    add(np.ones(2), 1, out=np.zeros(2))
    with contextlib.suppress(ValueError):
        add(np.ones(2), np.ones(3))


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "trace.opscope"


@pytest.mark.parametrize("tensors", [False, True])
def test_a_trace_is_the_same_in_memory_saved_and_streamed(tmp_path, tensors):
    traces = []
    for path in (None, tmp_path / "streamed"):
        with capture(tensors=tensors, path=path) as trace:
            run()
        traces.append(trace)
    traces[0].save(tmp_path / "saved")
    saved = Trace.load(tmp_path / "saved")
    assert contents(saved) == contents(traces[0]) == contents(traces[1])
    assert saved[1].args == traces[0][1].args
    assert (len(saved), saved.cut, saved.header["tensors"]) == (5, False, tensors)


def test_a_file_of_version_1_is_read():
    trace = Trace.load(FIXTURE)
    forward, backward = trace["linear.0.forward"], trace["linear.0.backward"]
    assert (forward.module, forward.file, forward.line, trace.header["device"]) == ("0", "model.py", 2, "cpu")
    assert forward.outputs[0].value.tolist() == [[5, 11]]
    assert [entry and entry.value.tolist() for entry in backward.grad_inputs] == [None, [[1, 2], [1, 2]]]
    assert forward.inputs[1].summary.sketch == pytest.approx(summarize(np.float32([1, 2, 3, 4])).sketch)
    assert trace["to.0.forward", 1].outputs[0].value.dtype == ml_dtypes.bfloat16


def test_a_tensor_is_stored_once_however_often_and_in_whatever_view_it_appears(tmp_path):
    x = np.random.default_rng(0).random((500, 250))
    with capture(tensors=True, path=tmp_path / "trace") as trace:
        same(x), same(x.T), same(x.copy()), same(x.ravel())
    assert x.nbytes < (tmp_path / "trace").stat().st_size < x.nbytes * 1.01
    assert_array_equal(trace[1].outputs[0].value, x.T)


@pytest.mark.skipif(not psutil.LINUX, reason="counts the bytes that the process reads")
def test_opening_one_record_reads_little_else(tmp_path):
    with capture(tensors=True, path=tmp_path / "trace"):
        x = np.zeros(256)
        for _ in range(4200):  # More than one index holds.
            x = add(x, 1)
    before = psutil.Process().io_counters().read_chars
    assert Trace.load(tmp_path / "trace")["add.4100.forward"].outputs[0].value[0] == 4101
    assert psutil.Process().io_counters().read_chars - before < (tmp_path / "trace").stat().st_size / 50


def test_a_file_cut_at_any_byte_opens_up_to_its_last_whole_record(scratch):
    whole, data = contents(Trace.load(FIXTURE)), FIXTURE.read_bytes()
    counts = []
    for length in range(form.START.size, len(data), 7):
        scratch.write_bytes(data[:length])
        trace = Trace.load(scratch)
        assert trace.cut
        assert "cut short" in trace.notes[-1]
        assert contents(trace) == whole[: len(trace)]
        counts.append(len(trace))
    assert counts == sorted(counts)
    assert set(counts) == set(range(len(whole) + 1))


def test_a_cut_trace_is_still_cut_when_saved(tmp_path):
    (tmp_path / "cut").write_bytes(FIXTURE.read_bytes()[:-1])
    cut = Trace.load(tmp_path / "cut")
    cut.save(tmp_path / "cut")
    again = Trace.load(tmp_path / "cut")
    assert (again.cut, again.notes, contents(again)) == (True, cut.notes, contents(cut))


def test_an_open_trace_survives_a_new_capture_to_its_path(tmp_path):
    traces = []
    for number in range(2):
        with capture(tensors=True, path=tmp_path / "trace") as trace:
            same(np.full(1, number))
        traces.append(trace)
    assert [trace[0].inputs[0].value[0] for trace in traces] == [0, 1]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"name,shape\nadd,3\n", "is not an opscope trace"),
        (form.START.pack(form.MAGIC, 2), "version 2.*Upgrade"),
    ],
)
def test_a_file_that_is_no_trace_of_ours_is_refused(scratch, data, message):
    scratch.write_bytes(data)
    with pytest.raises(ValueError, match=message):
        Trace.load(scratch)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_is_an_error_that_names_the_file():
    with pytest.raises(OSError, match=r"No space left.*/dev/full"), capture(path="/dev/full"):
        run()


@settings(max_examples=200)
@given(st.integers(0, FIXTURE.stat().st_size - 1), st.integers(1, 255))
def test_a_damaged_byte_never_gives_a_wrong_record(scratch, position, flip):
    data = bytearray(FIXTURE.read_bytes())
    data[position] ^= flip
    scratch.write_bytes(data)
    try:
        trace = Trace.load(scratch)
        found = contents(trace)
    except ValueError as error:
        assert str(scratch) in str(error)
    else:
        assert found == contents(Trace.load(FIXTURE))[: len(found) if trace.cut else None]


junk = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text(max_size=4)
    | st.binary(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=5,
)


@settings(max_examples=200)
@given(st.data())
def test_a_made_up_frame_with_a_right_checksum_is_read_or_refused(scratch, data):
    whole, frames, offset = FIXTURE.read_bytes(), [], form.START.size
    while offset < len(whole) - form.TAIL.size:
        kind, length, _ = form.HEAD.unpack_from(whole, offset)
        if kind != form.TENSOR:
            frames.append((offset, kind, whole[offset + form.HEAD.size :][:length]))
        offset += form.HEAD.size + length
    offset, kind, body = data.draw(st.sampled_from(frames))
    holder, index = (root := [form.unpack(body)]), 0
    while isinstance(holder[index], list) and holder[index] and data.draw(st.integers(0, 4)):
        holder, index = holder[index], data.draw(st.integers(0, len(holder[index]) - 1))
    holder[index] = data.draw(junk)
    tail = form.TAIL.pack(offset, form.MAGIC)
    scratch.write_bytes(whole[:offset] + form.frame(kind, form.pack(root[0])) + tail)
    try:
        trace = Trace.load(scratch)
        contents(trace), repr(trace), "add.0.forward" in trace
    except ValueError as error:
        assert str(scratch) in str(error)


def test_a_block_that_raises_leaves_the_earlier_file_and_its_own_records(tmp_path):
    with capture(path=tmp_path / "run.opscope"):
        run()
    with pytest.raises(KeyError), capture(path=tmp_path / "run.opscope") as trace:
        same(np.ones(1))
        raise KeyError
    assert (len(trace), trace.path) == (1, str(tmp_path / "run.partial.opscope"))
    assert len(Trace.load(tmp_path / "run.opscope")) == 5
