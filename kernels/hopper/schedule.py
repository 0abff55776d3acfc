"""A tiling with its tasks, and what follows from the two."""

from typing import NamedTuple

from gradw.kernels.hopper.pack import share_warps
from gradw.kernels.hopper.reduction import Workspace, bias_workspace
from gradw.kernels.hopper.tasks import Tasks, task_options
from gradw.kernels.hopper.tiling import Tiling
from gradw.kernels.problem import FLOAT_BYTES

CACHED_BYTES = 24 << 20
"""Half of the L2, as each half of the chip keeps its own copy of what all read."""
MOST_STREAMED_READS = 22
MOST_HEAD_STAGES = 4
"""One for each warp of the smallest tile."""


class TileSchedule(NamedTuple):
    tiling: Tiling
    tasks: Tasks
    rounds: int
    """Of packing."""
    x_warps: int
    """The packers that take `x`."""

    def __str__(self) -> str:
        return f"{self.tiling}, {self.tasks}"

    @property
    def head_stages(self) -> int:
        """Those that the consumers load themselves, as `head.h` explains."""
        tiling, step = self.tiling, self.tiling.step
        can_copy = tiling.operands.is_plain_product and step.samples == step.terms and not self.tasks.stream_k
        return min(MOST_HEAD_STAGES, tiling.stages) if can_copy else 0

    @property
    def has_late_boxes(self) -> bool:
        """In the head. A split sum is long, and bound by loads that would then start later."""
        return self.head_stages > 0 and self.tiling.staggers and self.tasks.most_splits == 1

    @property
    def streams_inputs(self) -> bool:
        """Whether few tasks read each input, and all at about the same time."""
        tiling, problem = self.tiling, self.tiling.operands.problem
        steps = problem.terms / tiling.step.terms
        loaded_bytes = tiling.tiles * steps * (tiling.loaded_x_bytes + tiling.loaded_dy_bytes)
        is_seldom_reread = loaded_bytes <= MOST_STREAMED_READS * tiling.operands.input_bytes
        return is_seldom_reread and tiling.tiles <= self.tasks.sms and not tiling.operands.packs

    @property
    def outs_innermost(self) -> bool:
        _, out_stride, in_stride, *_ = self.tiling.operands.problem.weight_strides
        return out_stride == 1 and in_stride != 1

    @property
    def reduces(self) -> bool:
        """Whether tasks leave partial sums: because K is split, or to have them put in the weights' order."""
        return self.tasks.most_splits > 1 or 1 not in self.tiling.operands.problem.weight_strides[1:3]

    @property
    def early_rows(self) -> int:
        """Rows of tiles that the packers reduce, since they are complete before the last wave.

        Only weights whose taps are innermost make that worth it: they need a reduction without any split.
        """
        tiling, tasks = self.tiling, self.tasks
        full_waves = (tasks.total - tasks.surplus - 1) // tasks.sms
        before_last_wave = full_waves and full_waves * tasks.sms + tasks.surplus
        if not before_last_wave or not tiling.operands.packs or not self.reduces:
            return 0
        if self.outs_innermost or self.weights.strip == 1:
            return 0
        return before_last_wave // (tiling.columns * tasks.splits)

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
        sms = self.tasks.sms
        return sms if self.reduces or self.tiling.operands.packs else min(self.tiling.tiles, sms)

    @property
    def weights(self) -> Workspace:
        problem = self.tiling.operands.problem
        order = (0, 2, 1, 3, 4, 5) if self.outs_innermost else range(6)
        shape, strides = (
            tuple(values[axis] for axis in order) for values in (problem.weight_shape, problem.weight_strides)
        )
        return Workspace("weight", shape, strides, self.tasks.most_splits)

    @property
    def bias(self) -> Workspace | None:
        return bias_workspace(self.tiling.operands.problem, self.tasks.most_splits * self.tiling.columns)


def schedule(tiling: Tiling, tasks: Tasks) -> TileSchedule:
    x, dy = tiling.operands.x.packing, tiling.operands.dy.packing
    return TileSchedule(tiling, tasks, *share_warps(x, dy, tiling.reformatting_warps, tasks.sms))


def schedules(tiling: Tiling, sms: int) -> list[TileSchedule]:
    least, *others = task_options(tiling.tiles, tiling.step.per_batch, tiling.wgmmas, sms)
    first = schedule(tiling, least)
    return [first, *(first._replace(tasks=tasks) for tasks in others)]
