"""Compiles and launches a CUDA kernel with what every CUDA build of PyTorch brings: NVRTC and the driver.

That needs no toolkit and no C compiler, and a launch costs a few microseconds.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_size_t, c_void_p

import torch

_DRIVER = "libcuda.so.1"
_NOT_READY = 600
_PORTABLE_AND_MAPPED = 0x01 | 0x02


class CudaError(RuntimeError):
    pass


class CudaKernel:
    """A kernel on one card, whose only parameter is a structure. Raises OSError where there is no NVRTC."""

    def __init__(self, card: int, source: str, name: str, parameter_bytes: int) -> None:
        self._driver = driver = ctypes.CDLL(_DRIVER)
        self._context, self._function, self._popped = c_void_p(), c_void_p(), byref(c_void_p())
        self.parameter = ctypes.create_string_buffer(parameter_bytes)
        """`launch` takes it as it is then."""
        self._parameters = (c_void_p * 1)(ctypes.addressof(self.parameter))
        image, device, module = (
            _compiled(source, torch.cuda.get_device_capability(card)),
            ctypes.c_int(),
            c_void_p(),
        )
        self._check(driver.cuDeviceGet(byref(device), card))
        self._check(driver.cuDevicePrimaryCtxRetain(byref(self._context), device))
        with self._current():
            self._check(driver.cuModuleLoadData(byref(module), image))
            self._check(driver.cuModuleGetFunction(byref(self._function), module, name.encode()))

    def launch(self, blocks: int, threads: int, stream: c_void_p) -> None:
        driver = self._driver
        driver.cuCtxPushCurrent_v2(self._context)  # The tensor's card may not be this thread's.
        status = driver.cuLaunchKernel(
            self._function, blocks, 1, 1, threads, 1, 1, 0, stream, self._parameters, None
        )
        driver.cuCtxPopCurrent_v2(self._popped)
        if status:
            self._check(status)

    def download(self, source: int, target: int, size: int, stream: c_void_p) -> None:
        """Queues a copy from the card to pinned memory."""
        with self._current():
            self._check(
                self._driver.cuMemcpyDtoHAsync_v2(c_void_p(target), c_void_p(source), c_size_t(size), stream)
            )

    def is_idle(self, stream: c_void_p) -> bool:
        """Raises the error that has stopped the card, if one has."""
        with self._current():
            status = self._driver.cuStreamQuery(stream)
        self._check(0 if status == _NOT_READY else status)
        return not status

    def host_memory(self, size: int) -> int:
        """The address of zeros that the card can write to. They are never freed."""
        address = c_void_p()
        with self._current():
            self._check(self._driver.cuMemHostAlloc(byref(address), c_size_t(size), _PORTABLE_AND_MAPPED))
        ctypes.memset(address, 0, size)
        return address.value or 0

    def zeros(self, size: int, stream: c_void_p) -> int:
        """The address of memory on the card, for `stream` to use. It is never freed.

        It is not PyTorch's, so it changes neither its memory statistics nor where later tensors lie.
        """
        address = c_void_p()
        with self._current():
            self._check(self._driver.cuMemAlloc_v2(byref(address), c_size_t(size)))
            self._check(self._driver.cuMemsetD8Async(address, 0, c_size_t(size), stream))
        return address.value or 0

    def uploaded(self, content: bytes, stream: c_void_p) -> int:
        """As `zeros`, with a copy of `content` that any stream may read. It waits for `stream`."""
        address = self.zeros(len(content), stream)
        with self._current():
            self._check(
                self._driver.cuMemcpyHtoDAsync_v2(c_void_p(address), content, c_size_t(len(content)), stream)
            )
            self._check(self._driver.cuStreamSynchronize(stream))
        return address

    @contextmanager
    def _current(self) -> Iterator[None]:
        self._check(self._driver.cuCtxPushCurrent_v2(self._context))
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent_v2(self._popped)

    def _check(self, status: int) -> None:
        if status:
            text = c_char_p()
            self._driver.cuGetErrorString(status, byref(text))
            raise CudaError(f"CUDA error: {(text.value or b'unknown').decode()}")


@functools.cache
def _compiled(source: str, capability: tuple[int, int]) -> bytes:
    major = str(torch.version.cuda).partition(".")[0]
    nvrtc = ctypes.CDLL(f"libnvrtc.so.{'11.2' if major == '11' else major}")
    program, size = c_void_p(), c_size_t()

    def fetched(what: str) -> bytes:
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    nvrtc.nvrtcCreateProgram(byref(program), source.encode(), None, 0, None, None)
    try:
        if nvrtc.nvrtcCompileProgram(program, 1, (c_char_p * 1)(b"--gpu-architecture=sm_%d%d" % capability)):
            raise CudaError(fetched("ProgramLog").decode().strip("\0\n"))
        return fetched("CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))
