"""A file that is replaced whole or not at all, by one process at a time."""

import errno
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Self

from gradw.engine import signals
from gradw.engine.errors import BusyError, GradwError, InputError, OutputError
from gradw.engine.files.access import Access, change_owner, is_writable
from gradw.engine.files.draft_file import DraftFile
from gradw.engine.files.location import printable
from gradw.engine.files.lock import LockError, LockFile, has_writer

Version = tuple[int, int, int]
"""A file's inode, size and time of last change."""

_entered: set["AtomicFile"] = set()


class AtomicFile:
    """Enter it before opening the checkpoint, write its draft, then `publish`. Leaving removes all else.

    Writers exclude each other through a lock file beside this one, so that readers, whom HDF5 makes
    lock the file itself, are never turned away. Where locks are local to a host, `publish` still lets only
    one of two rivals succeed.
    """

    def __init__(
        self, path: Path, *, replace: bool, check_now: bool = True, real: Path | None = None
    ) -> None:
        """`replace` is `--force` or `--in-place`. Without `check_now`, call `check_replaceable` later.

        `real` is the name that is replaced, if not the one that `path` leads to.
        """
        self.path = path
        self.replace = replace
        self.real = real or Path(os.path.realpath(path))
        self.sources: set[Path] = set()
        """The files that its contents come from. Nobody may read it who may not read them all."""
        self.successor_of = self.real
        """The file whose access it takes on, if that exists."""
        name = os.fsencode(self.real.name)
        stem = self.real.name if len(name) < 200 else sha256(name).hexdigest()
        self._draft_prefix = f".{stem}.gradw-draft"
        self.draft = self.real.with_name(f"{self._draft_prefix}-{os.urandom(8).hex()}")
        self._lock = LockFile(self.real.with_name(f".{stem}.gradw-lock"))
        self._check_now = check_now
        self._version: Version | None = None
        self._draft_file: DraftFile | None = None
        self._temporary_files: list[DraftFile] = []

    def __enter__(self) -> Self:
        _entered.add(self)
        try:
            with self.writing():
                if self.real.exists() and not self.real.is_file():
                    raise InputError(f"{printable(self.path)} is not a regular file; name a file to write")
                last_run_was_killed = self.has_lock_file
                self._acquire()
                if last_run_was_killed:
                    self._remove_other_drafts()
                self._version = self._present_version()
                if self._check_now:
                    self.check_replaceable()
        except Exception:
            self.__exit__()
            raise
        except BaseException:
            self.clear_up()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            _remove_draft(self.draft)
        for file in filter(None, (self._draft_file, *self._temporary_files)):
            file.close()
        self._lock.remove()
        _entered.discard(self)

    @property
    def has_lock_file(self) -> bool:
        """If the lock can then be taken, the last run was killed."""
        return self._lock.path.exists()

    @staticmethod
    def clear_up_all() -> None:
        """After a signal, which may have cut short the entering or the leaving itself."""
        for file in list(_entered):
            file.clear_up()

    def refuse_inputs(self, inputs: Iterable[Path]) -> None:
        """Refuses to replace any of these files, under whatever name."""
        for path in inputs:
            with suppress(OSError):
                if self.real.samefile(path):
                    raise InputError(
                        f"{printable(self.path)} would replace the input {printable(path)}; choose another"
                        " name, or use --in-place to update a checkpoint"
                    )

    def check_replaceable(self) -> None:
        with self.writing():
            if not self.real.exists():
                return
            if not self.replace:
                raise InputError(f"{printable(self.path)} exists; pass --force to replace it")
            if not is_writable(self.real):
                raise OutputError(
                    f"{printable(self.path)} could not be written: {os.strerror(errno.EACCES)};"
                    " make the file writable, or write to another"
                )
            with self.real.open("rb") as existing:
                if has_writer(existing.fileno()):
                    raise self._busy()

    def create_draft(self) -> DraftFile:
        """Opens the empty draft, which is private until it is published."""
        self._draft_file = self._create(self.draft)
        return self._draft_file

    @property
    def draft_file(self) -> DraftFile:
        assert self._draft_file is not None
        return self._draft_file

    def create_temporary(self) -> DraftFile:
        """A nameless file beside the draft, where there is room for things as large as the draft."""
        path = self.draft.with_name(f"{self.draft.name}-temporary")
        self._temporary_files.append(file := self._create(path, durable=False))
        path.unlink(missing_ok=True)
        return file

    def wait_for_copies(self, progress: Callable[[float], None]) -> None:
        with self.writing():
            self.draft_file.wait_for_copies(progress)

    def flush(self) -> None:
        """`publish` flushes too. Flushing first makes it quick, and leaves it little that can fail."""
        with self.writing():
            self.draft_file.wait()
            os.fsync(self.draft_file.descriptor)

    def publish(self) -> None:
        """Makes the finished draft the file, durably.

        Each writer removes its rivals' drafts before it compares versions. So of two that read the same
        version, one finds either the file changed or its own draft gone, even if the lock let both in.
        """
        with self.writing():
            if self._draft_file:
                self._draft_file.wait()
            self.check_replaceable()
            try:
                with self.draft.open("rb") as draft:
                    self._access(draft.fileno()).give_to(draft.fileno())
                    os.fsync(draft.fileno())
                if self._present_version() == self._version and self.draft.exists():
                    self._remove_other_drafts()
                if self._present_version() != self._version:
                    raise self._changed()
                self.draft.replace(self.real)
            except FileNotFoundError:
                raise self._changed() from None
        flush_folder(self.real.parent)

    def _changed(self) -> BusyError:
        return BusyError(f"another process wrote to {printable(self.path)} during this step; try again")

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.failure(error) from error

    def failure(self, error: OSError) -> OutputError:
        reason = os.strerror(error.errno) if error.errno else printable(error)
        return OutputError(f"{printable(self.path)} could not be written: {reason}")

    def _create(self, path: Path, durable: bool = True) -> DraftFile:
        with self.writing():
            return DraftFile(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), durable)

    def _access(self, draft: int) -> Access:
        sources = [Access.of(source) for source in sorted(self.sources) if source.exists()]
        if self.successor_of.exists():
            return Access.of(self.successor_of).limited_to(sources)
        access = self._access_of_a_new_file()
        # A source that only its group may read hands that group on, or its members would be shut out.
        group = next((source.group for source in sources if not source.is_public), access.group)
        if group != access.group and change_owner(draft, -1, group):
            access = replace(access, group=group)
        return access.limited_to(sources)

    def _access_of_a_new_file(self) -> Access:
        """As the umask, or the folder's group and default access list, would have it."""
        probe = self.draft.with_name(f"{self.draft.name}-access")
        descriptor = os.open(probe, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            return replace(Access.of(descriptor), attributes={})
        finally:
            os.close(descriptor)
            probe.unlink()

    def _present_version(self) -> Version | None:
        try:
            with self.real.open("rb") as file:  # NFS may answer a plain `stat` from its cache.
                return version(file.fileno())
        except FileNotFoundError:
            return None

    def _remove_other_drafts(self) -> None:
        with suppress(PermissionError):
            for name in os.listdir(self.real.parent):  # noqa: PTH208 (several times faster in a large folder)
                if name.startswith(self._draft_prefix) and name != self.draft.name:
                    _remove_draft(self.real.with_name(name))

    def _acquire(self) -> None:
        try:
            self._lock.acquire()
        except BlockingIOError as error:
            raise self._busy() from error
        except LockError as error:
            raise OutputError(
                f"{printable(self.path)} cannot be locked ({error.strerror});"
                " turn on the file system's locks (Lustre: -o flock), or write elsewhere"
            ) from error

    def _busy(self) -> BusyError:
        return BusyError(f"another process is writing {printable(self.path)}; try again when it has finished")

    def clear_up(self) -> None:
        """From any state. It locks anew, since the lock file may be another run's by now."""
        self._lock.release()
        with suppress(OSError, GradwError):
            self._acquire()
            self._remove_other_drafts()
        self.__exit__()


def version(descriptor: int) -> Version:
    status = os.fstat(descriptor)
    return status.st_ino, status.st_size, status.st_mtime_ns


def flush_folder(path: Path) -> None:
    """Makes a rename durable. It has happened, whatever the folder says now."""
    with suppress(OSError):
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _remove_draft(path: Path) -> None:
    """That of a model's new folder is a folder."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


signals.when_interrupted(AtomicFile.clear_up_all)
