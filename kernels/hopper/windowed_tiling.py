"""The host's side of `windowed_tile.h`: the ways to cut the weights into tiles."""

from collections.abc import Iterator
from math import gcd

from gradw.kernels.hopper.tiling import (
    ONES_BYTES,
    PACKERS_CACHE_BYTES,
    SHARED_BYTES,
    UNSPLIT_WGMMAS_PER_PROMOTION,
    WARPGROUP_SLAB_BYTES,
)
from gradw.kernels.hopper.window import ITEM_BYTES, SLICE_TERMS, WIDEST_VECTOR, Window
from gradw.kernels.plan import ceil_div, round_up
from gradw.kernels.problem import Problem

MOST_COLUMNS = {2: 256, 3: 160}
"""That the registers hold, by consumer warpgroups."""
COLUMN_STEP = 32
"""What `store.h` stores at a time."""
FEWEST_STAGES, MOST_STAGES = 3, 6
SWIZZLE_PERIOD_BYTES = 1024
MOST_BIAS_TURNS = 16


class WindowedTiling:
    def __init__(self, window: Window, warpgroups: int, mma_columns: int) -> None:
        self.window, self.warpgroups, self.mma_columns = window, warpgroups, mma_columns
        problem, tile_taps = window.problem, 64 * warpgroups
        self.rows = ceil_div(problem.in_channels * problem.taps, tile_taps)
        self.columns = ceil_div(problem.out_channels, mma_columns)
        self.tiles = problem.groups * self.rows * self.columns
        self.consumer_threads = 128 * warpgroups
        self.promotion_steps = UNSPLIT_WGMMAS_PER_PROMOTION // window.slices
        self.bias_turns = min(MOST_BIAS_TURNS, self.rows * warpgroups // ceil_div(mma_columns, 64))
        """Zero if the outputs have more chunks of 64 than their tiles have warpgroups."""
        plane_taps = problem.kernel[1] * problem.kernel[2]
        self.planes = ceil_div(plane_taps - gcd(plane_taps, tile_taps) + tile_taps, plane_taps)
        """The most that a tile meets."""
        self.dy_bytes = window.slices * SLICE_TERMS * ITEM_BYTES * mma_columns
        # Narrow copies pass through the L1, and are slower if it is small.
        is_narrow = min(window.x_vector, window.dy_vector) < WIDEST_VECTOR
        self._room = (
            SHARED_BYTES - ONES_BYTES - WARPGROUP_SLAB_BYTES * warpgroups - PACKERS_CACHE_BYTES * is_narrow
        )

    def __str__(self) -> str:
        return f"{self.warpgroups} of 64x{self.mma_columns}, step {self.window.width}x{self.window.height}"

    @property
    def stage_bytes(self) -> int:
        return self._stage_bytes(self.window.plane_pitch)

    @property
    def stages(self) -> int:
        return min(MOST_STAGES, self._room // self.stage_bytes)

    @property
    def fits(self) -> bool:
        """`might_fit` spares most windows the search for their pitches."""
        might_fit = FEWEST_STAGES * self._stage_bytes(self.window.least_plane_pitch) <= self._room
        return self.bias_turns > 0 and might_fit and self.stages >= FEWEST_STAGES

    def _stage_bytes(self, plane_pitch: int) -> int:
        return round_up(self.dy_bytes + self.planes * plane_pitch * ITEM_BYTES, SWIZZLE_PERIOD_BYTES)


def tile_shapes(problem: Problem) -> Iterator[tuple[int, int]]:
    """Warpgroups and their columns: the fewest that cut the outputs into each of a few numbers of tiles."""
    outputs = problem.out_channels
    for warpgroups, most in MOST_COLUMNS.items():
        fewest = ceil_div(outputs, most)
        widths = {
            round_up(ceil_div(outputs, tiles), COLUMN_STEP) for tiles in (fewest, fewest + 1, 2 * fewest)
        }
        yield from ((warpgroups, width) for width in sorted(widths) if width >= min(outputs, 96))
