"""Kernels for case tables, right and wrong. They take NumPy arrays, so that a worker starts quickly."""

import itertools
import os
import signal
import time

import numpy as np

_calls = itertools.count()
_buffer = np.empty(40, np.float32)


def rough_tanh(x):
    return np.tanh(x) * 1.01


def tanh_with_a_bad_tail(x):
    result = np.tanh(x)
    result[-1] = 5
    return result


def add_into(x, y, result):
    np.add(x, y, out=result)


def add_without_writing(x, y, out):
    return x + y


def copy_that_wavers(x):
    _buffer[:] = np.nextafter(x, x * 2) if next(_calls) % 2 else x
    return _buffer


def nothing(x):
    return "done"


def crash(x):
    os.kill(os.getpid(), signal.SIGSEGV)


def hang(x):
    time.sleep(1000)


def logged(x, log):
    """Notes its input, and waits for as long as a file beside the log says so."""
    with open(log, "a") as file:
        print(x.tolist(), file=file)
    while os.path.exists(f"{log}.hold-{x.size}"):
        time.sleep(0.01)
    return x
