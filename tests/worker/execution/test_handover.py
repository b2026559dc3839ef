"""One client's job never changes the next client's numbers, and clients that take turns keep their worker."""

import os

import psutil
import pytest

from opscope.client import Client, LocalCluster

PRELUDE = "import functools, math, os, random, resource, signal, subprocess, threading, time, numpy, torch\n"
F = "torch.nn.functional"

# What a job does, and what shows it.
UNDONE = {
    "torch.nn.modules.module.register_module_forward_hook(lambda m, i, out: out * 2)": (
        "torch.nn.Identity()(torch.ones(1)).item()"
    ),
    "torch.nn.modules.module.register_module_full_backward_hook(lambda *_: None)": (
        "torch.nn.modules.module._global_is_full_backward_hook"
    ),
    "from torch.optim.optimizer import register_optimizer_step_pre_hook as add; add(print)": (
        "len(__import__('sys').modules['torch.optim.optimizer']._global_optimizer_pre_hooks)"
    ),
    "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False": (
        "torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction"
    ),
    "torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)": (
        "torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()"
    ),
    "torch.backends.mha.set_fastpath_enabled(False)": "torch.backends.mha.get_fastpath_enabled()",
    "torch.backends.opt_einsum.strategy = 'greedy'": "torch.backends.opt_einsum.strategy",
    "torch.__future__.set_swap_module_params_on_conversion(True)": (
        "torch.__future__.get_swap_module_params_on_conversion()"
    ),
    "torch.utils.deterministic.fill_uninitialized_memory = False": (
        "torch.utils.deterministic.fill_uninitialized_memory"
    ),
    "torch.set_autocast_cache_enabled(False)": "torch.is_autocast_cache_enabled()",
    "torch.distributions.Distribution.set_default_validate_args(False)": (
        "torch.distributions.Distribution._validate_args"
    ),
    "import torch.fx.experimental._config as config; config.use_duck_shape = False": (
        "torch.fx.experimental._config.use_duck_shape"
    ),
    "torch.tanh = torch.sigmoid": "torch.tanh(torch.ones(1)).item()",
    f"{F}.gelu = functools.partial({F}.gelu, approximate='tanh')": f"{F}.gelu(torch.ones(1)).item()",
    f"{F}.silu = {F}.relu": f"{F}.silu(torch.ones(1)).item()",
    "torch.Tensor.exp = lambda x: x": "torch.ones(1).exp().item()",
    "torch.nn.ReLU.forward = lambda self, x: -x": "torch.nn.ReLU()(torch.ones(1)).item()",
    "numpy.cos = numpy.sin": "numpy.cos(1.0)",
    "math.erf = abs": "math.erf(1)",
    "resource.setrlimit(resource.RLIMIT_NOFILE, (999, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))": (
        "resource.getrlimit(resource.RLIMIT_NOFILE)"
    ),
    "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])": (
        "len(signal.pthread_sigmask(signal.SIG_BLOCK, []))"
    ),
}
DROPPED = {
    "torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float).__enter__()": (
        "torch.autograd.grad((x := torch.tensor(1.0001, requires_grad=True)) * x, x)[0].item()"
    ),
    "numpy.kept = torch.library.Library('aten', 'IMPL'); numpy.kept.impl('sinh', torch.neg, 'CPU')": (
        "torch.sinh(torch.ones(1)).item()"
    ),
}
NEEDS_A_NEW_PROCESS = {
    "thread": "threading.Timer(600, print).start()",
    "child": "subprocess.Popen(['sleep', '600'])",
    "orphan": "os.system('sleep 600 &')",
    "priority": "os.nice(1)",
    "patch of a new module": "import wave; wave.open = lambda *_: None",
}
NEEDS_A_NEW_TORCH = {
    "profiler": "torch.profiler.profile().start()",
    "interop threads": "torch.set_num_interop_threads(7)",
    "forward AD": "torch.autograd.forward_ad.enter_dual_level()",
}


def do(code, prelude=PRELUDE):
    exec(prelude + code, {"__name__": "__main__"})


def look(expression):
    exec(PRELUDE, scope := {})
    return eval(expression, scope)


@pytest.fixture
def clients(shared_cluster):
    with Client(shared_cluster.address) as first, Client(shared_cluster.address) as second:
        yield first.options(device="cpu:0"), second.options(device="cpu:0")


@pytest.fixture(scope="module")
def own_cluster():
    with LocalCluster("cpu:0") as cluster:
        yield cluster


@pytest.mark.parametrize("job", [*UNDONE, *DROPPED])
def test_what_a_job_changes_is_undone_for_the_next_client(clients, job):
    (first, second), probe = clients, (UNDONE | DROPPED)[job]
    before, pid = second.run(look, probe), second.run(os.getpid)
    first.run(do, job)
    assert (changed := first.run(look, probe)) != before
    assert (second.run(look, probe), second.run(os.getpid)) == (before, pid)
    assert first.run(look, probe) == (changed if job in UNDONE else before)


def test_the_affinity_is_undone_for_every_thread(clients):
    first, second = clients
    pid, cores = second.run(os.getpid), second.run(os.sched_getaffinity, 0)
    first.run(os.sched_setaffinity, 0, {min(cores)})
    assert second.run(os.getpid) == pid
    assert all(os.sched_getaffinity(thread.id) == cores for thread in psutil.Process(pid).threads())


def test_each_client_has_random_numbers_of_its_own(clients):
    first, second = clients
    seed = "random.seed(1); numpy.random.seed(1); torch.manual_seed(1)"
    draw = "random.random(), numpy.random.rand(), torch.rand(1, dtype=torch.float64).item()"
    first.run(do, seed)
    seeded = first.run(look, draw)
    first.run(do, seed)
    assert not set(second.run(look, draw)) & set(seeded)
    assert first.run(look, draw) == seeded


def test_two_clients_custom_ops_of_one_name_stay_apart(clients, tmp_path):
    for factor in (2, 3):
        (tmp_path / f"times{factor}.py").write_text(
            "import torch\nlibrary = torch.library.Library('mine', 'DEF')\n"
            "library.define('scale(Tensor x) -> Tensor')\n"
            f"library.impl('scale', lambda x: x * {factor}, 'CPU')\n"
            "def f(): return torch.ops.mine.scale(torch.ones(1)).item()"
        )
    turns = [*zip(clients, (2, 3), strict=True)] * 2
    assert [client.run(f"{tmp_path}/times{factor}.py:f") for client, factor in turns] == [2, 3, 2, 3]


@pytest.mark.slow
def test_compiled_code_and_its_options_stay_with_their_client(clients):
    first, second = clients
    pid = first.run(os.getpid)
    first.run(
        do,
        "import torch._inductor.config; torch._inductor.config.cpp.enable_unsafe_math_opt_flag = True\n"
        "torch.compile(torch.nn.Linear(2, 2), backend='eager')(torch.ones(2))\n"
        "import torch._inductor.async_compile as pools; torch._inductor.config.compile_threads = 2\n"
        "pools.AsyncCompile.process_pool(); pools.AsyncCompile.pool().submit(int).result()\n"
        "torch.compiler.set_stance('force_eager')",
    )
    probe = (
        "torch._inductor.config.cpp.enable_unsafe_math_opt_flag, torch._dynamo.eval_frame._stance.stance,"
        "len(torch._dynamo.convert_frame.input_codes.seen), os.getpid()"
    )
    assert second.run(look, probe) == (False, "default", 0, pid)
    assert second.run(look, "torch.compile(torch.sin, backend='eager')(torch.zeros(1)).item()") == 0


def test_ordinary_work_keeps_the_worker_and_its_reference_process(clients):
    def job():
        import concurrent.futures

        import numpy
        import torch

        numpy.pool = concurrent.futures.ThreadPoolExecutor(1)
        numpy.pool.submit(os.system, "true").result()
        return torch.ones(2).exp()

    first, second = clients
    first.audit(job)
    worker = psutil.Process(first.run(os.getpid))
    children = worker.children()
    second.audit(job)
    assert first.run(os.getpid) == worker.pid
    assert children and worker.children() == children


@pytest.mark.parametrize(
    "job",
    [*NEEDS_A_NEW_PROCESS, *(pytest.param(job, marks=pytest.mark.slow) for job in NEEDS_A_NEW_TORCH)],
)
def test_what_cannot_be_undone_costs_the_process_and_no_request(own_cluster, job):
    with Client(own_cluster.address) as first, Client(own_cluster.address) as second:
        if job in NEEDS_A_NEW_TORCH:
            first.run(do, NEEDS_A_NEW_TORCH[job])
        else:
            first.run(do, NEEDS_A_NEW_PROCESS[job], "import os, subprocess, threading\n")
        worker = psutil.Process(first.run(os.getpid))
        started = worker.parent().children(recursive=True)
        assert second.run(os.getpid) != worker.pid
    assert not any(process.is_running() for process in started)


@pytest.mark.slow
def test_a_pool_of_threads_that_flush_denormals_is_not_handed_on(tmp_path):
    (tmp_path / "init.py").write_text("import torch; torch.set_num_threads(2)")
    survivors = "int((torch.full((1 << 17,), 1e-40) * 2).view(torch.int32).count_nonzero())"
    with LocalCluster("cpu:0", init=tmp_path / "init.py") as cluster:
        with Client(cluster.address) as client:
            client.run(do, "torch.set_flush_denormal(True); torch.ones(1 << 17).exp()")
        with Client(cluster.address) as client:
            assert client.run(look, survivors) == 1 << 17
