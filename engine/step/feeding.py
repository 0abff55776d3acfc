"""Brings slices to an OpenCL device, so that reading, uploading and computing overlap.

Threads read ahead, across layers, as far as a window of bytes allows. Where a file allows it, a GPU's slices
never lie whole in the host's memory: threads read them a piece at a time into pinned memory.
"""

from collections import deque
from collections.abc import Generator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from gradw.engine.dtypes import HOLDERS
from gradw.engine.layers.slices import AnySlice, SliceInput
from gradw.engine.tensors import Stream
from gradw.engine.threads import Tasks
from gradw.kernels.runtime.device import Buffer, Device
from gradw.kernels.runtime.pinned import BLOCK_BYTES
from gradw.kernels.runtime.transfer import Copy, Fence, Staging

READ_AHEAD_BYTES = 192 << 20
"""Enough to keep all threads reading. The window is larger only to hold two large slices."""
READ_AHEAD_SLICES = 64
"""Keeps thousands of small layers from filling the window, which would gain nothing."""
LEAST_THREADED_BYTES = 4 << 20
"""A step with less is read before a thread would have started."""
LEAST_STAGED_BYTES = 16 << 20
"""A step with less is uploaded in less time than it takes to pin the memory."""
LEAST_STAGED_REGION = 256 << 10


class _Load(NamedTuple):
    nbytes: int
    buffers: dict[int, Buffer]
    """By the input's index. Threads fill it in."""
    staged: list[Buffer]
    copies: list[Copy]
    tasks: Tasks


class Feeder:
    """Lives as long as its device, since pinned memory and buffers are slow to get."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.stages = not device.traits.is_cpu
        """A CPU's kernels read the host's arrays where they are."""
        self._spare: list[Buffer] = []

    @cached_property
    def _staging(self) -> Staging:
        return Staging(self.device)

    def arrivals(self, slices: Sequence[AnySlice], max_memory: int) -> Generator[list[Buffer], None, None]:
        """Each slice's inputs. Enqueue their work before asking for the next, and close the generator."""
        sizes = [part.nbytes for part in slices]
        total = sum(sizes)
        window = min(max_memory, max(READ_AHEAD_BYTES, 2 * max(sizes, default=0)))
        stages = self.stages and total >= LEAST_STAGED_BYTES
        arriving: deque[_Load] = deque()
        running: deque[tuple[Fence, _Load]] = deque()
        started = held = 0
        try:
            for _ in slices:
                while started < len(slices):
                    fits = (
                        held + sizes[started] <= window and len(arriving) + len(running) < READ_AHEAD_SLICES
                    )
                    if running and (running[0][0].passed or not (fits or arriving)):
                        held -= self._retire(*running.popleft())
                    elif fits or not held:
                        arriving.append(
                            load := _Load(sizes[started], {}, [], [], Tasks(total < LEAST_THREADED_BYTES))
                        )
                        self._start(slices[started], load, stages)
                        started, held = started + 1, held + load.nbytes
                    else:
                        break
                load = arriving[0]
                load.tasks.wait()
                for copy in load.copies:
                    copy.wait()
                yield [load.buffers[index] for index in sorted(load.buffers)]
                running.append((Fence(self.device.queue), arriving.popleft()))
        finally:
            for load in arriving:
                load.tasks.close()
            if stages:
                self._staging.wait()
            self.device.queue.finish()  # A CPU reads the arrays in place, so they must outlive its kernels.
            self._spare += (buffer for _, load in running for buffer in load.staged)

    def _start(self, part: AnySlice, load: _Load, stages: bool) -> None:
        inputs: Sequence[SliceInput] = part.inputs
        for index, region in enumerate(inputs):
            if stages and region.nbytes >= LEAST_STAGED_REGION and (stream := region.stream()):
                load.buffers[index] = buffer = self._buffer(region.nbytes)
                load.staged.append(buffer)
                self._stage(region, stream, buffer, load)
            else:
                load.tasks.start_in_order(self._upload, region, load.buffers, index)

    def _upload(self, region: SliceInput, buffers: dict[int, Buffer], index: int) -> None:
        buffers[index] = self.device.upload(region.read())

    def _stage(self, region: SliceInput, stream: Stream, buffer: Buffer, load: _Load) -> None:
        holder, nbytes, staging = HOLDERS[region.source.dtype], region.nbytes, self._staging

        def send(offset: int) -> None:
            position, size = offset // holder.itemsize, min(BLOCK_BYTES, nbytes - offset)
            copy = staging.send(lambda pinned: stream(position, pinned.view(holder)), size, buffer, offset)
            load.copies.append(copy)

        load.tasks.start(send, range(0, nbytes, BLOCK_BYTES))

    def _retire(self, fence: Fence, load: _Load) -> int:
        fence.wait()
        load.buffers.clear()
        self._spare += load.staged
        return load.nbytes

    def _buffer(self, nbytes: int) -> Buffer:
        """A spare one that is not much too large. A new one takes the place of spare ones as large."""
        self._spare.sort(key=lambda buffer: buffer.size)
        for index, buffer in enumerate(self._spare):
            if nbytes <= buffer.size <= 2 * nbytes:
                return self._spare.pop(index)
        freed = 0
        with suppress(IndexError):
            while freed < nbytes:
                freed += self._spare.pop(0).size
        return self.device.allocate(nbytes)
