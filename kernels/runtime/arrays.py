"""`pyopencl.array.Array`, in which the Python API takes and returns tensors that stay on the device."""

from collections.abc import Callable
from functools import lru_cache
from math import prod
from typing import Any, cast

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray
from pyopencl import array as cl_array

from gradw.kernels.runtime.device import Buffer, Device

DeviceArray = cl_array.Array
Queue = cl.CommandQueue
empty_like: Callable[[DeviceArray], Any] = cl_array.empty_like


def device_of(queue: Queue) -> Device:
    """One that works through the caller's own queue."""
    if queue.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE:
        raise ValueError("the queue must run its commands in order")
    device = Device(queue.device)
    device.context, device.queue = queue.context, queue
    return device


def new_array(
    device: Device, shape: tuple[int, ...], dtype: np.dtype[Any], data: Buffer | None = None
) -> DeviceArray:
    """It takes 30 us. `empty_like` of it takes 3."""
    return DeviceArray(device.queue, shape, dtype, allocator=device.pool, data=data)


def to_device(device: Device, array: NDArray[Any]) -> DeviceArray:
    return new_array(device, array.shape, array.dtype, device.copy_of(array) if array.size else None)


def buffer_of(device: Device, array: DeviceArray) -> Buffer:
    """Its elements from the start of a buffer: its own, or a copy if it is a view that starts later."""
    if array.context != device.context:
        raise ValueError("it is in another OpenCL context; make it on `engine.queue`")
    if not _is_contiguous(array.shape, array.strides, array.dtype.itemsize):
        raise ValueError("it is not C-contiguous")
    if array.events and array.queue != device.queue:
        cl.enqueue_barrier(device.queue, array.events)
    buffer = cast(Buffer, array.base_data)
    if array.offset:
        whole, buffer = buffer, device.pooled(array.nbytes)
        cl.enqueue_copy(device.queue, buffer, whole, byte_count=array.nbytes, src_offset=array.offset)
    return buffer


@lru_cache(maxsize=4096)
def _is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...], item_bytes: int) -> bool:
    """pyopencl's own flag takes 10 us for each new array."""
    return all(
        size == 1 or strides[axis] == item_bytes * prod(shape[axis + 1 :]) for axis, size in enumerate(shape)
    )
