"""`capture` and `wrap_primitive` with NumPy alone."""

import collections
import dataclasses
import subprocess
import sys

import cloudpickle
import numpy as np
import pytest

from opscope import hooks
from opscope.hooks import capture, wrap_primitive
from opscope.hooks.ops.arguments import Constant, Opaque

pytestmark = pytest.mark.numpy1

total = wrap_primitive(np.sum, "total")


def names(trace):
    return [record.name for record in trace]


def test_a_numpy_function_is_one_op_with_its_arguments_and_its_line():
    x = np.arange(6.0).reshape(2, 3)
    with capture(tensors=True) as trace:
        total(x, axis=0, dtype=np.float32)
        assert total(x) == 15
    assert names(trace) == ["total.0.forward", "total.1.forward"]
    assert trace[0].arguments == {"axis": 0, "dtype": Constant("dtype", "float32")}
    assert [record.outputs[0].value.tolist() for record in trace] == [[3, 5, 7], 15]
    assert (trace[1].file, trace[1].line) == (__file__, trace[0].line + 1)


def test_a_kept_value_is_a_read_only_copy_that_records_share():
    x = np.ones(3)
    with capture(tensors=True) as trace:
        total(x), total(x.copy())
    x[:] = 0
    first, second = (record.inputs[0].value for record in trace)
    assert first.tolist() == [1, 1, 1]
    assert np.shares_memory(first, second)
    assert not first.flags.writeable


def test_values_are_not_kept_by_default():
    with capture() as trace:
        total(np.ones(4))
    assert (trace[0].inputs[0].value, trace[0].inputs[0].norm) == (None, 2)


def test_a_kernels_write_to_its_argument_is_found():
    x, out = np.ones(2), np.zeros(2)
    with capture(tensors=True) as trace:
        wrap_primitive(np.copyto)(out, x)
    assert [entry.value.tolist() for entry in trace[0].inputs] == [[0, 0], [1, 1]]
    assert list(trace[0].changed) == [0]
    assert trace[0].outputs[0].value.tolist() == [1, 1]


def test_tensors_are_found_inside_containers_in_order():
    pair = collections.namedtuple("Pair", "a b")
    box = dataclasses.make_dataclass("Box", ["inside"])
    a, b, c, d = (np.full(1, float(number)) for number in range(4))
    loop = []
    loop.append(loop)
    with capture() as trace:
        wrap_primitive(lambda *args, **kwargs: (kwargs, args))([a, pair(b, "text")], box(c), loop, k={"d": d})
    assert [entry.max for entry in trace[0].inputs] == [0, 1, 2, 3]
    assert [entry.max for entry in trace[0].outputs] == [3, 0, 1, 2]


def test_other_objects_and_long_lists_are_kept_by_their_type_alone():
    with capture() as trace:
        wrap_primitive(lambda *_: None, "op")(object(), [[0] * 100] * 100, np.array(["text"]))
    assert trace[0].arguments == {0: Opaque("object"), 1: Opaque("list")}
    assert trace[0].inputs[0].summary is None


def test_an_op_inside_another_is_part_of_it():
    with capture() as trace:
        wrap_primitive(lambda x: total(x) * 2, "outer")(np.ones(2))
    assert names(trace) == ["outer.0.forward"]


def test_a_wrapped_function_can_be_a_method_and_can_be_pickled():
    class Layer:
        double = wrap_primitive(lambda self, x: x * 2, "double")

    copy = cloudpickle.loads(cloudpickle.dumps(Layer))
    with capture() as trace:
        assert copy().double(np.ones(1)) == 2
    assert names(trace) == ["double.0.forward"]


def test_code_without_the_trace_can_end_steps_and_pause():
    def run():
        for switch in (hooks.step, hooks.pause, hooks.step, hooks.resume):
            switch()
            total(np.ones(1))

    run()
    with capture() as trace:
        run()
    assert [record.step for record in trace] == [1, 2]


def test_a_capture_inside_another_takes_its_ops_and_the_outer_says_so():
    with capture() as outer:
        with capture() as inner:
            total(np.ones(1))
        total(np.ones(2))
    assert [[record.inputs[0].shape for record in trace] for trace in (inner, outer)] == [[(1,)], [(2,)]]
    assert "inside this one" in outer.notes[0]


@pytest.mark.parametrize(("ranks", "records"), [([1, 3], 1), (0, 0)])
def test_only_the_chosen_ranks_record(monkeypatch, ranks, records):
    monkeypatch.setenv("RANK", "3")
    with capture(ranks=ranks) as trace:
        total(np.ones(1))
    assert (len(trace), trace.header["rank"]) == (records, 3)


@pytest.mark.parametrize(
    ("mistake", "error", "advice"),
    [
        (lambda: wrap_primitive("name", np.sum), TypeError, "function first"),
        (lambda: wrap_primitive(np.sum, ""), ValueError, "not empty"),
        (lambda: wrap_primitive(np.sum, "op", reference="sum"), TypeError, "must be a function"),
        (lambda: capture(level="layer").__enter__(), ValueError, "'op' or 'module'"),
        (lambda: capture(phases="both").__enter__(), ValueError, "'forward' or 'backward'"),
        (lambda: capture(steps=[-1]).__enter__(), ValueError, "count from 0"),
        (lambda: hooks.Trace().step(), RuntimeError, "has ended"),
    ],
)
def test_a_mistake_gets_advice(mistake, error, advice):
    with pytest.raises(error, match=advice):
        mistake()


def test_a_framework_is_not_imported_but_is_seen_from_the_moment_it_is():
    program = """
import sys
from opscope.hooks import capture
with capture() as trace:
    assert "torch" not in sys.modules and "zmq" not in sys.modules
    import torch
    torch.ones(1, requires_grad=True).exp().backward()
print(*(record.name for record in trace), "torch" in trace.header["versions"])
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "ones.0.forward exp.0.forward exp.0.backward True\n", done.stderr
