"""Pinned host memory, from which a GPU copies at full speed. Each MiB takes 0.6 ms to pin."""

from collections import defaultdict
from contextlib import suppress

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

BLOCK_BYTES = 8 << 20
"""What is copied at a time. Each copy costs 0.2 ms that threads cannot share."""
MOST_BLOCKS_AHEAD = 22
"""About what the threads of a large step hold."""

_ahead: dict[cl.Context, list[Bytes]] = defaultdict(list)


def pin_ahead(context: cl.Context, most_bytes: int) -> None:
    """For a thread with nothing else to do. It only saves time."""
    with suppress(cl.Error):
        queue = cl.CommandQueue(context)
        for _ in range(min(MOST_BLOCKS_AHEAD, most_bytes // BLOCK_BYTES)):
            _ahead[context].append(_new(queue, BLOCK_BYTES))


def take_pinned(queue: cl.CommandQueue, nbytes: int) -> Bytes:
    with suppress(IndexError):
        if nbytes <= BLOCK_BYTES and queue.context in _ahead:
            return _ahead[queue.context].pop()
    return _new(queue, nbytes)


def _new(queue: cl.CommandQueue, nbytes: int) -> Bytes:
    memory = cl.Buffer(queue.context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, nbytes)
    access, byte = cl.map_flags.WRITE, np.dtype(np.uint8)
    mapped, _ = cl.enqueue_map_buffer(queue, memory, access, 0, (nbytes,), byte)
    return np.asarray(mapped)
