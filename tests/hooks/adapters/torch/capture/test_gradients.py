"""Each backward record is checked against its op, run again alone from the recorded inputs."""

import gc
import weakref

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from opscope.hooks import capture, wrap_primitive
from opscope.hooks.ops.arguments import fill
from opscope.hooks.recording.recorder import Recorder
from opscope.hooks.recording.sink import Sink


def leaf(*shape):
    return torch.randn(*shape, dtype=torch.float64).requires_grad_()


def values(entries):
    return [entry and entry.value.tolist() for entry in entries]


def gradients_alone(forward, backward):
    inputs = [torch.tensor(entry.value).requires_grad_(entry.requires_grad) for entry in forward.inputs]
    copies = [each.clone() for each in inputs]
    for position, earlier in backward.repeats.items():
        copies[position] = copies[earlier]
    function = torch
    for name in forward.function.split(".")[1:]:
        function = getattr(function, name)
    args, kwargs = fill(
        (forward.args, forward.kwargs), copies, lambda constant: getattr(torch, constant.name)
    )
    result = (function if callable(function) else function.__get__)(*args, **kwargs)
    outputs = [copies[0]] if result is None else [result] if torch.is_tensor(result) else result
    pairs = [(y, torch.tensor(g.value)) for y, g in zip(outputs, backward.grad_outputs, strict=True) if g]
    torch.autograd.backward(*zip(*pairs, strict=True))
    return [each.grad for each in inputs]


def two_consumers(x, w, b):
    h = x.tanh()
    return h.sin() + h.exp()


def in_place_on_a_base(x, w, b):
    return (x * 2).add_(x).mul_(3).relu_()


def in_place_on_the_view_that_linear_returns(x, w, b):
    return F.relu(F.linear(x, w, b), inplace=True)


def view_used_before_and_after_a_write(x, w, b):
    h = F.linear(x, w, b)
    return h + 1 + h.mul_(2)


def write_to_a_slice(x, w, b):
    h = x * 1
    h[0, 1:].mul_(b[0].detach()).add_(b)
    return h


def write_to_a_transposed_view(x, w, b):
    h = x * 1
    view = h.transpose(0, 2).sigmoid_()
    return view.sum() + h


def assignments(x, w, b):
    h = torch.zeros_like(x)
    h[0] = x[1]
    h[1][[0, 2]] = w[:2]
    h[0][1].copy_(b)
    return h


def one_slice_into_another(x, w, b):
    h = x * 1
    h[0].add_(h[1])
    return h


def repeated_inputs(x, w, b):
    return (
        (x * x).sum() + F.linear(w, w).sum() + torch.einsum("ij,jk->ik", w, w).sum() + torch.cat([b, b]).sum()
    )


def broadcasts_and_properties(x, w, b):
    return (x + b) @ w.T @ w.mT - (1 - x) / (2 + b.abs()) ** 2


def several_outputs(x, w, b):
    first, _, last = x.unbind(1)
    variance, mean = torch.var_mean(x, -1)
    return (first * last).sum() + variance.sum() + x.max(0).values.sum() + mean.sum()


def attention(x, w, b):
    packed = torch.cat([w, w * 2, w * 3])
    return F.multi_head_attention_forward(x, x, x, 4, 2, packed, None, None, None, False, 0.0, w, b)[0]


@pytest.mark.parametrize(
    "program",
    [
        *(two_consumers, in_place_on_a_base, in_place_on_the_view_that_linear_returns),
        *(view_used_before_and_after_a_write, write_to_a_slice, write_to_a_transposed_view, assignments),
        *(one_slice_into_another, repeated_inputs, broadcasts_and_properties, several_outputs, attention),
    ],
)
def test_a_backward_record_holds_the_ops_own_share(program):
    def gradients():
        torch.manual_seed(0)
        leaves = leaf(2, 3, 4), leaf(4, 4), leaf(4)
        program(*leaves).cos().sum().backward()
        return [each.grad if each.grad is None else each.grad.numpy().tobytes() for each in leaves]

    with capture(tensors=True) as trace:
        captured = gradients()
    assert captured == gradients()
    forwards = {record.id: record for record in trace}
    backwards = [record for record in trace if record.phase == "backward"]
    for record in backwards:
        assert record.caveat is None
        expected = gradients_alone(forwards[record.forward_id], record)
        for entry, gradient in zip(record.grad_inputs, expected, strict=True):
            assert (entry is None) == (gradient is None), record
            if entry:
                assert_allclose(entry.value, gradient, rtol=1e-12, atol=1e-14, err_msg=record.name)
    only_views = {"getitem", "transpose"}  # A later write may route the gradient around a view.
    silent = {r.op for r in trace if r.differentiable and r.id not in {b.forward_id for b in backwards}}
    assert silent <= only_views | ({"view", "mean"} if program is attention else set())


def test_the_gradient_reaches_a_linear_whose_output_is_changed_in_place():
    x, w, b = leaf(2, 3, 4), leaf(5, 4), leaf(5)
    with capture(tensors=True) as trace:
        F.linear(x, w, b).relu_().sum().backward()
    record = trace["linear.0.backward"]
    assert_array_equal(record.grad_outputs[0].value, (F.linear(x, w, b) > 0).numpy())
    assert values(record.grad_inputs) == [each.grad.tolist() for each in (x, w, b)]


@pytest.mark.parametrize("autocast", [False, True])
def test_each_use_of_a_tied_weight_has_its_own_share(autocast):
    layer, (x, y) = nn.Linear(4, 4, bias=False), torch.randn(2, 3, 4)

    def loss(*inputs):
        with torch.autocast("cpu", enabled=autocast):
            return sum(layer(each).float().square().sum() for each in inputs)

    with capture(tensors=True) as trace:
        loss(x, y).backward()
    for number, alone in enumerate((x, y)):
        record = trace[f"linear.{number}.backward"]
        assert_array_equal(record.grad_inputs[1].value, torch.autograd.grad(loss(alone), layer.weight)[0])
        assert record.grad_inputs[1].dtype == "float32"
        assert record.precision == ({"autocast": "bfloat16"} if autocast else {})


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_is_recomputed_in_sight_and_keeps_its_gradients(reentrant):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5), nn.Tanh())

        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=reentrant)

    def gradient():
        torch.manual_seed(0)
        model = Model()
        model(torch.ones(2, 4, requires_grad=True)).sum().backward()
        return model.block[0].weight.grad

    with capture(tensors=True, modules="block") as trace:
        captured = gradient()
    assert torch.equal(captured, gradient())
    first, again, backward = (record for record in trace if record.op == "linear")
    assert (first.recomputed, again.recomputed, again.module) == (False, True, "block.0")
    assert again.outputs[0].content_id == first.outputs[0].content_id
    assert_array_equal(backward.grad_inputs[1].value, captured)
    assert not any(record.error for record in trace)


def test_an_op_that_makes_no_node_has_no_backward_record():
    x = leaf(2)
    with capture() as trace:
        x.exp().contiguous().to(x.dtype).sum().backward()
    assert [record.op for record in trace if record.phase == "backward"] == ["sum", "exp"]
    assert trace["sum.0.forward"].inputs[0].producer == "exp.0.forward"


def test_an_output_that_the_op_also_uses_has_only_the_gradient_from_outside():
    def both(x):
        doubled = x * 2
        return doubled, doubled * 3

    x = leaf(1)
    with capture(tensors=True) as trace:
        first, second = wrap_primitive(both)(x)
        (first * 5 + second * 7).backward()
        wrap_primitive(both)(x)[1].backward()
    assert values(trace["both.0.backward"].grad_outputs) == [[5], [7]]
    assert values(trace["both.0.backward"].grad_inputs) == [[52]]
    assert values(trace["both.1.backward"].grad_outputs) == [None, [1]]


def test_a_custom_backward_that_overwrites_its_gradient_has_it_recorded_first():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 3

        @staticmethod
        def backward(ctx, gradient):
            return gradient.mul_(3)

    with capture(tensors=True) as trace:
        (Scale.apply(leaf(1)) * 2).backward()
    record = trace["Scale.0.backward"]
    assert (values(record.grad_outputs), values(record.grad_inputs)) == ([[2]], [[6]])


def test_a_backward_that_raises_keeps_its_gradients_and_its_error():
    class Broken(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            raise OverflowError("no room")

    with pytest.raises(OverflowError), capture(tensors=True) as trace:
        (Broken.apply(leaf(1)) * 2).backward()
    assert (trace[-1].name, trace[-1].error) == ("Broken.0.backward", "OverflowError: no room")
    assert values(trace[-1].grad_outputs) == [[2]]


def test_each_pass_through_a_kept_graph_has_its_records():
    x, w = leaf(3, 2), leaf(2, 2)
    with capture(tensors=True, ops="linear", phases="backward") as trace:
        loss = F.linear(x, w).sum()
        (of_x,) = torch.autograd.grad(loss, x, retain_graph=True)
        (of_w,) = torch.autograd.grad(loss * 2, w)
    assert [values(record.grad_inputs) for record in trace] == [[of_x.tolist(), None], [None, of_w.tolist()]]


def second_order(x):
    (slope,) = torch.autograd.grad(
        wrap_primitive(lambda x: x.sin().exp(), "Op")(x).sum(), x, create_graph=True
    )
    slope.sum().backward()


def write_to_one_of_two_views(x):
    first, second = wrap_primitive(lambda x: (lambda h: (h[0], h[1]))(x * 2), "Op")(x)
    (first + 1 + first.mul_(2) + second).backward()


def write_that_is_not_returned(x):
    h = x * 1
    (wrap_primitive(lambda h: h.mul_(2).sum(), "Op")(h) + h.sum()).backward()


@pytest.mark.parametrize("program", [second_order, write_to_one_of_two_views, write_that_is_not_returned])
def test_gradients_that_are_not_known_to_be_the_ops_own_say_so(program):
    with capture(ops="Op") as trace:
        program(leaf(2))
    assert trace[-1].phase == "backward"
    assert trace[-1].caveat


def test_a_gradient_names_the_records_that_added_to_it():
    w = leaf(2)
    with capture() as trace:
        h = w.exp()
        (h.sin() + h.cos()).sum().backward()
        w.grad.norm()
    shares = {trace["sin.0.backward"].id, trace["cos.0.backward"].id}
    assert set(trace["exp.0.backward"].grad_outputs[0].producer_ids) == shares
    assert trace["norm.0.forward"].inputs[0].producer == "exp.0.backward"


def test_capture_keeps_no_tensor_or_graph_alive():
    class Releases(Sink):
        def __init__(self):
            self.waiting = set()

        def add(self, record, call):
            if record.differentiable:
                self.waiting.add(record.id)

        def release(self, forward_id):
            self.waiting.remove(forward_id)

    model, sink = nn.Linear(4, 4), Releases()
    gc.disable()
    try:
        with Recorder(sink):
            hidden = model(torch.ones(2, 3, 4)).relu_()
            hidden.square().sum().backward()
            assert len(sink.waiting) == 2
            references = [weakref.ref(each) for each in (hidden, model, model.weight)]
            del hidden, model
            assert [reference() for reference in references] == [None] * 3
            assert not sink.waiting
    finally:
        gc.enable()


def test_a_complex_gradient_is_recorded_as_autograd_gives_it():
    z = torch.randn(3, dtype=torch.complex64, requires_grad=True)
    with capture(tensors=True) as trace:
        (z.conj() * 2j).imag.sum().backward()
    assert_array_equal(trace["conj.0.backward"].grad_inputs[0].value, z.grad.resolve_conj())
    assert_array_equal(trace["conj.0.forward"].outputs[0].value, np.conj(z.detach().numpy()))


def test_a_backward_pass_whose_forward_was_not_captured_is_noted():
    loss = leaf(2).exp().sum()
    with capture() as trace:
        loss.backward()
    assert len(trace) == 0
    assert "forward pass ran outside the capture" in trace.notes[0]
