"""Three OpenCL calls that pyopencl makes at a price, made through the library that it is linked to."""

import inspect
from collections.abc import Iterable
from ctypes import CDLL, PyDLL, byref, c_size_t, c_uint, c_void_p
from functools import lru_cache
from operator import mul
from typing import Any

import numpy as np
import pyopencl as cl

from gradw.kernels.records import ByValue

# Looking a symbol up in the extension that defines pyopencl's classes finds it in the loader that they use.
LIBRARY_PATH = inspect.getfile(cl.Kernel)
_library = CDLL(LIBRARY_PATH)
_library.clCreateContext.restype = c_void_p
_library.clEnqueueNDRangeKernel.argtypes = (
    c_void_p,
    c_void_p,
    c_uint,
    c_void_p,
    c_void_p,
    c_void_p,
    c_uint,
    c_void_p,
    c_void_p,
)
# It keeps the interpreter's lock, since winning that back from other threads takes longer than the call.
_set_by_value = PyDLL(LIBRARY_PATH).clSetKernelArg
_size = lru_cache(c_size_t)
_BY_VALUE = (ByValue, np.generic)


def set_arguments(kernel: cl.Kernel, arguments: Iterable[tuple[int, Any]]) -> None:
    """By index. pyopencl takes 17 us for a number or a struct, since it first tries every other type."""
    handle, set_arg = c_void_p(kernel.int_ptr), kernel.set_arg
    for index, value in arguments:
        if value is None or not isinstance(value, _BY_VALUE):
            set_arg(index, value)
            continue
        raw = value.tobytes()
        if _set_by_value(handle, index, _size(len(raw)), raw):
            set_arg(index, raw)  # To raise pyopencl's usual error.


def launch(
    queue: cl.CommandQueue, kernel: cl.Kernel, groups: tuple[int, ...], group_size: tuple[int, ...]
) -> None:
    """Without an event. pyopencl always asks for one, which doubles the time between NVIDIA's launches."""
    if _library.clEnqueueNDRangeKernel(
        queue.int_ptr, kernel.int_ptr, *_ranges(groups, group_size), 0, None, None
    ):
        # A call that failed has done nothing, so pyopencl repeats it to raise its usual error.
        cl.enqueue_nd_range_kernel(queue, kernel, groups, group_size, g_times_l=True)


@lru_cache(maxsize=4096)
def _ranges(groups: tuple[int, ...], group_size: tuple[int, ...]) -> tuple[object, ...]:
    sizes = c_size_t * len(groups)
    return len(groups), None, sizes(*map(mul, groups, group_size)), sizes(*group_size)


def new_context(device: cl.Device) -> cl.Context | None:
    """Lets other threads run meanwhile, which pyopencl does not. None if it fails."""
    handle = _library.clCreateContext(None, 1, byref(c_void_p(device.int_ptr)), None, None, None)
    return cl.Context.from_int_ptr(handle, retain=False) if handle else None
