"""A watch changes nothing in a run, and keeps little of it."""

import contextlib
import gc
import random
import sys
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from opscope.client import audit, watch

slow = pytest.mark.slow


def test_a_clean_run_is_complete_and_has_the_norms_from_before_clipping(runs):
    model, expected = runs.made(), []

    def loss_of(model, _):
        loss = runs.loss_of(model)
        gradients = torch.autograd.grad(loss, list(model.last.parameters()), retain_graph=True)
        expected.append(float(nn.utils.get_total_norm(gradients)))
        return loss

    first = float(nn.utils.get_total_norm(model.first.parameters()))
    with watch() as report:
        runs.train(model, clip=1e-3, loss_of=loss_of)
    assert report.complete and not report.findings and report.checked == 6
    assert report.norms["modules"].keys() == {"first", "norm", "last"}
    assert report.norms["modules"]["last"]["gradient"] == pytest.approx(expected, rel=1e-3)
    assert report.norms["modules"]["first"]["weight"][0] == pytest.approx(first, rel=1e-3)


@pytest.mark.parametrize(("fault", "every"), [("module", None), pytest.param("", 2, marks=slow)])
def test_replays_leave_the_run_bit_for_bit_as_it_was(runs, fault, every):
    def run():
        model = runs.made(runs.NoisyNet)
        optimizer = runs.train(model, fault, micro=2, clip=1.0)
        return runs.state_of(model, optimizer), model.calls, model.seen

    with watch(every=every, keep_going=True, repro=None) as report:
        watched = run()
    assert watched == run()
    assert [finding.op for finding in report.findings] == ["log"] * bool(fault)
    assert str(report).endswith(f"6 steps watched, {3 if every else 1} audited")


@slow
@pytest.mark.parametrize(
    "mask",
    [
        lambda: nn.functional.dropout(torch.ones(()), 0.02),
        lambda: float(random.random() > 0.02),
        lambda: float(np.random.rand() > 0.02),
    ],
    ids=["torch", "python", "numpy"],
)
def test_a_replay_draws_the_same_random_numbers(runs, mask):
    class Fragile(nn.Linear):
        def forward(self, x):
            return super().forward(x) / (mask() + (step < 20))

    optimizer = torch.optim.SGD((model := runs.made(lambda: Fragile(1, 1), seed=3)).parameters(), lr=0)
    with watch(repro=None) as report:
        for step in range(1000):  # noqa: B007
            model(torch.ones(1)).backward()
            optimizer.step()
    assert report.findings[0].op == "div" and report.findings[0].step >= 20


def test_each_step_waits_for_the_device_once(runs):
    model = runs.made()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    reads = []

    def count(frame, event, function):
        if event == "c_call" and function.__name__ in ("tolist", "item", "cpu", "numpy", "equal"):
            reads.append(function.__name__)

    with watch(), torch.profiler.profile() as profile:
        sys.setprofile(count)
        try:
            runs.train(model, steps=4, micro=2, optimizer=optimizer, clip=1.0)
        finally:
            sys.setprofile(None)
    assert reads == ["tolist"] * 4
    assert not [event for event in profile.events() if event.name == "aten::is_nonzero"]


def test_a_program_that_keeps_its_losses_or_predictions_does_not_keep_its_batches():
    model, kept, batches = nn.Linear(2, 1), [], []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with watch():
        total = 0
        for _ in range(30):
            loss = model(torch.ones(7, 2)).sum()
            loss.backward()
            optimizer.step()
            total = total + loss
        copies = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.shape == (7, 2)]
        with torch.no_grad():
            for _ in range(400):
                batches.append(weakref.ref(batch := torch.ones(3, 2)))
                kept.append(model(batch).argmax())
        assert 0 < len(copies) <= 2 and sum(each() is not None for each in batches) <= 130


@slow
def test_a_spike_is_audited_and_only_a_finding_is_reported(runs):
    class Wrong(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2

        @staticmethod
        def backward(context, gradient):
            return gradient * 3

    def run(after):
        calls = iter(range(100))
        with watch() as report:
            spiking = lambda model, _: after(runs.loss_of(model, "spike" * (next(calls) == 8)))  # noqa: E731
            runs.train(runs.made(), steps=10, loss_of=spiking)
        assert str(report).endswith("10 steps watched, 1 audited")
        return report

    assert (quiet := run(lambda loss: loss)).complete and not quiet.findings and not quiet.notes
    assert [(each.kind, each.op, each.step) for each in run(Wrong.apply).findings] == [("wrong", "Wrong", 8)]


@slow
def test_a_data_loaders_workers_and_an_audit_inside_the_block_go_their_own_way():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with watch() as report:
        for [batch] in DataLoader(TensorDataset(torch.ones(4, 2)), batch_size=2, num_workers=1):
            model(batch).sum().backward()
            optimizer.step()
        with audit() as inner:
            model(batch).sum().backward()
    assert report.complete and report.checked == 2 and inner.complete and inner.checked == 4


def test_a_block_that_trains_nothing_or_lies_inside_another_watch_has_no_verdict():
    with pytest.warns(RuntimeWarning, match="no backward pass"), watch() as outer:
        with pytest.warns(RuntimeWarning, match="running already"), watch() as inner:
            pass
        nn.Linear(2, 2)(torch.ones(2))
    assert not outer.complete and not inner.complete and "No verdict" in str(outer)
    assert not torch.overrides._get_current_function_mode_stack()


def test_an_optimizer_that_steps_inside_the_backward_pass_leaves_the_report_incomplete():
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    weight.register_post_accumulate_grad_hook(lambda _: (optimizer.step(), optimizer.zero_grad())[0])
    with watch() as report:
        weight.sum().backward()
    assert not report.complete and "inside the backward pass" in str(report)


def test_sparse_complex_and_half_gradients_are_measured():
    table, half = nn.Embedding(4, 2, sparse=True), nn.Parameter(torch.ones(4, dtype=torch.float16))
    wave = nn.Parameter(torch.ones(1, dtype=torch.complex64))
    with watch() as report:
        (table(torch.tensor([1])).sum() + (half.float() * 6e4).sum() + wave.abs().sum()).backward()
        torch.optim.SGD([table.weight, half, wave], lr=0).step()
    assert report.complete and not report.findings and report.norms["gradient_norm"] == [1.2e5]


def test_a_step_that_cannot_be_measured_goes_on_and_is_no_pass():
    model = nn.Linear(2, 2, device="meta")
    with pytest.warns(RuntimeWarning), watch() as report:
        model(torch.ones(2, device="meta")).sum().backward()
        torch.optim.SGD(model.parameters()).step()
    assert not report.complete and "could not be checked" in str(report)


def test_the_watch_goes_on_after_an_update_that_raised():
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight])
    with watch() as report:
        for rate in (None, 0.1, 0.1):
            optimizer.param_groups[0]["lr"] = rate
            weight.sum().backward()
            with contextlib.suppress(TypeError):
                optimizer.step()
    assert report.complete and report.checked == 3
