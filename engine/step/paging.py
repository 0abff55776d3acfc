"""Streams parameters and their state through a device, a page at a time.

A page holds pieces of parameters, and each piece has a column for its values, for each slot and for each
record. Threads read the next pages from the checkpoint and write the last ones to the output, while the
device updates the current one in place. Small parameters share a page, so they cost no copy of their own.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from gradw.engine.dtypes import HOLDERS, Array
from gradw.engine.optimizers.state import MASTER, Update
from gradw.engine.step.work import Output, Segment, Step
from gradw.engine.tensors import DELTA, VALUES, Flat, read_floats
from gradw.engine.threads import THREADS, Tasks
from gradw.kernels.plan import round_up
from gradw.kernels.runtime.device import Buffer, Device
from gradw.kernels.runtime.pinned import BLOCK_BYTES
from gradw.kernels.runtime.transfer import Page
from gradw.kernels.runtime.update import CPU_BLOCK

GPU_PAGE_BYTES = BLOCK_BYTES - 4096
"""So that a page still fits a block once its columns are aligned."""
CPU_PAGE_BYTES = 4 << 20
MOST_PAGES_AHEAD = 4
"""That many threads read faster than storage writes, and more pages only take longer to pin."""
_COLUMN_ALIGNMENT = 64
_FLOAT32 = HOLDERS["float32"]


class Column(NamedTuple):
    offset: int
    """In bytes, within the page."""
    holder: np.dtype[Any]
    source: Flat | None
    """What it is read from. Without one, the device only writes it."""


class PagedPiece(NamedTuple):
    segment: Segment
    start: int
    size: int
    columns: dict[str, Column]
    """By the part of the parameter that they hold."""


class _Layout(NamedTuple):
    pieces: list[PagedPiece]
    nbytes: int


class Pager:
    def __init__(
        self, device: Device, step: Step, segments: Iterable[Segment], output: Output, max_memory: int
    ) -> None:
        self._device, self._step, self._output = device, step, output
        page_bytes = CPU_PAGE_BYTES if device.traits.is_cpu else GPU_PAGE_BYTES
        self._layouts = _lay_out(step, segments, page_bytes)
        self._page_bytes = max(layout.nbytes for layout in self._layouts)
        # Half of the pages are being read, and half written.
        self._depth = max(2, min(THREADS, MOST_PAGES_AHEAD, max_memory // (4 * page_bytes)))
        self._reading: deque[tuple[Tasks, list[Page]]] = deque()
        self._writing: deque[tuple[Tasks, Page]] = deque()
        self._unread = iter(self._layouts)
        self._free: list[Page] = []

    def read_ahead(self) -> None:
        while len(self._reading) < self._depth and (layout := next(self._unread, None)):
            if len(self._writing) >= self._depth:
                self._retire_oldest()
            # A new page is made by its thread, since pinning takes long.
            tasks, page = self._tasks(), [self._free.pop()] if self._free else []
            self._reading.append((tasks, page))
            tasks.start(self._read, [(layout, page)])

    def pieces(self) -> Iterator[tuple[PagedPiece, Buffer]]:
        """Each piece once it is on its way to the device. Enqueue its update before asking for the next."""
        for layout in self._layouts:
            self.read_ahead()
            tasks, holder = self._reading[0]
            tasks.wait()
            self._reading.popleft()
            (page,) = holder
            page.upload(layout.nbytes)
            for piece in layout.pieces:
                yield piece, page.buffer
            page.download(layout.nbytes)
            self._writing.append((tasks := self._tasks(), page))
            tasks.start(self._write, [(layout, page)])
        while self._writing:
            self._retire_oldest()

    def close(self) -> None:
        for tasks, _ in (*self._reading, *self._writing):
            tasks.close()

    def _tasks(self) -> Tasks:
        """A step of one page is over before a thread would have started."""
        return Tasks(inline=len(self._layouts) == 1)

    def _retire_oldest(self) -> None:
        tasks, page = self._writing[0]
        with closing(tasks):
            tasks.wait()
        self._writing.popleft()
        self._free.append(page)

    def _read(self, job: tuple[_Layout, list[Page]]) -> None:
        layout, holder = job
        if not holder:
            holder.append(Page(self._device, self._page_bytes, pinned=len(self._layouts) > 1))
        for piece in layout.pieces:
            for column in piece.columns.values():
                if column.source is None:
                    continue
                values = _view(holder[0], piece, column)
                if HOLDERS[column.source.dtype] == column.holder:
                    column.source.read_flat(piece.start, values)
                else:  # A slot that was given in 16 bits.
                    values[...] = read_floats(column.source, piece.start, piece.size)

    def _write(self, job: tuple[_Layout, Page]) -> None:
        layout, page = job
        page.wait()
        for piece in layout.pieces:
            parts = {part: _view(page, piece, column) for part, column in piece.columns.items()}
            update = self._step.updates.get(piece.segment.path)
            if update and update.tensor.is_float64:
                # The device holds float32, so the precision is kept by adding the change here.
                update.tensor.read_flat(piece.start, exact := np.empty(piece.size, np.float64))
                with np.errstate(all="ignore"):
                    parts[VALUES] = exact + (
                        parts[DELTA] if DELTA in self._step.records else parts.pop(DELTA)
                    )
            for part, values in parts.items():
                self._output.write(piece.segment.path, part, piece.start, values)


def _view(page: Page, piece: PagedPiece, column: Column) -> Array:
    return page.host[column.offset : column.offset + piece.size * column.holder.itemsize].view(column.holder)


def _lay_out(step: Step, segments: Iterable[Segment], page_bytes: int) -> list[_Layout]:
    layouts: list[_Layout] = []
    pieces: list[PagedPiece] = []
    used = 0
    for segment in segments:
        parts = _parts(step.updates.get(segment.path), step.records)
        element_bytes = sum(holder.itemsize for holder, _ in parts.values()) or 1
        most = page_bytes // element_bytes // CPU_BLOCK * CPU_BLOCK
        for start in range(0, segment.size, most):
            size = min(most, segment.size - start)
            if pieces and used + size * element_bytes > page_bytes:
                layouts.append(_Layout(pieces, used))
                pieces, used = [], 0
            columns = {}
            for part, (holder, source) in parts.items():
                columns[part] = Column(used, holder, source)
                used += round_up(size * holder.itemsize, _COLUMN_ALIGNMENT)
            pieces.append(PagedPiece(segment, start, size, columns))
    return [*layouts, _Layout(pieces, used or _COLUMN_ALIGNMENT)]


def _parts(update: Update | None, records: Iterable[str]) -> dict[str, tuple[np.dtype[Any], Flat | None]]:
    parts: dict[str, tuple[np.dtype[Any], Flat | None]] = dict.fromkeys(records, (_FLOAT32, None))
    if update:
        parts[VALUES] = HOLDERS[update.tensor.dtype], update.tensor
        parts |= {name: (_FLOAT32, slot) for name, slot in update.slots.items()}
        if update.keeps_master:
            parts[MASTER] = _FLOAT32, update.master
        if update.tensor.is_float64:
            parts[DELTA] = _FLOAT32, None
    return parts
