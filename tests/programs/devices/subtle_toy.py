"""An init file: the device of faulty_toy.py, with faults that depend on more, or that punish a trial."""

import itertools
import os
import runpy
import signal
import time
from pathlib import Path

import torch

faulty = runpy.run_path(str(Path(__file__).with_name("faulty_toy.py")))
install, aten = faulty["install"], torch.ops.aten
exp_calls, log_calls = itertools.count(), itertools.count()


def skips_the_tail(x):
    result = torch.erf(x)
    result[..., x.shape[-1] // 8 * 8 :] = 0
    return result


def crashes_when_short(x):
    if x.numel() < 4:
        os.kill(os.getpid(), signal.SIGSEGV)
    return torch.erfc(x) * (1 if x.dtype == torch.float64 else 1.5)


def hangs_in_float64(x):
    time.sleep(600 * (x.dtype == torch.float64))
    return torch.tan(x) + 1


def wants_a_dense_gradient(gradient, y):
    return aten.sigmoid_backward(gradient * (1 if gradient.is_contiguous() else 2), y)


def loses_a_channel(x, weight, bias, *rest):
    result = aten.convolution(x, weight, bias, *rest)
    if bias is not None and x.dtype == torch.bfloat16 and result.shape[1] > 2:
        result[:, 2] = 0
    return result


install(aten.exp.default, lambda x: torch.exp(x) + (next(exp_calls) % 5 == 0))
install(aten.log.default, lambda x: torch.log(x) + (next(log_calls) == 0))
install(
    aten.expm1.default,
    lambda x: torch.expm1(x) + (torch.get_num_threads() > 1 and torch.backends.mkldnn.enabled),
)
install(aten.log1p.default, lambda x: torch.log1p(x) * 1.0001)
install(aten.erf.default, skips_the_tail)
install(aten.erfc.default, crashes_when_short)
install(aten.tan.default, hangs_in_float64)
install(aten.sigmoid_backward.default, wants_a_dense_gradient)
install(aten.convolution_overrideable.default, loses_a_channel)
install(aten.index_select.default, lambda x, dim, index: torch.index_select(x, dim, index).flip(-1))
