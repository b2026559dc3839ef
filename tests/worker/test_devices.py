import os

import pytest

from opscope.hooks.vendors import known
from opscope.hooks.vendors.registry import no_device_visible
from opscope.worker.devices import discover, misplacement


@pytest.fixture(autouse=True)
def host(tmp_path, monkeypatch):
    """Eight cores and no accelerator. `host(tool, listing)` installs a vendor's tool."""
    for variable in (*no_device_visible(), "OMP_NUM_THREADS", "CUDA_DEVICE_ORDER", "SLURM_JOB_ID"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    monkeypatch.setattr(known.glob, "glob", lambda pattern: list(tmp_path.glob(pattern.lstrip("/"))))

    def install(tool, listing, status=0):
        (tmp_path / tool).write_text(f"#!/bin/sh\necho '{listing}'\nexit {status}\n")
        (tmp_path / tool).chmod(0o700)

    return install


def seen_as(variable, spec="auto"):
    return {device.name: device.environment[variable] for device in discover(spec)}


def test_with_no_accelerator_cpu_slots_divide_the_cores():
    assert [(d.name, d.local_name, d.threads) for d in discover("auto")] == [
        (f"cpu:{slot}", "cpu", 2) for slot in range(4)
    ]
    assert seen_as("OMP_NUM_THREADS", " cpu:2, cpu:5,") == {"cpu:2": "4", "cpu:5": "4"}


def test_a_cpu_slot_sees_no_accelerator():
    assert seen_as("CUDA_VISIBLE_DEVICES", "cpu:0") == {"cpu:0": ""}


def test_each_nvidia_worker_sees_only_its_own_card(host):
    host("nvidia-smi", "GPU 0: A100 (UUID: GPU-a)\nGPU 1: A100 (UUID: GPU-b)")
    assert seen_as("CUDA_VISIBLE_DEVICES") == {"cuda:0": "0", "cuda:1": "1"}
    assert {device.local_name for device in discover("auto")} == {"cuda:0"}
    with pytest.raises(ValueError, match="offers no cuda:2: 2 are available"):
        discover("cuda:2")


def test_amd_cards_are_narrowed_through_the_variable_that_is_set(host, monkeypatch):
    host("rocm-smi", "GPU[0] : Device Name: MI300\nGPU[0] : Device ID: 1\nGPU[1] : Device Name: MI300")
    assert seen_as("HIP_VISIBLE_DEVICES") == {"cuda:0": "0", "cuda:1": "1"}
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "1")
    assert seen_as("ROCR_VISIBLE_DEVICES") == {"cuda:1": "1"}


@pytest.mark.parametrize(
    ("file", "kind", "variable"),
    [("davinci", "npu", "ASCEND_RT_VISIBLE_DEVICES"), ("cambricon_dev", "mlu", "MLU_VISIBLE_DEVICES")],
)
def test_npus_are_found_by_their_device_files(tmp_path, file, kind, variable):
    (tmp_path / "dev").mkdir()
    for suffix in ("0", "1", "_manager"):
        (tmp_path / "dev" / f"{file}{suffix}").touch()
    assert seen_as(variable) == {f"{kind}:0": "0", f"{kind}:1": "1"}


@pytest.mark.parametrize(
    ("inherited", "expected"),
    [
        ("2,5", {"cuda:2": "2", "cuda:5": "5"}),
        ("GPU-8f1, MIG-GPU-3/1/0", {"cuda:GPU-8f1": "GPU-8f1", "cuda:MIG-GPU-3-1-0": "MIG-GPU-3/1/0"}),
        ("1,-1,2", {"cuda:1": "1"}),
    ],
)
def test_the_inherited_variable_gives_the_real_ids(monkeypatch, inherited, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
    assert seen_as("CUDA_VISIBLE_DEVICES") == expected


@pytest.mark.parametrize("inherited", ["", "NoDevFiles", "-1"])
def test_hidden_cards_are_never_used(host, monkeypatch, inherited):
    host("nvidia-smi", "GPU 0: A100")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", inherited)
    assert {device.local_name for device in discover("auto")} == {"cpu"}
    with pytest.raises(ValueError, match="CUDA_VISIBLE_DEVICES"):
        discover("cuda:0")


def test_a_slurm_job_takes_only_what_it_was_granted(host, monkeypatch):
    host("nvidia-smi", "GPU 0: A100")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    assert seen_as("OMP_NUM_THREADS") == {"cpu:0": "1", "cpu:1": "1"}


def test_listed_cards_are_taken_on_trust_where_nothing_can_count_them(caplog):
    assert seen_as("CUDA_VISIBLE_DEVICES", "cuda:2,cuda:5") == {"cuda:2": "2", "cuda:5": "5"}
    assert "no cuda device was found" in caplog.text


@pytest.mark.parametrize("spec", ["", "gpu:0", "cpu:x", "cuda:", "cuda", "cpu:0,cpu:0", "auto,cpu", "0,1"])
def test_a_wrong_list_is_refused(spec):
    with pytest.raises(ValueError, match="device"):
        discover(spec)


def test_a_split_card_is_offered_as_its_slices(host):
    slices = "  MIG 3g.20gb  Device  0: (UUID: MIG-c6d4)\n  MIG 3g.20gb  Device  1: (UUID: MIG-cba6)"
    host("nvidia-smi", f"GPU 0: A100 (UUID: GPU-a)\n{slices}\nGPU 1: A100 (UUID: GPU-b)")
    expected = {"cuda:MIG-c6d4": "MIG-c6d4", "cuda:MIG-cba6": "MIG-cba6", "cuda:1": "1"}
    assert seen_as("CUDA_VISIBLE_DEVICES") == expected
    with pytest.raises(ValueError, match="MIG-c6d4, MIG-cba6"):
        discover("cuda:0")


@pytest.mark.parametrize(
    ("tool", "listing", "variable", "expected"),
    [
        (
            "amd-smi",
            "GPU: 0\n    BDF: 0000:05:00.0\nGPU: 1\n    BDF: 0:0",
            "HIP_VISIBLE_DEVICES",
            "cuda:0 cuda:1",
        ),
        (
            "xpu-smi",
            '{"device_list": [{"device_id": 0}, {"device_id": 1}]}',
            "ZE_AFFINITY_MASK",
            "xpu:0 xpu:1",
        ),
        ("hl-smi", "3\n6", "HABANA_VISIBLE_MODULES", "hpu:3 hpu:6"),
    ],
)
def test_each_vendors_tool_is_read(host, tool, listing, variable, expected):
    host(tool, listing)
    assert seen_as(variable) == {name: name[-1] for name in expected.split()}


def test_with_the_variables_of_every_vendor_set_only_the_cards_that_exist_are_used(host, monkeypatch):
    host("amd-smi", "GPU: 0\nGPU: 1\nGPU: 2\nGPU: 3")
    for variable in ("ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"):
        monkeypatch.setenv(variable, "2,3")
    assert seen_as("ROCR_VISIBLE_DEVICES") == {"cuda:2": "2", "cuda:3": "3"}
    assert seen_as("CUDA_VISIBLE_DEVICES") == {"cuda:2": "0", "cuda:3": "0"}


@pytest.mark.parametrize(
    ("status", "variables", "reason"),
    [
        (9, {}, "nvidia-smi failed with status 9: GPU 0: A100"),
        (9, {"CUDA_VISIBLE_DEVICES": "0"}, "nvidia-smi failed"),
        (0, {"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES is ''"),
        (0, {"SLURM_JOB_ID": "7"}, "the Slurm job was granted no GPU"),
        (None, {}, "no device of the kinds"),
    ],
)
def test_auto_says_why_it_falls_back_to_the_cpu(host, monkeypatch, caplog, status, variables, reason):
    if status is not None:
        host("nvidia-smi", "GPU 0: A100", status)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert {device.local_name for device in discover("auto")} == {"cpu"}
    assert f"using the CPU, since {reason}" in caplog.text


def test_a_slurm_job_finds_the_devices_that_slurm_has_no_variable_for(host, tmp_path, monkeypatch, caplog):
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev/davinci4").touch()
    host("nvidia-smi", "GPU 0: A100\nGPU 1: A100")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert [device.name for device in discover("auto")] == ["npu:0"]
    assert "set ASCEND_RT_VISIBLE_DEVICES" in caplog.text
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")
    assert [device.name for device in discover("cuda")] == ["cuda:0"]


def test_a_worker_that_sees_other_devices_too_keeps_its_index(host, monkeypatch):
    assert [device.local_name for device in discover("toy,toy:2", init=True)] == ["toy:0", "toy:2"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    assert discover("cuda:5", narrowed=False)[0].local_name == "cuda:1"


@pytest.mark.parametrize(
    ("local_name", "used", "problem"),
    [
        ("cuda:0", ["cpu", "cuda:0", "meta"], ""),
        ("cpu", ["cpu"], ""),
        ("cuda:0", [], ""),
        ("cuda:0", ["cpu"], "nothing ran on it: the target's tensors were on cpu"),
        ("cpu", ["cpu", "toy:0"], "the target was given it, and ran on toy:0"),
        ("toy:1", ["toy:0", "toy:1"], "the target was given it, and ran on toy:0"),
    ],
)
def test_work_must_run_on_the_device_that_is_named(local_name, used, problem):
    assert misplacement("it", local_name, used).partition(".")[0] == problem
