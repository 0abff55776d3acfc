"""An open OpenCL device: its queue, memory and built kernels."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import pyopencl as cl
from numpy.typing import NDArray
from pyopencl.tools import ImmediateAllocator, MemoryPool

from gradw.kernels.plan import Scratch, Source, round_up
from gradw.kernels.problem import FLOAT_BYTES
from gradw.kernels.records import ByValue
from gradw.kernels.runtime import head_start, probe, probing, programs
from gradw.kernels.runtime.properties import POCL_PLATFORM, stand_in_processor, traits_of
from gradw.kernels.sources import source_text

Buffer = cl.Buffer
KernelArgument = Buffer | cl.LocalMemory | np.generic | ByValue | None
DriverError = cl.Error
OutOfMemory = cl.MemoryError

_ZERO = np.zeros(1, np.float32)

FEWEST_COUNTERS = 4096
MOST_IDLE_POOLED_BYTES = 32 << 20
"""On a CPU, where the pool lies in the host's memory. A GPU's may keep an eighth of the card."""
BUFFERS_PER_BLOCK, MOST_BLOCK_BYTES = 64, 16 << 20


class Device:
    """All work goes through one in-order queue, so a launch sees all that was enqueued before it."""

    def __init__(self, device: cl.Device, overrides: Path | None = None) -> None:
        """Files in `overrides` replace the package's kernel sources of the same path."""
        self.name: str = device.name.strip()
        self.driver: str = device.driver_version
        self.traits = traits_of(device)
        self.handle = device
        self.overrides = overrides
        if device.platform.name == POCL_PLATFORM:
            # Otherwise PoCL compiles each kernel again in every process. It reads this at every launch.
            os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
            probe.name_processor(device.int_ptr, stand_in_processor(device))
        self._programs: dict[Source, cl.Program] = {}
        self._kernels: dict[tuple[Source, str], cl.Kernel] = {}
        self._scratch: dict[str, cl.Buffer] = {}
        self._counters: cl.Buffer | None = None

    @cached_property
    def context(self) -> cl.Context:
        """Asked for late, so that plans can be made while it opens."""
        return head_start.take_context(self.handle) or cl.Context([self.handle])

    @cached_property
    def queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self.context)

    @cached_property
    def transfer_queue(self) -> cl.CommandQueue:
        """For copies that need not wait for kernels."""
        return cl.CommandQueue(self.context)

    @cached_property
    def pool(self) -> MemoryPool:
        return MemoryPool(ImmediateAllocator(self.queue))

    @cached_property
    def cleared_memory(self) -> "ClearedMemory":
        return ClearedMemory(self)

    def program(self, source: Source) -> cl.Program:
        if source not in self._programs:
            self._programs[source] = programs.build(self.context, source_text(source, self.overrides))
        return self._programs[source]

    def build_aside(self, source: Source) -> None:
        """On a machine's first run, has the probe's process build a program that will be needed later."""
        probing.build_aside(self.handle, source_text(source, self.overrides))

    def new_kernel(self, source: Source, name: str) -> cl.Kernel:
        return cl.Kernel(self.program(source), name)

    def shared_kernel(self, source: Source, name: str) -> cl.Kernel:
        """Enqueue it before its arguments are set again. pyopencl takes milliseconds to make a new one."""
        if (source, name) not in self._kernels:
            self._kernels[source, name] = self.new_kernel(source, name)
        return self._kernels[source, name]

    def allocate(self, nbytes: int) -> cl.Buffer:
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, nbytes)

    def pooled(self, nbytes: int) -> Buffer:
        """Only for work on `queue`: once dropped, its memory is used again, even if that work still waits."""
        pool, traits = self.pool, self.traits
        buffer = pool.allocate(nbytes)
        if pool.managed_bytes - pool.active_bytes > (
            MOST_IDLE_POOLED_BYTES if traits.is_cpu else traits.memory_bytes // 8
        ):
            pool.free_held()
        return cast(Buffer, buffer)  # It serves as one, though pyopencl's types do not say so.

    def zeros(self, count: int) -> Buffer:
        buffer = self.pooled(count * FLOAT_BYTES)
        self.clear(buffer, count)
        return buffer

    def clear(self, buffer: Buffer, count: int, start: int = 0) -> None:
        cl.enqueue_fill_buffer(self.queue, buffer, _ZERO, start * FLOAT_BYTES, count * FLOAT_BYTES)

    def counters(self, count: int) -> cl.Buffer:
        """Zeros that all plans share, since every launch leaves them as it found them."""
        if self._counters is None or self._counters.size < count * FLOAT_BYTES:
            self._counters = self.allocate(max(count, FEWEST_COUNTERS) * FLOAT_BYTES)
            self.clear(self._counters, self._counters.size // FLOAT_BYTES)
        return self._counters

    def scratch(self, wanted: Scratch) -> cl.Buffer:
        """A buffer of any content, which the next plan that asks for the name will overwrite."""
        held = self._scratch.get(wanted.name)
        if held is None or held.size < wanted.nbytes:
            held = self._scratch[wanted.name] = self.allocate(wanted.nbytes)
        return held

    def upload(self, array: NDArray[Any]) -> cl.Buffer:
        """A buffer for kernels to read. A CPU reads the array itself: leave it alone until they finish."""
        how = cl.mem_flags.USE_HOST_PTR if self.traits.is_cpu else cl.mem_flags.COPY_HOST_PTR
        return cl.Buffer(self.context, cl.mem_flags.READ_ONLY | how, hostbuf=np.ascontiguousarray(array))

    def copy_of(self, array: NDArray[Any]) -> cl.Buffer:
        """A buffer for kernels to change."""
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        return cl.Buffer(self.context, flags, hostbuf=np.ascontiguousarray(array))

    def repeated(self, block: NDArray[Any], count: int) -> cl.Buffer:
        """A buffer of `count` elements, filled with copies of the block."""
        buffer, filled = self.allocate(count * block.itemsize), block[:count].nbytes
        cl.enqueue_copy(self.queue, buffer, block[:count])
        while filled < buffer.size:
            added = min(filled, buffer.size - filled)
            cl.enqueue_copy(self.queue, buffer, buffer, byte_count=added, dst_offset=filled)
            filled += added
        return buffer

    def duplicate(self, buffer: Buffer) -> Buffer:
        copy = self.allocate(buffer.size)
        cl.enqueue_copy(self.queue, copy, buffer)
        return copy

    def poison(self, buffer: Buffer) -> None:
        """Fills it with bits that are NaN in every type."""
        cl.enqueue_fill_buffer(self.queue, buffer, np.full(1, 0xFF, np.uint8), 0, buffer.size)

    def download(self, buffer: Buffer, count: int) -> NDArray[np.float32]:
        """Waits for the queue."""
        array = np.empty(count, np.float32)
        cl.enqueue_copy(self.queue, array, buffer)
        return array


class Cleared(NamedTuple):
    buffer: Buffer
    floats: int
    block: Buffer
    """Held, or the pool would hand the memory out again."""


class ClearedMemory:
    """Hands out small buffers of zeros from a block that is cleared at once, since each fill costs 5 us."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._alignment = device.handle.mem_base_addr_align // 8
        self._used = self._size = 0

    def take(self, floats: int) -> Cleared:
        nbytes = round_up(floats * FLOAT_BYTES, self._alignment)
        if self._used + nbytes > self._size:
            self._used, self._size = 0, max(nbytes, min(BUFFERS_PER_BLOCK * nbytes, MOST_BLOCK_BYTES))
            self._block = self._device.zeros(self._size // FLOAT_BYTES)
            self._whole = cast(Buffer, cl.Buffer.from_int_ptr(self._block.int_ptr))
        start, self._used = self._used, self._used + nbytes
        return Cleared(self._whole.get_sub_region(start, nbytes), floats, self._block)
