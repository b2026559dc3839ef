import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from opscope.hooks import capture, wrap_primitive


def names(trace):
    return [record.name for record in trace]


def gradients_of(entries):
    return [entry and entry.value.tolist() for entry in entries]


def test_a_function_a_method_and_an_operator_are_the_same_op(kit, values):
    a, b = values(3, 3), values(3, 3)
    x, y = kit.tensor(a), kit.tensor(b)
    with capture(tensors=True) as trace:
        kit.ops.matmul(x, y), x.matmul(y), x @ y
    assert names(trace) == [f"matmul.{number}.forward" for number in range(3)]
    for record in trace:
        assert_array_equal([entry.value for entry in record.inputs], [a, b])
        assert_allclose(record.outputs[0].value, a @ b, atol=1e-6)


def test_operators_and_indexing_have_their_functions_names(kit, values):
    x = kit.tensor(values(2, 3))
    with capture() as trace:
        x + 1, 1 - x, x * x, x / 2, x**2, -x, x < 0, x[0], x.shape, len(x), x.ndim, kit.numpy(x).sum()
    ops = [record.op for record in trace if record.op != "detach"]
    assert ops == ["add", "sub", "mul", "div", "pow", "neg", "lt", "getitem"]


def test_a_name_imported_before_the_capture_is_seen(kit, values):
    softmax, x = kit.functional.softmax, kit.tensor(values(2, 3))
    with capture() as trace:
        softmax(x, -1)
    assert names(trace) == ["softmax.0.forward"]
    assert -1 in trace[0].arguments.values()


def test_a_record_has_its_module_and_the_users_line(kit, values):
    class Block(kit.Module):
        def __init__(self):
            super().__init__()
            self.act = kit.ReLU()

        def forward(self, x):
            return self.act(x).tanh()

    model = kit.Sequential(Block(), Block())
    with capture() as trace:
        kit.gradients(lambda x: model(x).sum(), kit.tensor(values(2)))
    line = Block.forward.__code__.co_firstlineno + 1
    for name, module in [("relu.0", "0.act"), ("tanh.0", "0"), ("relu.1", "1.act"), ("tanh.1", "1")]:
        for record in trace[f"{name}.forward"], trace[f"{name}.backward"]:
            assert (record.module, record.file, record.line) == (module, __file__, line)
    assert trace["tanh.0.forward"].inputs[0].producer == "relu.0.forward"


def test_a_write_keeps_its_input_as_it_was(kit):
    x = kit.tensor(np.zeros(2, np.float32))
    with capture(tensors=True) as trace:
        x[0] = 5.0
        x.exp()
    written = trace["setitem.0.forward"]
    assert (written.inputs[0].value.tolist(), written.changed[0].value.tolist()) == ([0, 0], [5, 0])
    assert trace["exp.0.forward"].inputs[0].producer == written.name


@pytest.mark.parametrize("outputs", [1, 2, 4])
@pytest.mark.parametrize("inputs", [1, 2, 4])
def test_a_wrapped_op_has_one_backward_record_in_argument_order(kit, inputs, outputs):
    def spread(*xs):
        results = [sum(x * 10.0**i for i, x in reversed(list(enumerate(xs)))) * 1.0 for _ in range(outputs)]
        return results[0] if outputs == 1 else tuple(results)

    def loss(*xs):
        results = wrap_primitive(spread, "Spread")(*xs)
        return sum((y * (o + 1.0)).sum() for o, y in enumerate([results] if outputs == 1 else results))

    with capture(tensors=True, ops="Spread") as trace:
        kit.gradients(loss, *(kit.tensor(np.ones(1, np.float32)) for _ in range(inputs)))
    assert names(trace) == ["Spread.0.forward", "Spread.0.backward"]
    assert gradients_of(trace[1].grad_outputs) == [[o + 1] for o in range(outputs)]
    assert gradients_of(trace[1].grad_inputs) == [
        [10**i * outputs * (outputs + 1) / 2] for i in range(inputs)
    ]


@pytest.mark.parametrize("used", [0, 1])
def test_an_unused_output_has_no_gradient(kit, used):
    both = wrap_primitive(lambda x, y: (x * 2, y * 3), "Both")
    ones = [kit.tensor(np.ones(1, np.float32)) for _ in range(2)]
    with capture(tensors=True) as trace:
        kit.gradients(lambda x, y: both(x.abs(), y.abs())[used].sum(), *ones)
    record = trace["Both.0.backward"]
    assert gradients_of(record.grad_outputs) == [[[1], None], [None, [1]]][used]
    assert gradients_of(record.grad_inputs) == [[[2], None], [None, [3]]][used]
    assert [name for name in names(trace) if name.endswith("backward")][-2:] == [
        record.name,
        f"abs.{used}.backward",
    ]


def test_an_unused_part_of_a_split_has_no_gradient(kit):
    with capture(tensors=True) as trace:
        kit.gradients(lambda x: x.split(1)[2].sum(), kit.tensor(np.ones(4, np.float32)))
    assert gradients_of(trace["split.0.backward"].grad_outputs) == [None, None, [1], None]
    assert gradients_of(trace["split.0.backward"].grad_inputs) == [[0, 0, 1, 0]]


def test_each_op_that_a_tensor_feeds_has_its_own_share(kit):
    def loss(x):
        shared = x.abs()
        return (shared * 2 + shared * 5).sum()

    with capture(tensors=True) as trace:
        kit.gradients(loss, kit.tensor(np.ones(1, np.float32)))
    assert gradients_of(trace["mul.0.backward"].grad_inputs) == [[2]]
    assert gradients_of(trace["mul.1.backward"].grad_inputs) == [[5]]
    assert gradients_of(trace["abs.0.backward"].grad_outputs) == [[7]]


def test_a_tensor_given_twice_has_two_shares(kit):
    with capture(tensors=True) as trace:
        kit.gradients(lambda x: (x / x).sum(), kit.tensor(np.full(1, 2, np.float32)))
    assert gradients_of(trace["div.0.backward"].grad_inputs) == [[0.5], [-0.5]]


def test_cat_has_a_gradient_for_each_tensor_of_its_list(kit):
    weights, constant = kit.tensor(np.arange(6, dtype=np.float32)), kit.tensor(np.ones(1, np.float32))
    x, y = kit.tensor(np.ones(2, np.float32)), kit.tensor(np.ones(3, np.float32))
    with capture(tensors=True) as trace:
        kit.gradients(lambda x, y: (kit.ops.cat([y, constant, x]) * weights).sum(), x, y)
    assert gradients_of(trace["cat.0.backward"].grad_inputs) == [[0, 1, 2], None, [4, 5]]


def test_a_wrapped_op_that_closes_over_a_tensor_has_only_its_own_share(kit):
    def loss(x):
        earlier = x * 3
        return wrap_primitive(lambda y: y + earlier, "Closure")(x).sum()

    with capture(tensors=True) as trace:
        kit.gradients(loss, kit.tensor(np.ones(1, np.float32)))
    assert gradients_of(trace["Closure.0.backward"].grad_inputs) == [[1]]


def test_a_wrapped_op_is_numbered_hides_its_inside_and_passes_other_arguments_on(kit, values):
    scale = wrap_primitive(lambda x, factor, *, label: (x * factor, label), "Scale")
    x = kit.tensor(values(2))
    with capture() as trace:
        labels = [scale(x, 2, label="first")[1], scale(x, 3, label=None)[1]]
    assert labels == ["first", None]
    assert names(trace) == ["Scale.0.forward", "Scale.1.forward"]
    assert trace[0].arguments == {1: 2, "label": "first"}
    assert_array_equal(kit.numpy(scale(x, 2, label="")[0]), kit.numpy(x) * 2)
    assert len(trace) == 2


def test_a_wrapped_ops_exception_passes_unchanged_and_its_inputs_are_kept(kit):
    error = KeyError("no such kernel")

    def failing(x):
        raise error

    x = kit.tensor(np.float32([1, 2]))
    with pytest.raises(KeyError) as raised, capture(tensors=True) as trace:
        wrap_primitive(failing, "Failing")(x)
    assert raised.value is error
    assert trace["Failing.0.forward"].inputs[0].value.tolist() == [1, 2]
    assert "no such kernel" in trace["Failing.0.forward"].error


def test_a_failing_op_is_recorded_with_its_error(kit, values):
    x = kit.tensor(values(2, 3))
    with pytest.raises((RuntimeError, ValueError)), capture() as trace:
        x @ x
    assert trace["matmul.0.forward"].error


def test_a_custom_function_is_recorded_under_its_own_name(kit):
    class Odd(kit.Function):
        @staticmethod
        def forward(ctx, x, factor, y):
            return x + y

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 7, None, gradient * 9

    ones = [kit.tensor(np.ones(1, np.float32)) for _ in range(2)]
    with capture(tensors=True) as trace:
        kit.gradients(lambda x, y: Odd.apply(x, 2, y).sum(), *ones)
    assert gradients_of(trace["Odd.0.backward"].grad_inputs) == [[7], [9]]


def test_training_is_bit_identical_under_capture(kit, network, values):
    x = values(*network(kit)[1])

    def train():
        kit.seed(1)
        model = network(kit)[0]
        step = kit.trainer(model)
        losses = [step(kit.tensor(x)) for _ in range(2)]
        return [kit.numpy(each).tobytes() for each in (*losses, *kit.weights(model), kit.ops.rand(3))]

    plain = train()
    with capture(tensors=True) as trace:
        assert train() == plain
    assert {(record.step, record.phase) for record in trace} >= {(0, "backward"), (1, "backward")}


def test_an_optimizer_ends_a_step_and_steps_can_be_chosen(kit, values):
    step, x = kit.trainer(kit.Linear(3, 2)), kit.tensor(values(4, 3))
    with capture(steps=[0, 2], ops="mean") as trace:
        for _ in range(4):
            step(x)
    expected = [(number, f"mean.0.{phase}") for number in (0, 2) for phase in ("forward", "backward")]
    assert [(record.step, record.name) for record in trace] == expected


def test_nothing_is_recorded_while_paused(kit, values):
    x = kit.tensor(values(2))
    with capture() as trace:
        trace.pause()
        x.sin()
        trace.resume()
        x.cos()
    assert names(trace) == ["cos.0.forward"]


def test_module_level_records_each_modules_gradients(kit):
    model = kit.Sequential(kit.ReLU(), kit.Linear(2, 1))
    with capture(level="module", tensors=True) as trace:
        (found,) = kit.gradients(lambda x: model(x).sum(), kit.tensor(np.float32([[1, -1]])))
    backward = {record.module: record for record in trace if record.phase == "backward"}
    assert_array_equal(backward["1"].grad_inputs[0].value, kit.numpy(kit.weights(model)[0]))
    assert_array_equal(backward["0"].grad_inputs[0].value, kit.numpy(found))
    assert_array_equal(backward[""].grad_inputs[0].value, kit.numpy(found))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_region_has_its_backward_records(kit, values, reentrant):
    model, x = kit.Sequential(kit.Linear(3, 3), kit.ReLU()), kit.tensor(values(2, 3))
    plain = kit.gradients(lambda x: model(x).square().sum(), x)
    with capture(ops="relu") as trace:
        found = kit.gradients(lambda x: kit.checkpointed(model, x, reentrant).square().sum(), x)
    assert_array_equal(kit.numpy(found[0]), kit.numpy(plain[0]))
    assert [record.module for record in trace if record.phase == "backward"] == ["1"]
    assert not trace[0].recomputed


def test_every_patch_is_undone_after_an_exception(kit, values):
    def snapshot():
        modules = [module for name, module in list(sys.modules.items()) if name.split(".")[0] == kit.name]
        found = {(id(m), name): value for m in modules for name, value in list(vars(m).items())}
        for owner in [value for value in found.values() if issubclass(type(value), type)]:
            found.update({(id(owner), name): value for name, value in vars(owner).items()})
        functions = {key: value for key, value in found.items() if type(value) is type(snapshot)}
        return {key: (function, function.__code__) for key, function in functions.items()}

    x = kit.tensor(values(2))
    with capture():  # Whatever the adapter imports is there from now on.
        kit.ReLU()(x)
    before = snapshot()
    with pytest.raises(ZeroDivisionError), capture():
        assert snapshot() != before
        kit.ReLU()(x)
        raise ZeroDivisionError
    assert snapshot() == before
