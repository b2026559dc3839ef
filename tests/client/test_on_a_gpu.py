"""A real worker on a real card, from the client's side."""

import pytest

from opscope.client import Client, LocalCluster, RemoteError, compare

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def client():
    with LocalCluster("cuda:0,cpu:0") as cluster, Client(cluster.address) as client:
        yield client


@pytest.fixture
def gpu(client):
    return client.options(device="cuda")


def train(model, x):
    model(x).pow(2).mean().backward()


def index_past_the_end(device):
    x = torch.arange(4.0, device=device) + 1
    picked = x[torch.tensor([9], device=device)]
    return (picked * 2).item()


def test_arguments_go_to_the_card_and_results_come_home(gpu):
    layer, x = torch.nn.Linear(3, 2), torch.ones(3)
    where, result = gpu.run(lambda layer, x, device: ((device, str(x.device)), layer(x)), layer, x)
    assert where == ("cuda:0", "cuda:0")
    torch.testing.assert_close(result, layer(x))


def test_a_cpu_slot_sees_no_card(client):
    assert not client.options(device="cpu").run("torch.cuda.is_available")


@pytest.mark.parametrize("tensors", [False, True])
def test_a_run_on_the_card_compares_clean_with_one_on_the_cpu(client, tensors):
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Conv1d(8, 8, 3), torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
    )
    args = model, torch.randn(2, 8, 34)
    cpu, gpu = (client.options(device=kind).capture(train, args, tensors=tensors) for kind in ("cpu", "cuda"))
    assert {"card", "cuda"} <= gpu.header["versions"].keys()
    assert compare(cpu, gpu).findings == []


def test_after_a_device_side_assert_the_card_gets_a_new_worker(gpu):
    before = gpu.run("os.getpid")
    with pytest.raises(RemoteError, match="device-side assert"):
        gpu.run(index_past_the_end)
    assert gpu.run("os.getpid") != before
    assert gpu.run(lambda x: x.sum().item(), torch.ones(3)) == 3


@pytest.mark.parametrize("tensors", [False, True])
def test_a_device_side_assert_leaves_the_records_before_it(gpu, tensors):
    with pytest.raises(RemoteError, match="device-side assert") as raised:
        gpu.capture(index_past_the_end, tensors=tensors)
    trace = raised.value.trace
    assert trace["add.0.forward"].outputs[0].max == 4
    assert "getitem.0.forward" not in trace or trace["getitem.0.forward"].outputs[0].summary is None


def test_an_audit_stops_at_the_op_that_asserted(gpu):
    with pytest.raises(RemoteError, match="device-side assert") as raised:
        gpu.audit(index_past_the_end)
    assert "picked = " in raised.value.traceback
    assert raised.value.report.checked == 3


@pytest.mark.parametrize(("tail", "blamed"), [(0, []), (3, ["Double"])])
def test_a_triton_kernel_is_judged_by_its_reference(gpu, programs, tail, blamed):
    pytest.importorskip("triton")
    report = gpu.audit(f"{programs}/triton_kernel.py:step", (tail,))
    assert [finding.op for finding in report.findings] == blamed
    assert "Double" not in {unchecked.op for unchecked in report.unchecked}
