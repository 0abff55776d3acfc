"""Moving data between host threads and a device while its kernels run."""

from collections import deque
from collections.abc import Callable
from threading import Lock
from typing import Any

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

from gradw.kernels.runtime.device import Buffer, Device
from gradw.kernels.runtime.pinned import BLOCK_BYTES, Bytes, take_pinned

Copy = cl.Event

COPIES_UNDER_WAY = 2
"""Pinned buffers beyond one for each thread, so that the oldest copy has usually ended when one is wanted."""
_ALIGNMENT = 4096


class Fence:
    """Is passed once the device has done all that was enqueued before it."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._event = cl.enqueue_marker(queue)
        queue.flush()

    @property
    def passed(self) -> bool:
        return bool(self._event.command_execution_status <= cl.command_execution_status.COMPLETE)

    def wait(self) -> None:
        self._event.wait()


class Page:
    """Host memory and its image on the device. On a CPU they are the same memory, and nothing is copied."""

    def __init__(self, device: Device, nbytes: int, pinned: bool) -> None:
        self._queue = device.queue
        self._copies: list[cl.Event] = []
        """pyopencl waits for a copy when its event is dropped, so the events are held."""
        if device.traits.is_cpu:
            self.host = _aligned(nbytes)
            flags = cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR
            self.buffer: Buffer = cl.Buffer(device.context, flags, hostbuf=self.host)
        else:
            self.host = take_pinned(device.transfer_queue, nbytes) if pinned else _aligned(nbytes)
            self.buffer = device.allocate(nbytes)

    def upload(self, nbytes: int) -> None:
        self._copies = [cl.enqueue_copy(self._queue, self.buffer, self.host[:nbytes], is_blocking=False)]

    def download(self, nbytes: int) -> None:
        self._copies.append(cl.enqueue_copy(self._queue, self.host[:nbytes], self.buffer, is_blocking=False))
        self._queue.flush()

    def wait(self) -> None:
        self._copies[-1].wait()


class Staging:
    """Pinned memory through which threads upload, on a queue where copies need not wait for kernels."""

    def __init__(self, device: Device) -> None:
        self._queue = device.transfer_queue
        self._sent: deque[tuple[Bytes, cl.Event]] = deque()
        """Each pinned buffer that no thread holds, with its latest copy, oldest first."""
        self._lock = Lock()

    def send(self, fill: Callable[[Bytes], None], nbytes: int, to: Buffer, offset: int) -> Copy:
        """Only starts the copy. Threads that wait for theirs take turns, at two thirds of the speed."""
        pinned = self._take()
        fill(pinned[:nbytes])
        copy = cl.enqueue_copy(self._queue, to, pinned[:nbytes], dst_offset=offset, is_blocking=False)
        self._queue.flush()
        self._sent.append((pinned, copy))
        return copy

    def wait(self) -> None:
        self._queue.finish()

    def _take(self) -> Bytes:
        with self._lock:
            oldest = self._sent.popleft() if len(self._sent) > COPIES_UNDER_WAY else None
        if oldest is None:
            return take_pinned(self._queue, BLOCK_BYTES)
        pinned, copy = oldest
        copy.wait()
        return pinned


def _aligned(nbytes: int) -> NDArray[Any]:
    memory = np.empty(nbytes + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return memory[start : start + nbytes]
