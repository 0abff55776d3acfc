"""What runs in the background of a draft, and who waits for it."""

import errno
import os
import threading

import pytest

from gradw.engine.files import draft_file
from gradw.engine.files.draft_file import DraftFile, Run

CONTENT = bytes(range(256)) * 4096


@pytest.fixture
def draft(tmp_path):
    opened = DraftFile(os.open(tmp_path / "draft", os.O_RDWR | os.O_CREAT))
    yield opened
    opened.close()


def copy_into(draft, folder, size):
    (folder / "source").write_bytes(CONTENT)
    with (folder / "source").open("rb") as source:
        draft.copy_from(source.fileno(), [Run(0, 0, size)])


def test_copies_end_before_a_flush_whose_failure_is_still_raised(draft, tmp_path, monkeypatch):
    has_read = threading.Event()

    def fail_late(descriptor):
        has_read.wait(10)
        raise OSError(errno.EIO, "the disk failed")

    monkeypatch.setattr(draft_file, "_FLUSH_BYTES", 1)
    monkeypatch.setattr(draft_file, "_flush", fail_late)
    copy_into(draft, tmp_path, len(CONTENT))
    draft.wait_for_copies(lambda share: None)
    assert (tmp_path / "draft").read_bytes() == CONTENT
    has_read.set()
    with pytest.raises(OSError, match="the disk failed"):
        draft.wait()


def test_a_copy_that_fails_ends_the_wait(draft, tmp_path):
    copy_into(draft, tmp_path, 2 * len(CONTENT))
    with pytest.raises(OSError, match="has become shorter"):
        draft.wait_for_copies(lambda share: None)
