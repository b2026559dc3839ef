import numpy as np

from opscope.hooks.auditing.trials.layouts import LAYOUTS
from opscope.hooks.ops.arguments import TensorSlot
from opscope.hooks.ops.call import OpCall
from opscope.hooks.tensors.guards import contiguous_strides, guarded, view_of
from opscope.worker.sweep.sizes import LENGTHS
from opscope.worker.sweep.variations import chosen_samples, variations


def sample(op, *inputs, **kwargs):
    slots = tuple(TensorSlot(position, "numpy") for position in range(len(inputs)))
    strides = [contiguous_strides(array.shape) for array in inputs]
    return OpCall("numpy", op, f"numpy.{op}", (slots, kwargs), list(inputs), strides=strides)


def cases_of(call, function):
    def measure(trial):
        try:
            return function(*trial.inputs).size
        except (ValueError, IndexError):
            return None

    return list(variations([call], measure, np.random.default_rng(0)))


def floats(*shape):
    return np.random.default_rng(0).uniform(1, 2, shape).astype(np.float32)


def test_every_length_and_layout_is_tried_and_each_input_fits_its_strides():
    cases = cases_of(sample("matmul", floats(5, 5), floats(5, 5)), np.matmul)
    assert {case.variation for case in cases} >= {*LAYOUTS, *(f"length {length}" for length in LENGTHS)}
    shapes = {(*case.call.inputs[0].shape, case.call.inputs[1].shape[-1]) for case in cases}
    assert {(4097, 3, 3), (3, 4097, 3), (3, 3, 4097), (129, 129, 129)} <= shapes
    for case in cases:
        for array, strides in zip(case.call.inputs, case.call.strides, strict=True):
            seen = view_of(guarded(array, strides, 1, False), array.shape, strides, 1)
            np.testing.assert_array_equal(seen, array)


def test_a_result_that_grows_with_the_square_limits_the_length():
    cases = cases_of(sample("diag", floats(5)), np.diag)
    assert max(len(case.call.inputs[0]) for case in cases) == 129


def test_indices_that_must_be_distinct_stay_so():
    cases = cases_of(sample("index_copy", floats(5, 5), np.arange(4)), lambda x, index: x[index])
    assert all(len({*case.call.inputs[1]}) == len(case.call.inputs[1]) for case in cases)


def test_of_many_samples_the_one_with_a_rare_argument_is_kept():
    samples = [sample("sum", floats(2), axis=0) for _ in range(500)] + [sample("sum", floats(2), axis=-1)]
    chosen = chosen_samples(samples, np.random.default_rng(0))
    assert len(chosen) < 100 and any(call is samples[-1] for call in chosen)


def test_a_result_of_odd_length_is_written_in_place_and_to_out():
    cases = cases_of(sample("exp", floats(8, 8)), np.exp)
    assert {case.variation for case in cases if case.call.inputs[0].size % 2} >= {"in place", "out="}
