import pytest
import torch
import torch.distributed as dist

from opscope.hooks import wrap_primitive


def training(steps):
    layer = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for _ in range(steps):
        loss = layer(torch.randn(4, 8)).tanh().sum()
        loss.backward(retain_graph=True)
        loss.backward()
        optimizer.step()


def test_backward_alone_is_judged_from_inputs_that_waited_on_disk(audit, replace_kernel, monkeypatch):
    monkeypatch.setenv("OPSCOPE_AUDIT_MEMORY_MIB", "0")
    replace_kernel("tanh_backward", lambda real, *args: real(*args) * 1.01)
    report = audit(training, 3, phases="backward", steps=2)
    [finding] = report.findings
    assert (finding.record, finding.step, len(finding.repeats)) == ("tanh.0.backward", 2, 1)
    assert (report.checked, report.unchecked) == (6, [])


def test_inputs_that_the_disk_did_not_take_are_lost_work(audit, monkeypatch, tmp_path):
    monkeypatch.setenv("OPSCOPE_AUDIT_MEMORY_MIB", "0")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    report = audit(lambda: torch.ones(4, requires_grad=True).sum().backward())
    assert ([record.record for record in report.lost], report.complete) == (["sum.0.backward"], False)


def test_a_view_of_raw_storage_is_no_gap_and_its_backward_is_one(audit):
    def step(backward):
        total = torch.ones(4, requires_grad=True).as_strided((2, 2), (1, 1)).sum()
        if backward:
            total.backward()

    assert (audit(step, False).complete, audit(step, True).complete) == (True, False)


def test_a_custom_ops_backward_is_judged_by_its_references(audit):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2 * ctx.saved_tensors[0] ** 2

    def step():
        Cube.apply(torch.randn(16, requires_grad=True)).sum().backward()

    assert "Cube.0.forward" in {unchecked.record for unchecked in audit(step).unchecked}
    assert [f.record for f in audit(step, references={"Cube": lambda x: x**3}).findings] == [
        "Cube.0.backward"
    ]


def test_an_opaque_op_is_still_blamed_for_its_nan(audit):
    def step():
        return wrap_primitive(lambda x: x.log(), "Opaque")(torch.randn(16)) * 2

    assert [(finding.op, finding.kind) for finding in audit(step).findings] == [("Opaque", "nonfinite")]


def test_nan_in_the_data_blames_no_op_and_is_noted(audit):
    report = audit(lambda x: (x * 2).sum(), torch.tensor([1, float("nan")]))
    assert report.findings == []
    assert "Check the data" in report.notes[0]


def test_the_collective_of_a_single_rank_is_judged_too(audit, tmp_path):
    def step():
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
        try:
            dist.all_reduce(torch.ones(4))
        finally:
            dist.destroy_process_group()

    report = audit(step)
    assert (report.checked, report.complete, report.findings) == (2, True, [])


@pytest.mark.gpu
def test_a_cuda_step_with_tf32_and_attention_dropout_is_clean():
    from opscope.client import Client, LocalCluster

    def step(device):
        x = torch.nn.Conv1d(8, 8, 3).to(device)(torch.randn(2, 8, 34, device=device))
        torch.nn.TransformerEncoderLayer(32, 2).to(device)(x).pow(3).mean().backward()

    with LocalCluster("cuda:0") as cluster, Client(cluster.address) as client:
        report = client.audit(step)
    assert report.findings == []
    assert "scaled_dot_product_attention" not in {unchecked.op for unchecked in report.unchecked}
