"""The bytes of a file that is being written: from any thread, with copying and flushing in the background."""

import errno
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

_COPY_BYTES = 16 << 20
_SMALL_BYTES = 256 << 10
"""Copied at once, since a thread can wait milliseconds for the interpreter after each system call."""
_FLUSH_BYTES = 16 << 20
_MOST_UNFLUSHED_BYTES = 512 << 20
"""Writers wait beyond this, so that a step's progress is the storage's and its last flush is short."""
_PROGRESS_SECONDS = 0.1
_NO_KERNEL_COPY = (errno.EXDEV, errno.ENOSYS, errno.EINVAL, errno.EOPNOTSUPP, errno.EPERM)

_flush = getattr(os, "fdatasync", os.fsync)


class Run(NamedTuple):
    """Bytes to copy from another file."""

    source: int
    destination: int
    size: int


class DraftFile:
    """Its methods raise `OSError`, also for what failed in the background."""

    def __init__(self, descriptor: int, durable: bool = True) -> None:
        self.descriptor = descriptor
        self._durable = durable
        self._changed = threading.Condition()
        self._failure: OSError | None = None
        self._threads = 0
        self._is_flushing = False
        self._unflushed = self._to_copy = self._copied = 0
        self._kernel_copies = hasattr(os, "copy_file_range")

    def write_at(self, offset: int, data: Any) -> None:
        """`data` is any contiguous buffer, and may be reused as soon as this returns."""
        self._raise_failure()
        rest = memoryview(data).cast("B")
        size = len(rest)
        while rest:
            rest = rest[os.pwrite(self.descriptor, rest, offset + size - len(rest)) :]
        self._count(size)

    def copy_now(self, source: int, run: Run) -> None:
        """Within the kernel where it can, which on some file systems shares the blocks instead."""
        self._raise_failure()
        start, destination, size = run
        while size:
            count = self._copy_some(source, start, destination, size)
            if count == 0:
                raise OSError("the file that it is copied from has become shorter")
            start, destination, size = start + count, destination + count, size - count

    def copy_from(self, source: int, runs: Iterable[Run]) -> None:
        """Copies in the background. Write nothing else to these bytes; `source` may be closed at once."""
        pieces: list[Run] = []
        for run in runs:
            if run.size < _SMALL_BYTES:
                self.copy_now(source, run)
            else:
                pieces += _pieces(run)
        if not pieces:
            return
        own_source = os.dup(source)

        def copy() -> None:
            try:
                for piece in pieces:
                    self.copy_now(own_source, piece)
                    with self._changed:
                        self._copied += piece.size
            finally:
                os.close(own_source)

        with self._changed:
            self._to_copy += sum(piece.size for piece in pieces)
            self._start(copy)

    def wait_for_copies(self, progress: Callable[[float], None]) -> None:
        """Flushing may go on. `progress` is told of each further share of the rest."""
        reported = self._copied
        rest = self._to_copy - reported
        while not self._has_copied(_PROGRESS_SECONDS):
            if (copied := self._copied) > reported:
                progress((copied - reported) / rest)
                reported = copied
        self._raise_failure()

    def wait(self) -> None:
        """Until nothing runs in the background."""
        self._join()
        self._raise_failure()

    def close(self) -> None:
        """Abandons what is unfinished."""
        with self._changed:
            self._failure = OSError(errno.EBADF, "the draft is closed")
            self._changed.notify_all()
        self._join()
        descriptor, self.descriptor = self.descriptor, -1
        with suppress(OSError):
            os.close(descriptor)

    def _copy_some(self, source: int, start: int, destination: int, size: int) -> int:
        if self._kernel_copies:
            try:
                if count := os.copy_file_range(source, self.descriptor, size, start, destination):
                    self._count(count)
                    return count
            except OSError as error:
                if error.errno not in _NO_KERNEL_COPY:
                    raise
            self._kernel_copies = False
        data = os.pread(source, min(size, _COPY_BYTES), start)
        self.write_at(destination, data)
        return len(data)

    def _count(self, size: int) -> None:
        if not self._durable:
            return
        with self._changed:
            self._unflushed += size
            if self._unflushed >= _FLUSH_BYTES and not self._is_flushing:
                self._is_flushing = True
                self._start(self._keep_flushing)
            while self._unflushed > _MOST_UNFLUSHED_BYTES and not self._failure:
                self._changed.wait()

    def _keep_flushing(self) -> None:
        while True:
            with self._changed:
                if self._unflushed < _FLUSH_BYTES or self._failure:
                    self._is_flushing = False
                    return
                self._unflushed = 0
                self._changed.notify_all()
            _flush(self.descriptor)

    def _start(self, work: Callable[[], None]) -> None:
        def run() -> None:
            failure: OSError | None = OSError("a thread that was writing it has stopped")
            try:
                work()
                failure = None
            except OSError as error:
                failure = error
            finally:
                with self._changed:
                    self._failure = self._failure or failure
                    self._threads -= 1
                    self._changed.notify_all()

        # The caller holds the condition, so the thread cannot end before it is counted.
        threading.Thread(target=run, name="gradw-draft", daemon=True).start()
        self._threads += 1

    def _has_copied(self, timeout: float) -> bool:
        """Also after a failure, which ends the copying."""
        with self._changed:
            return self._changed.wait_for(
                lambda: self._copied == self._to_copy or bool(self._failure), timeout
            )

    def _join(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._threads <= 0)

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure


def _pieces(run: Run) -> Iterator[Run]:
    """Cut at round offsets, since only whole blocks can be shared."""
    start, end = run.source, run.source + run.size
    while start < end:
        stop = min(end, start - start % _COPY_BYTES + _COPY_BYTES)
        yield Run(start, start - run.source + run.destination, stop - start)
        start = stop
