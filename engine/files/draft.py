"""A checkpoint's next version while a step writes it, in whatever format."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gradw.engine.dtypes import Array
from gradw.engine.files.atomic import AtomicFile
from gradw.engine.files.draft_file import DraftFile

Progress = Callable[[float], None]
"""Is told of each further share that is done."""


def as_float32(values: Array) -> Array:
    return np.ascontiguousarray(values, "<f4")


class Placement(NamedTuple):
    """Where the elements of one part lie, in C order."""

    output: AtomicFile
    offset: int
    encode: Callable[[Array], Array] = as_float32
    """Gives a flat piece's bytes, as an array with one item for each element."""
    file: DraftFile | None = None
    """A temporary file, for a part that its format cannot take in pieces. Otherwise the output's draft."""


@dataclass(slots=True)
class _Part:
    size: int
    written: int = 0
    placements: list[Placement] = field(default_factory=list)


class Draft:
    """A format lays it out with `add_file` and `place`. A step then calls `write`, `finish` and `publish`.

    Whatever is not published is removed when its `AtomicFile` is left.
    """

    def __init__(self) -> None:
        self.outputs: list[AtomicFile] = []
        """In the order of their publication."""
        self.last_edits: list[Callable[[Progress], None]] = []
        """Run in order by `finish`, when every part has been written and every byte copied."""
        self.last_checks: list[Callable[[], None]] = []
        """Run by `finish` after all else."""
        self.notes: list[str] = []
        """For the user, about what the next version lacks."""
        self._parts: dict[tuple[str, str], _Part] = {}
        self._counting = threading.Lock()
        self._is_finished = False

    def add_file(self, output: AtomicFile) -> DraftFile:
        self.outputs.append(output)
        return output.create_draft()

    def place(self, path: str, part: str, size: int, placement: Placement) -> None:
        """A part that is placed several times is written to each place."""
        self._parts.setdefault((path, part), _Part(size)).placements.append(placement)

    def write(self, path: str, part: str, start: int, values: Array) -> None:
        """Flat values, from any thread and in any order, each element once. The array may then be reused.

        `VALUES` come in the type that holds the parameter, or as float32 to be rounded; the rest are float32.
        """
        placed = self._parts[path, part]
        if not 0 <= start <= placed.size - values.size:
            raise IndexError(f"{values.size} elements from {start} do not fit in the {part} of {path}")
        for output, offset, encode, temporary in placed.placements:
            stored = encode(values.reshape(-1))
            try:
                (temporary or output.draft_file).write_at(offset + start * stored.itemsize, stored.view("u1"))
            except OSError as error:
                raise output.failure(error) from error
        with self._counting:
            placed.written += values.size

    def finish(self, progress: Progress = lambda share: None) -> None:
        """Completes and flushes every file, so that only renaming is left."""
        for (path, part), placed in self._parts.items():
            if placed.written != placed.size:
                raise RuntimeError(f"the {part} of {path} got {placed.written} of {placed.size} elements")
        stages = [*(output.wait_for_copies for output in self.outputs), *self.last_edits]
        reported = 0.0

        def report(share: float) -> None:
            nonlocal reported
            reported += share / len(stages)
            progress(share / len(stages))

        for stage in stages:
            stage(report)
        for output in self.outputs:
            output.flush()
        progress(1 - reported)  # A stage that had nothing to wait for reports nothing.
        for check in self.last_checks:
            check()
        self._is_finished = True

    def publish(self) -> None:
        if not self._is_finished:
            self.finish()
        for output in self.outputs:
            output.publish()
