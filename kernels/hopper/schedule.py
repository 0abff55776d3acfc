"""The ways to share a tiling's steps among the SMs."""

from typing import NamedTuple

from gradw.kernels.hopper.pack import share_warps
from gradw.kernels.hopper.reduction import Workspace
from gradw.kernels.hopper.tiling import Tiling
from gradw.kernels.plan import ceil_div
from gradw.kernels.problem import FLOAT_BYTES

CACHED_BYTES = 24 << 20
"""Half of the L2, as each half of the chip keeps its own copy of what all read."""
MOST_STREAMED_READS = 16
MOST_HEAD_STAGES = 4
"""One for each warp of the smallest tile."""
MOST_TASK_WGMMAS = 8192
"""Beyond this, what a promotion leaves in the accumulators is no longer small."""


class TileSchedule(NamedTuple):
    tiling: Tiling
    most_splits: int
    """That the program serves. A small batch has too few steps for them all."""
    sms: int
    rounds: int
    """Of packing."""
    x_warps: int
    """The packers that take `x`."""
    stream_k: bool = False
    """Whether the work of a partial last wave is shared by all SMs."""

    def __str__(self) -> str:
        splits = (
            f"{self.splits}" if self.splits == self.most_splits else f"{self.splits} of {self.most_splits}"
        )
        return f"{self.tiling}, split {splits}" + (", stream-K" if self.stream_k else "")

    @property
    def splits(self) -> int:
        return min(self.most_splits, self.tiling.step.per_batch)

    @property
    def tasks(self) -> int:
        return self.tiling.tiles * self.splits

    @property
    def surplus(self) -> int:
        """The tasks that stream-K adds to the first wave."""
        return self.tasks % self.sms if self.stream_k and self.tasks > self.sms else 0

    @property
    def task_steps(self) -> int:
        return ceil_div(self.tiling.step.per_batch, self.splits)

    @property
    def head_stages(self) -> int:
        """Those that the consumers load themselves, as `head.h` explains."""
        tiling, step = self.tiling, self.tiling.step
        can_copy = tiling.operands.is_plain_product and step.samples == step.terms and not self.stream_k
        return min(MOST_HEAD_STAGES, tiling.stages) if can_copy else 0

    @property
    def streams_inputs(self) -> bool:
        """Whether few tasks read each input, and all at about the same time."""
        tiling, problem = self.tiling, self.tiling.operands.problem
        steps = problem.terms / tiling.step.terms
        loaded_bytes = tiling.tiles * steps * (tiling.loaded_x_bytes + tiling.loaded_dy_bytes)
        is_seldom_reread = loaded_bytes <= MOST_STREAMED_READS * tiling.operands.input_bytes
        return is_seldom_reread and tiling.tiles <= self.sms and not tiling.operands.packs

    @property
    def outs_innermost(self) -> bool:
        _, out_stride, in_stride, *_ = self.tiling.operands.problem.weight_strides
        return out_stride == 1 and in_stride != 1

    @property
    def reduces(self) -> bool:
        """Whether tasks leave partial sums: because K is split, or to have them put in the weights' order."""
        return self.most_splits > 1 or 1 not in self.tiling.operands.problem.weight_strides[1:3]

    @property
    def early_rows(self) -> int:
        """Rows of tiles that the packers reduce, since they are complete before the last wave.

        Only weights whose taps are innermost make that worth it: they need a reduction without any split.
        """
        tiling = self.tiling
        full_waves = (self.tasks - self.surplus - 1) // self.sms
        before_last_wave = full_waves and full_waves * self.sms + self.surplus
        if not before_last_wave or not tiling.operands.packs or not self.reduces:
            return 0
        if self.outs_innermost or self.weights.strip == 1:
            return 0
        return before_last_wave // (tiling.columns * self.splits)

    @property
    def weight_bytes(self) -> int:
        return self.tiling.operands.problem.weight_count * FLOAT_BYTES

    @property
    def is_bound_by_weights(self) -> bool:
        """Whether the inputs stay in the cache, while the weights pass through it."""
        return not self.reduces and self.tiling.operands.input_bytes < CACHED_BYTES < self.weight_bytes

    @property
    def work_groups(self) -> int:
        """Packing and reducing have work for all."""
        return self.sms if self.reduces or self.tiling.operands.packs else min(self.tiling.tiles, self.sms)

    @property
    def weights(self) -> Workspace:
        problem = self.tiling.operands.problem
        order = (0, 2, 1, 3, 4, 5) if self.outs_innermost else range(6)
        shape, strides = (
            tuple(values[axis] for axis in order) for values in (problem.weight_shape, problem.weight_strides)
        )
        return Workspace("weight", shape, strides, self.most_splits)

    @property
    def bias(self) -> Workspace | None:
        problem = self.tiling.operands.problem
        if problem.bias != "dy":
            return None
        shape = (1, 1, problem.bias_count, 1, 1, 1)
        return Workspace("bias", shape, (0, 0, 1, 0, 0, 0), self.most_splits * self.tiling.columns)


def schedule(tiling: Tiling, splits: int, sms: int) -> TileSchedule:
    """With at least so many splits."""
    x, dy = tiling.operands.x.packing, tiling.operands.dy.packing
    splits = max(splits, ceil_div(tiling.step.per_batch * tiling.wgmmas, MOST_TASK_WGMMAS))
    return TileSchedule(tiling, splits, sms, *share_warps(x, dy, tiling.reformatting_warps, sms))


def schedules(tiling: Tiling, sms: int) -> list[TileSchedule]:
    """With the fewest splits, and with those that just fill some number of waves, or half of one.

    Stream-K needs only the splits that give it more than one wave.
    """
    least = schedule(tiling, 1, sms)
    tiles, fewest = tiling.tiles, least.most_splits
    waves = tiles * fewest // sms
    filling = [sms // 2 // tiles, *(wave * sms // tiles for wave in range(waves, waves + 4))]
    more = sorted({splits for splits in filling if splits > fewest and tiling.step.per_batch > 1})
    found = [least, *(least._replace(most_splits=splits) for splits in more)]
    streamed = least._replace(most_splits=max(fewest, sms // tiles + 1), stream_k=True)
    return [*found, streamed] if streamed.surplus else found
