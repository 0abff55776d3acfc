"""A file that is replaced whole or not at all, by one process at a time."""

import fcntl
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Self

from gradw.engine.errors import BusyError, GradwError, InputError, OutputError
from gradw.engine.hdf5.checkpoint import Checkpoint, fingerprint
from gradw.engine.hdf5.location import printable

_ACCESS_LIST = "system.posix_acl_access"
_entered: set["Target"] = set()


class Target:
    """Enter it before opening the checkpoint, write `draft`, then `publish`. Leaving removes all else.

    Writers exclude each other through a lock file beside the target, so that readers, whom HDF5 makes
    lock the file itself, are never turned away. Both names are fixed, so the next run clears up
    after a killed one.
    """

    def __init__(self, path: Path, *, replace: bool, step_id: str | None = None) -> None:
        """`replace` is `--force` or `--in-place`."""
        self.path = path
        self.step_id = step_id
        self.done = False
        """Once entered: the file already records `step_id`, so there is nothing to do."""
        self._replace = replace
        self._real = Path(os.path.realpath(path))
        name = os.fsencode(self._real.name)
        stem = self._real.name if len(name) < 200 else sha256(name).hexdigest()
        self.draft = self._real.parent / f".{stem}.gradw-draft"
        self._lock_path = self._real.parent / f".{stem}.gradw-lock"
        self._lock: int | None = None

    def __enter__(self) -> Self:
        _entered.add(self)
        try:
            with self.writing():
                if self._real.exists() and not self._real.is_file():
                    raise InputError(f"{printable(self.path)} is not a regular file; name a file to write")
                self._acquire()
                self.draft.unlink(missing_ok=True)
                self.done = self._records_step()
                if not self.done:
                    self._check_replaceable()
        except Exception:
            self.__exit__()
            raise
        except BaseException:
            self._clear_up()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._lock is not None:
            for leftover in (self.draft, self._lock_path):
                with suppress(OSError):
                    leftover.unlink()
            self._release()
        _entered.discard(self)

    @staticmethod
    def clear_up_all() -> None:
        """After a signal, which may have cut short the entering or the leaving itself."""
        for target in list(_entered):
            target._clear_up()

    def refuse_inputs(self, inputs: Iterable[Path]) -> None:
        """Refuses to replace any of these files, under whatever name."""
        for path in inputs:
            with suppress(OSError):
                if self._real.samefile(path):
                    raise InputError(
                        f"{printable(self.path)} would replace the input {printable(path)}; choose another"
                        " name, or use --in-place to update a checkpoint"
                    )

    def publish(self) -> None:
        """Makes the finished draft the file, durably."""
        with self.writing():
            self._check_replaceable()
            with self.draft.open("rb") as draft:
                if self._real.exists():
                    _copy_permissions(self._real, draft.fileno())
                os.fsync(draft.fileno())
            self.draft.replace(self._real)
        with suppress(OSError):  # The step has happened, whatever the folder says now.
            folder = os.open(self._real.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def create_draft(self) -> int:
        """An open, empty draft that nobody can read who could not read the file it replaces."""
        mode = stat.S_IMODE(self._real.stat().st_mode) | 0o600 if self._real.exists() else 0o666
        self.draft.unlink(missing_ok=True)
        return os.open(self.draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else printable(error)
            raise OutputError(f"{printable(self.path)} could not be written: {reason}") from error

    def _acquire(self) -> None:
        while self._lock is None:
            lock = os.open(self._lock_path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            try:
                self._try_lock(lock, fcntl.LOCK_EX)
                with suppress(OSError):
                    os.fchmod(lock, 0o666)  # If this run is killed, the next may be another user's.
                # Its last holder may have removed this lock file after it was opened here.
                with suppress(FileNotFoundError):
                    if os.path.samestat(os.fstat(lock), self._lock_path.stat()):
                        self._lock = lock
            finally:
                if self._lock is None:
                    os.close(lock)

    def _release(self) -> None:
        lock, self._lock = self._lock, None
        if lock is not None:
            os.close(lock)

    def _clear_up(self) -> None:
        """From any state. It locks anew, since the names are another run's once the lock file is gone."""
        self._release()
        with suppress(OSError, GradwError):
            self._acquire()
        self.__exit__()

    def _try_lock(self, descriptor: int, kind: int) -> None:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise BusyError(
                f"another process is writing {printable(self.path)}; try again when it has finished"
            ) from error
        except OSError as error:
            raise OutputError(
                f"{printable(self.path)} cannot be locked ({error.strerror}), so another run could overwrite"
                " this one's step; turn on the file system's locks (Lustre: -o flock), or write elsewhere"
            ) from error

    def _records_step(self) -> bool:
        if self.step_id is not None:
            with suppress(InputError), Checkpoint(self.path) as existing:
                return fingerprint(self.step_id) in existing.step_ids()
        return False

    def _check_replaceable(self) -> None:
        if self._real.exists():
            if not self._replace:
                raise InputError(f"{printable(self.path)} exists; pass --force to replace it")
            with self._real.open("rb") as existing:
                self._try_lock(existing.fileno(), fcntl.LOCK_SH)


def _copy_permissions(source: Path, descriptor: int) -> None:
    old = source.stat()
    for owner in (-1, old.st_uid):  # Only root may give a file away.
        with suppress(OSError):
            os.fchown(descriptor, owner, old.st_gid)
    os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
    if sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(descriptor, _ACCESS_LIST, os.getxattr(source, _ACCESS_LIST))
