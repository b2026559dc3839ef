"""A watch names the op, the line and the step of a NaN, wherever it is born."""

import inspect
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

from opscope.client import watch

slow = pytest.mark.slow
FAULTS = {
    "loss": ("div", "forward"),
    "module": ("log", "forward"),
    "backward": ("square", "backward"),
    "batch": ("Net", "forward"),
    "preparation": ("div", "forward"),
}


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def is_finite(*models):
    return all(each.isfinite().all() for model in models for each in model.parameters())


def sgd(*models):
    return torch.optim.SGD([each for model in models for each in model.parameters()], lr=0.01)


@pytest.mark.parametrize("fault", ["loss", *(pytest.param(each, marks=slow) for each in [*FAULTS][1:])])
def test_it_stops_before_the_update_and_names_the_op(runs, place, fault, capsys):
    model = runs.made()
    with watch(repro=None) as report:
        runs.train(model, fault, micro=3, clip=1.0)
        pytest.fail("the run went on")
    kind, op, phase, step, line = place(report)
    assert (kind, phase, step, line) == ("nonfinite", FAULTS[fault][1], runs.BAD_STEP, runs.line_of(fault))
    assert op == FAULTS[fault][0] or (fault, op) == ("backward", "sqrt")
    assert report.findings[0].module == ("gate" if fault == "module" else "")
    assert is_finite(model) and report.checked == runs.BAD_STEP + 1 and not report.complete
    assert f"step {runs.BAD_STEP}" in capsys.readouterr().err


@slow
def test_a_saved_step_shows_the_fault_in_another_process(runs, tmp_path):
    with watch(repro="saved"):
        runs.train(runs.made(), "module")
    assert {each.shape for each in load_file("saved/step_3.safetensors").values()} >= {(6, 4), (6, 1)}
    program = "import runpy, sys; sys.path.append(sys.argv[1]); runpy.run_path('saved/step_3.py')"
    folder = runs.__file__.rpartition("/")[0]
    done = subprocess.run([sys.executable, "-c", program, folder], capture_output=True, text=True)
    assert done.returncode == 1 and f"watched_runs.py:{runs.line_of('module')}" in done.stdout, done.stderr


@slow
def test_a_model_that_cannot_be_pickled_still_has_its_batch_and_weights_saved(runs):
    model = runs.made()
    model.log = (line for line in "ab")
    with watch(repro="saved") as report:
        runs.train(model, "batch")
    [weights] = torch.load("saved/step_3.pt")
    assert torch.equal(weights["first.weight"], model.first.weight)
    assert load_file("saved/step_3.safetensors")["0.Net.input0"][2, 1].isnan()
    assert "No script was saved" in str(report) and "first at [2, 1]" in report.findings[0].message


@slow
def test_a_fault_that_does_not_come_again_is_said_to_be_unexplained(place):
    calls = iter(range(100))

    class Flaky(nn.Linear):
        def forward(self, x):
            return super().forward(x) * (float("nan") if next(calls) == 1 else 1.0)

    optimizer = sgd(model := Flaky(2, 2))
    with watch(repro=None) as report:
        for _ in range(3):
            line = next_line()
            model(torch.ones(2)).sum().backward()
            optimizer.step()
    assert place(report) == ("nonfinite", "backward", "backward", 1, line)
    assert "did not show it again" in report.findings[0].message and "incomplete" in str(report)


@slow
@pytest.mark.parametrize("steps", [1, 5])
def test_a_nan_born_in_the_optimizer_is_blamed_on_its_update(place, steps):
    model = nn.Sequential(nn.Embedding(4, 2))
    optimizer = torch.optim.Adam(model.parameters(), eps=0)
    with watch() as report:
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.tensor([1])).sum().backward()
            line = next_line()
            optimizer.step()
    assert place(report) == ("nonfinite", "addcdiv_", "forward", 0, line)
    assert "0.weight holds NaN (6 of 8" in report.findings[0].message


@slow
def test_a_nan_born_in_the_programs_own_clipping_is_blamed_on_that(place):
    optimizer = sgd(model := nn.Linear(2, 2, bias=False))
    with watch(repro=None) as report:
        for step in range(3):
            optimizer.zero_grad()
            model(torch.ones(2) * (step != 1)).sum().backward()
            line = next_line()
            model.weight.grad.div_(model.weight.grad.norm())
            optimizer.step()
    assert place(report) == ("nonfinite", "div_", "forward", 1, line) and is_finite(model)


@slow
def test_two_models_that_take_turns_share_a_graph_across_a_step(place):
    maker, critic = nn.Linear(2, 2), nn.Linear(2, 1)
    of_maker, of_critic = sgd(maker), sgd(critic)
    with watch(repro=None) as report:
        for turn in range(4):
            line = next_line()
            fake = (maker(torch.randn(3, 2)).abs() * (turn != 2)).sqrt()
            of_critic.zero_grad()
            critic(fake.detach()).mean().backward()
            of_critic.step()
            of_maker.zero_grad()
            (-critic(fake).mean()).backward()
            of_maker.step()
    assert place(report) == ("nonfinite", "sqrt", "backward", 5, line) and is_finite(maker, critic)
    assert report.norms["modules"].keys() == {"Linear", "Linear 2"}


@slow
def test_one_pass_for_two_optimizers_is_checked_before_the_first_of_them_steps(place):
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    before, optimizers = first.weight.clone(), [sgd(first), sgd(second)]
    with watch(repro=None) as report:
        line = next_line()
        (first(torch.ones(2)).sum() + (second.weight * 0).sqrt().sum()).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert place(report) == ("nonfinite", "sqrt", "backward", 0, line) and torch.equal(first.weight, before)


@slow
def test_a_loop_with_no_optimizer_and_no_module_is_watched(place):
    weight = torch.ones(3, requires_grad=True)
    with watch(repro=None) as report:
        for step in range(4):
            line = next_line()
            (weight * (2 - step)).log().sum().backward()
            with torch.no_grad():
                weight -= 0.01 * weight.grad
            weight.grad = None
    assert place(report) == ("nonfinite", "log", "forward", 2, line) and weight.isfinite().all()


@slow
def test_gradients_that_a_closure_makes_are_checked_inside_the_step(runs, place):
    optimizer = sgd(model := runs.made())
    with watch(repro=None) as report:
        for step in range(4):
            optimizer.step(closure=lambda: runs.loss_of(model, "loss" * (step == 2)).backward())  # noqa: B023
    assert place(report) == ("nonfinite", "div", "forward", 2, runs.line_of("loss")) and is_finite(model)


@slow
def test_a_program_that_raises_at_its_nan_keeps_its_exception_and_gets_the_finding(runs, place):
    model = runs.made()
    with pytest.raises(RuntimeError, match="non-finite"), watch(repro=None) as report:
        runs.loss_of(model, "module").backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
    assert place(report)[1:] == ("log", "forward", 0, runs.line_of("module"))


@slow
def test_a_program_that_leaves_at_a_nan_loss_before_its_backward_pass_gets_the_finding(runs, place):
    def loss_of(model, fault):
        loss = runs.loss_of(model, fault)
        return loss if loss.isfinite() else sys.exit(3)

    with pytest.raises(SystemExit), watch(repro=None) as report:
        runs.train(runs.made(), "module", loss_of=loss_of)
    assert place(report)[1:] == ("log", "forward", runs.BAD_STEP, runs.line_of("module"))


@slow
@pytest.mark.parametrize("fused", [False, True])
def test_what_a_gradient_scaler_catches_is_no_finding_and_a_nan_loss_is_one(runs, place, fused):
    def run(fault):
        model, scaler = runs.made(), torch.amp.GradScaler("cpu", init_scale=2.0**19)

        def loss_of(model, fault):
            with torch.autocast("cpu", torch.float16):
                return runs.loss_of(model, fault)

        with watch(repro=None) as report:
            optimizer = torch.optim.Adam(model.parameters(), fused=fused)
            runs.train(model, fault, 10, optimizer=optimizer, scaler=scaler, clip=1.0, loss_of=loss_of)
        return report

    clean = run("")
    assert clean.complete and not clean.findings and "skipped by a gradient scaler" in str(clean)
    assert max(filter(None, clean.norms["gradient_norm"])) < 100
    assert place(run("module"))[1::3] == ("log", runs.line_of("module"))


@slow
def test_a_nan_that_no_scale_cures_is_not_left_to_the_scaler(runs, place):
    with watch(repro=None) as report:
        scaler = torch.amp.GradScaler("cpu")
        runs.train(
            runs.made(), steps=30, scaler=scaler, loss_of=lambda model, _: runs.loss_of(model, "backward")
        )
    assert place(report)[2:] == ("backward", 0, runs.line_of("backward"))


@dataclass
class Batch:
    inputs: dict


class Root(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(root := x.sqrt())
        return root

    @staticmethod
    def backward(context, gradient):
        return gradient / (2 * context.saved_tensors[0])


class Keeper(nn.Linear):
    def forward(self, batch):
        out = super().forward(batch.inputs["x"])
        self.penalty = (out.abs() * batch.inputs["keep"]).log().sum()
        return Batch({"out": out.square()})


def through_a_view(model, batch, keep):
    out = model(batch).inputs["out"].clone()
    out[:, 0].div_(keep)
    return out.sum()


def into_a_buffer(model, batch, keep):
    total = torch.zeros(2)
    total[0] = model(batch).inputs["out"].sum() / keep
    return total.sum()


def with_a_hook(model, batch, keep):
    out = model(batch).inputs["out"]
    loss = out.sum()
    out.register_hook(lambda gradient: gradient / keep)
    return loss


def with_a_penalty(model, batch, keep):
    x = batch.inputs["x"].requires_grad_()
    [slope] = torch.autograd.grad(model(batch).inputs["out"].sum(), x, create_graph=True)
    return slope.sum() / keep


def from_a_teacher(model, batch, keep):
    with torch.no_grad():
        target = (model(batch).inputs["out"] * keep).log()
    return nn.functional.mse_loss(model(batch).inputs["out"], target)


def checkpointed(reentrant):
    def loss_of(model, batch, keep):
        x = torch.ones(1, requires_grad=True)
        return checkpoint(lambda x: model(batch).inputs["out"].sum() * x / keep, x, use_reentrant=reentrant)

    return loss_of


ROUTES = {
    "attribute": (lambda model, batch, _: model(batch).inputs["out"].sum() + model.penalty, "log"),
    "function": (lambda model, batch, keep: Root.apply(model(batch).inputs["out"] * keep).sum(), "Root"),
    "view": (through_a_view, "div_"),
    "buffer": (into_a_buffer, "div"),
    "hook": (with_a_hook, "div"),
    "penalty": (with_a_penalty, "div"),
    "teacher": (from_a_teacher, "log"),
    "checkpoint": (checkpointed(False), "div"),
    "reentrant": (checkpointed(True), "div"),
}


@slow
@pytest.mark.parametrize("route", ROUTES)
def test_a_tensor_is_followed_by_any_route_to_the_loss(route):
    loss_of, op = ROUTES[route]
    optimizer = sgd(model := Keeper(2, 2))
    with watch(repro=None) as report:
        for step in range(3):
            keep = torch.tensor(float(step != 1))
            batch = Batch({"x": torch.randn(3, 2), "keep": keep if route == "attribute" else torch.ones(())})
            optimizer.zero_grad()
            loss_of(model, batch, keep).backward()
            optimizer.step()
    assert (report.findings[0].op, report.findings[0].step) == (op, 1), report


@slow
def test_a_batch_that_is_overwritten_before_the_update_is_replayed_as_it_was(place):
    optimizer, batch = sgd(model := nn.Linear(2, 2, bias=False)), torch.empty(2)
    with watch(repro=None) as report:
        for value in (0, 1):
            line = next_line()
            model(batch.fill_(value)).abs().log().sum().backward()
        optimizer.step()
    assert place(report) == ("nonfinite", "log", "forward", 0, line)
