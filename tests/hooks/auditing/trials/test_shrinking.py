import numpy as np

from opscope.hooks.auditing.trials.shrinking import shrink
from opscope.hooks.ops.arguments import TensorSlot
from opscope.hooks.ops.call import OpCall
from opscope.hooks.tensors.guards import contiguous_strides


def call_of(*inputs, more=(), **fields):
    slots = [TensorSlot(position, "numpy") for position in range(len(inputs))]
    fields.setdefault("strides", [contiguous_strides(array.shape) for array in inputs])
    return OpCall("numpy", "op", "numpy.op", ((*slots, *more), {}), list(inputs), **fields)


def smallest(call, is_faulty, is_valid=lambda call: True):
    def fails(trial):
        return trial if is_valid(trial) and is_faulty(trial) else None

    shrunk, failure = shrink(call, call, fails, is_valid)
    assert failure is shrunk
    return shrunk


def test_it_finds_the_length_at_which_a_fault_begins_and_keeps_a_product_valid():
    call = smallest(
        call_of(np.ones((7, 1000)), np.ones((1000, 7))),
        lambda call: call.inputs[0].shape[1] > 256,
        lambda call: call.inputs[0].shape[1] == call.inputs[1].shape[0],
    )
    assert [array.shape for array in call.inputs] == [(1, 257), (257, 1)]


def test_it_finds_the_one_element_that_matters():
    call = smallest(call_of(np.arange(600.0).reshape(20, 30)), lambda call: (call.inputs[0] == 437).any())
    assert call.inputs[0].tolist() == [[437]]


def test_it_keeps_only_the_layout_that_matters():
    call = smallest(
        call_of(np.ones((9, 9)), np.ones((9, 9)), strides=[(1, 12), (1, 9)], offsets={0: 1, 1: 1}),
        lambda call: call.strides[0][1] > call.inputs[0].shape[0] > 1 and call.inputs[0].shape[1] > 1,
        lambda call: call.inputs[0].shape == call.inputs[1].shape,
    )
    assert (call.inputs[0].shape, call.strides, call.offsets) == ((2, 2), [(1, 5), (2, 1)], {0: 0, 1: 0})


def test_a_shape_among_the_arguments_follows_its_axis():
    call = smallest(
        call_of(np.ones((4, 100)), more=[(100,)]),
        lambda call: call.inputs[0].shape[1] >= 33,
        lambda call: call.template[0][1] == call.inputs[0].shape[1:],
    )
    assert (call.inputs[0].shape, call.template[0][1]) == ((1, 33), (33,))
