"""The host's side of `tasks.h`: the ways to share the steps of all tiles among the SMs."""

from dataclasses import dataclass
from typing import NamedTuple

from gradw.kernels.plan import Counters, Scratch, ceil_div
from gradw.kernels.problem import FLOAT_BYTES
from gradw.kernels.records import Record, UInt

MOST_TASK_WGMMAS = 8192
"""Beyond this, what a promotion leaves in the accumulators is no longer small."""


@dataclass(frozen=True)
class TaskShape(Record):
    """What depends on the size of the batch, and so is not compiled in."""

    samples: UInt
    """As the loaders count them, which may be each pixel."""
    splits: UInt
    fewest_steps: UInt
    """Of any split."""
    longer_splits: UInt
    """The first so many have a step more."""
    surplus: UInt
    rounds: UInt
    """Of packing."""
    early_rows: UInt


class Tasks(NamedTuple):
    tiles: int
    steps: int
    """Of each tile."""
    most_splits: int
    """That the program serves. A small batch has too few steps for them all."""
    sms: int
    stream_k: bool = False
    """Whether the work of a partial last wave is shared by all SMs."""

    def __str__(self) -> str:
        of_most = "" if self.splits == self.most_splits else f" of {self.most_splits}"
        return f"split {self.splits}{of_most}" + (", stream-K" if self.stream_k else "")

    @property
    def splits(self) -> int:
        return min(self.most_splits, self.steps)

    @property
    def total(self) -> int:
        return self.tiles * self.splits

    @property
    def surplus(self) -> int:
        """The tasks that stream-K adds to the first wave."""
        return self.total % self.sms if self.stream_k and self.total > self.sms else 0

    @property
    def waves(self) -> float:
        return self.total / self.sms if self.surplus else ceil_div(self.total, self.sms)

    @property
    def idle_share(self) -> float:
        """Of all SMs' time."""
        return 1 - self.total / (self.waves * self.sms)

    @property
    def most_steps(self) -> int:
        """Of any task."""
        return ceil_div(self.steps, self.splits)

    def short_enough(self, step_wgmmas: int) -> "Tasks":
        """With more splits if accuracy needs them."""
        fewest = ceil_div(self.steps * step_wgmmas, MOST_TASK_WGMMAS)
        return self._replace(most_splits=max(self.most_splits, fewest))

    def shape(self, samples: int, rounds: int = 0, early_rows: int = 0) -> TaskShape:
        return TaskShape(
            samples, self.splits, *divmod(self.steps, self.splits), self.surplus, rounds, early_rows
        )

    def counters(self, consumer_threads: int, progress: int = 0) -> Counters:
        """Those of `grid.h`."""
        return Counters(2 + progress + self.stream_k * self.sms * consumer_threads // 32)

    def handed_sums(self, consumer_threads: int, mma_columns: int) -> Scratch | None:
        """For `handover.h`, with a vector for the bias."""
        thread_bytes = (mma_columns // 2 + 4) * FLOAT_BYTES
        return Scratch("handed sums", self.sms * consumer_threads * thread_bytes) if self.stream_k else None


def task_options(tiles: int, steps: int, step_wgmmas: int, sms: int) -> list[Tasks]:
    """With the fewest splits, and with those that just fill some number of waves, or half of one.

    Stream-K needs only the splits that give it more than one wave.
    """
    least = Tasks(tiles, steps, 1, sms).short_enough(step_wgmmas)
    fewest = least.most_splits
    waves = tiles * fewest // sms
    filling = [sms // 2 // tiles, *(wave * sms // tiles for wave in range(waves, waves + 4))]
    more = sorted({splits for splits in filling if splits > fewest and steps > 1})
    found = [least, *(Tasks(tiles, steps, splits, sms) for splits in more)]
    streamed = Tasks(tiles, steps, max(fewest, sms // tiles + 1), sms, stream_k=True)
    return [*found, streamed] if streamed.surplus else found
