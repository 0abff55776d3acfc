"""The host's side of `reduce.h`, the split-K reduction."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from gradw.kernels.plan import Scratch, ceil_div
from gradw.kernels.problem import Problem
from gradw.kernels.records import Int, Long, Record

LINE_BYTES = 128
VECTORS_PER_LINE = 8
MOST_MEMBERS = 32
LONGEST_STRIP = 64
MOST_LOADS = {128: 32, 256: 28, 384: 24, 192: 8, 320: 5}
"""The loads of 16 bytes that each thread has room for, by their number: of consumers, or else of packers."""


@dataclass(frozen=True)
class Reduction(Record):
    groups: Int
    outers: Int
    inners: Int
    depth: Int
    height: Int
    width: Int
    group_stride: Long
    outer_stride: Long
    inner_stride: Long
    depth_stride: Long
    height_stride: Long
    width_stride: Long
    strip: Int
    """Lines whose elements alternate in the weights: all the taps if those are innermost, or else one."""
    run: Int
    """Elements that are emitted together."""
    in_order: Int
    """Whether the elements then come just as the weights have them."""
    threads: Int
    together: Int
    """Runs whose optimizer state each thread fetches at a time."""
    lines: Int
    """In a pass."""
    members: Int
    """Threads that share the splits of four elements."""
    member_splits: Int
    """That each of them loads at a time."""
    trips: Int
    """To memory, in which they cover the most splits that the program serves."""


class Workspace(NamedTuple):
    """The partial sums of one gradient."""

    name: str
    shape: tuple[int, ...]
    """Groups, outer channels, inner channels, and the kernel's depth, height and width."""
    strides: tuple[int, ...]
    """Of the gradient, along those axes."""
    splits: int

    @property
    def lines(self) -> int:
        groups, outers, inners, *kernel = self.shape
        return groups * outers * ceil_div(inners, 32) * prod(kernel)

    @property
    def scratch(self) -> Scratch:
        return Scratch(f"{self.name} partials", self.splits * self.lines * LINE_BYTES)

    @property
    def strip(self) -> int:
        kernel = self.shape[3:]
        natural = (prod(kernel), kernel[1] * kernel[2], kernel[2], 1)
        described = zip(self.shape[2:], self.strides[2:], natural, strict=True)
        taps_innermost = all(size == 1 or stride == wanted for size, stride, wanted in described)
        return prod(kernel) if taps_innermost and prod(kernel) <= LONGEST_STRIP else 1

    @property
    def in_order(self) -> bool:
        order, step = ((5, 4, 3, 2, 1, 0) if self.strip > 1 else (2, 5, 4, 3, 1, 0)), 1
        for axis in order:
            if self.shape[axis] > 1 and self.strides[axis] != step:
                return False
            step *= self.shape[axis]
        return self.shape[2] % 32 == 0

    def reduction(self, threads: int, work_groups: int, together: int = 4) -> Reduction:
        """With passes as large as the registers allow, since each waits for memory once."""
        strip = self.strip
        loads, strip_vectors = MOST_LOADS[threads], strip * VECTORS_PER_LINE
        share = ceil_div(self.lines // strip, work_groups)
        most = max(1, loads * threads // (strip_vectors * self.splits))
        strips = ceil_div(share, ceil_div(share, most))
        options = []
        for members in range(1, min(self.splits, MOST_MEMBERS) + 1):
            slots = ceil_div(strips * strip_vectors * members, threads)
            if slots <= loads:
                trips = ceil_div(self.splits, members * (loads // slots))
                member_splits = ceil_div(self.splits, members * trips)
                options.append((trips, slots * member_splits + members, members, member_splits))
        trips, _, members, member_splits = min(options)
        run = 4 if self.shape[2] % 4 == 0 and self.strides[2] == strip else 1
        passes = (threads, together, strips * strip, members, member_splits, trips)
        return Reduction(*self.shape, *self.strides, strip, run, self.in_order, *passes)  # type: ignore[call-arg]


class Early(NamedTuple):
    """The rows of tiles that packers reduce."""

    rows: int
    of_rows: int
    threads: int


NONE_EARLY = Early(0, 1, 0)


def bias_workspace(problem: Problem, partial_sums: int) -> Workspace | None:
    """For the sums of `dy`, if the problem asks for them."""
    if problem.bias != "dy":
        return None
    return Workspace("bias", (1, 1, problem.bias_count, 1, 1, 1), (0, 0, 1, 0, 0, 0), partial_sums)


def macros(
    weights: Workspace,
    bias: Workspace | None,
    reduces: bool,
    threads: int,
    work_groups: int,
    early: Early = NONE_EARLY,
) -> dict[str, int | str]:
    # A few work-groups are kept for the bias, so that it is summed while the others sum the weights.
    spare = work_groups // 32 if bias else 0
    # The consumers reduce only what the packers leave, and share that out evenly.
    sharers = (work_groups - spare) * early.of_rows // (early.of_rows - early.rows)
    late = weights.reduction(threads, sharers)
    by_packers = weights.reduction(early.threads, sharers, together=2) if early.rows else late
    found: dict[str, int | str] = {
        "REDUCES": reduces,
        "SUMS_BIAS": bias is not None,
        "REDUCES_EARLY": early.rows > 0,
        "WEIGHT_REDUCTION": late.initializer(),
        "EARLY_REDUCTION": by_packers.initializer(),
    }
    if bias:
        bias_groups = max(spare, 1) if reduces else work_groups
        found["BIAS_REDUCTION"] = bias.reduction(threads, bias_groups).initializer()
    if weights.shape[2] % 4 == 0:
        found["EPILOGUE_ALIGNED"] = 1
    return found


def shared_bytes(threads: int) -> int:
    return MOST_LOADS[threads] * threads * 16
