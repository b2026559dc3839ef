"""Looking records up, printing a trace and exporting it."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
from safetensors import deserialize

from opscope.hooks import capture, wrap_primitive

negate = wrap_primitive(np.negative, "negate")


def traced(*arrays, name="negate", tensors=True):
    with capture(tensors=tensors) as trace:
        for array in arrays:
            wrap_primitive(np.negative, name)(array)
    return trace


def test_records_can_be_looked_up_while_the_capture_runs():
    with capture() as trace:
        assert "negate.0.forward" not in trace
        negate(np.ones(1))
        assert trace["negate.0.forward"] is trace[-1]


def test_a_dropped_trace_frees_its_values_without_a_garbage_collection():
    gc.disable()
    try:
        trace = traced(np.ones(3))
        elements = weakref.ref(trace[0].outputs[0].value.base)
        assert elements() is not None
        del trace
        assert elements() is None
    finally:
        gc.enable()


def test_a_missing_name_is_answered_with_those_like_it():
    with pytest.raises(KeyError, match=r"no record negat.0.forward; it has negate.0.forward"):
        traced(np.ones(1))["negat.0.forward"]


def test_a_trace_prints_as_a_table_of_its_two_ends():
    lines = repr(traced(np.float32([3, 4, np.nan]), *[np.ones(1)] * 99)).splitlines()
    assert lines[0].startswith("Trace of 100 records, on cpu, with values")
    assert lines[1].split() == ["step", "record", "source", "tensor", "min", "max", "mean", "norm", "remarks"]
    assert lines[2].split()[3:] == ["float32[3]", "-4", "-3", "-3.5", "5", "1", "NaN"]
    assert (len(lines), lines[-1].split()[1]) == (23, "negate.99.forward")


def test_a_name_stays_text_in_a_terminal_and_in_a_notebook():
    trace = traced(np.ones(1), name="<script>\x1b[2J")
    assert "<script>\\x1b[2J.0.forward" in repr(trace)
    assert "&lt;script&gt;" in trace._repr_html_()
    assert "<script>" not in trace._repr_html_()


def test_pandas_gets_a_row_for_each_tensor():
    pytest.importorskip("pandas")
    table = traced(np.float32([3, 4])).to_pandas()
    assert table[["name", "role", "shape", "min", "norm"]].values.tolist() == [
        ["negate.0.forward", "inputs", (2,), 3, 5],
        ["negate.0.forward", "outputs", (2,), -4, 5],
    ]


def test_safetensors_gets_every_value_in_row_major_order(tmp_path):
    arrays = np.arange(6.0).reshape(2, 3).T, np.ones(3, ml_dtypes.bfloat16), np.array(1j), np.empty((0, 2))
    traced(*arrays).to_safetensors(tmp_path / "values.safetensors")
    found = dict(deserialize((tmp_path / "values.safetensors").read_bytes()))
    forms = [("F64", [3, 2]), ("BF16", [3]), ("F64", [2]), ("F64", [0, 2])]
    assert len(found) == 8
    for number, (array, form) in enumerate(zip(arrays, forms, strict=True)):
        tensor = found[f"0/negate.{number}.forward/inputs.0"]
        assert (tensor["dtype"], tensor["shape"], bytes(tensor["data"])) == (*form, array.tobytes())


def test_exporting_values_that_were_not_kept_says_how_to_keep_them(tmp_path):
    with pytest.raises(ValueError, match="tensors=True"):
        traced(np.ones(1), tensors=False).to_safetensors(tmp_path / "values.safetensors")
