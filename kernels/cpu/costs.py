"""A task's time, in cycles of a core that does one 16-lane multiply-add in each.

The constants are a least-squares fit to the times of many blockings, for layers of many shapes.
"""

from math import prod
from typing import NamedTuple

from gradw.kernels.cpu.blocking import LANES, TILE_ROWS, VECTOR_BYTES, Blocking, Packing, TaskBlock
from gradw.kernels.cpu.gemm import GemmOperand
from gradw.kernels.plan import ceil_div
from gradw.kernels.problem import ITEM_BYTES, Problem
from gradw.kernels.traits import Traits

CYCLES_PER_SECOND = 2.5e9
"""Not the device's clock, which some drivers read anew each run, and others do not know."""

TASK = 600
K_BLOCK = 600
TILE = 12  # To enter and leave the micro-kernel.
TERM = 6  # The micro-kernel's overhead for one term.
SUM = 2  # To add one accumulator to scratch memory.
LOCATE = 20  # To find one slot's source in its tensor.
COPY, TRANSPOSE, GATHER = 7, 11, 55  # To pack one vector, in each of the three ways.
LINE, SEEK = 11, 20  # To read a cache line of a tensor, and to start a run of lines.
SPILL = 7  # For each line of a K block's working set that does not fit the cache.
TRANSFORM, INVERSE_TRANSFORM = 8, 18  # For each vector into and out of Winograd's products.
STORE, STORE_TRANSPOSE = 32, 34  # To write 16 weights, and to transpose them first.
RUN, LANE_RUN = 90, 150  # To start a run of weights along the rows, and along the lanes.
PARTIAL = 1.5  # To read one weight's partial sum again.
SWEEP = 120  # To start and end one sweep of the depthwise kernel.


def seconds(cycles: float, traits: Traits) -> float:
    """Every plan's time is divided by the cores alike, so that their number cannot change which one wins."""
    return cycles / CYCLES_PER_SECOND / traits.compute_units


def depthwise(problem: Problem, sweeps: int, band: int, lane_step: int) -> float:
    """Reads overlap the arithmetic, so the slower of the two counts."""
    products = sweeps * (SWEEP + band * (TERM + problem.taps * lane_step))
    return max(products, problem.input_bytes / VECTOR_BYTES * LINE)


def split(weight_count: int) -> float:
    """What one more split costs."""
    return TASK + weight_count * (STORE / LANES + PARTIAL)


class Reading(NamedTuple):
    """Where one channel's share of a K block lies: in `runs` stretches of `items`."""

    runs: int
    items: int

    @classmethod
    def of(cls, operand: GemmOperand, packing: Packing) -> "Reading":
        runs, items = 1, operand.axes[-1].stride if operand.channel_stride == 1 else 1
        for axis, span in zip(reversed(operand.axes), reversed(packing.spans), strict=True):
            places, stride = min(span.run, ceil_div(axis.size, span.pitch)), span.pitch * axis.stride
            runs *= span.places // span.run
            if runs == 1 and stride < items + LANES:
                items += max(places - 1, 0) * stride
            else:
                runs *= places
        return cls(runs, items)


class Costs:
    def __init__(self, blocking: Blocking, tile_columns: int, cache_lines: int) -> None:
        self.blocking = blocking
        self.tile_columns, self.cache_lines = tile_columns, cache_lines
        gemm = blocking.gemm
        self._left = self._panel(gemm.rows, blocking.rows)
        self._right = self._panel(gemm.columns, blocking.columns)
        self._readings = Reading.of(gemm.rows, blocking.rows), Reading.of(gemm.columns, blocking.columns)
        self._terms = prod(map(_terms_along, gemm.pixels, gemm.pairing)) / blocking.k_blocks

    def task(self, block: TaskBlock, splits: int) -> float:
        blocking, gemm = self.blocking, self.blocking.gemm
        rows, columns = blocking.plane(block)
        left, right = blocking.panels(block.rows), blocking.panels(block.columns)
        units, tiles = blocking.units(block.groups), rows / TILE_ROWS * ceil_div(columns, self.tile_columns)
        per_point = tiles * (TILE + self._terms * TERM) + rows * columns * (SUM + self._terms)
        ending = self._writeback(block)
        if blocking.points > 1:
            per_point += (left + right) * self._terms * TRANSFORM
            ending += blocking.points * rows * columns * INVERSE_TRANSFORM
        per_k_block = units * (blocking.points * per_point + left * self._left + right * self._right)
        per_k_block += K_BLOCK + LOCATE * (blocking.rows.located + blocking.columns.located)

        row_runs, row_lines = _memory(gemm.rows, self._readings[0], block.rows * block.groups)
        column_runs, column_lines = _memory(gemm.columns, self._readings[1], block.columns * block.groups)
        lines = row_lines + column_lines
        per_k_block += LINE * lines + SEEK * (row_runs + column_runs)
        per_k_block += SPILL * max(lines + sum(blocking.regions(block)) - self.cache_lines, 0)
        return TASK + ceil_div(blocking.k_blocks, splits) * per_k_block + units * ending

    def _panel(self, operand: GemmOperand, packing: Packing) -> float:
        gemm = self.blocking.gemm
        if packing.slot_floats < LANES:
            return COPY * (packing.pitch + 4 * packing.located)
        if (operand.group_stride if gemm.lanes_are_groups else operand.channel_stride) == 1:
            return COPY * packing.slots
        if operand.axes[-1].stride == 1:
            inner = packing.spans[-1]
            windows = ceil_div(min(inner.run * min(inner.pitch, 8), operand.axes[-1].size), 8)
            return TRANSPOSE * 8 * windows * packing.slots / inner.run
        if operand.channel_stride == 1:
            return TRANSPOSE * 8 / min(operand.channels, 8) * packing.slots
        return GATHER * packing.slots

    def _writeback(self, block: TaskBlock) -> float:
        blocking, gemm = self.blocking, self.blocking.gemm
        rows = block.rows * prod(blocking.rows.taps)
        lanes = min(gemm.groups, LANES) if gemm.lanes_are_groups else 1
        weights = rows * block.columns * prod(blocking.columns.taps) * lanes
        if (gemm.weight_group_stride if gemm.lanes_are_groups else gemm.columns.weight_stride) == 1:
            run = lanes if gemm.lanes_are_groups else block.columns
            return weights * (STORE / LANES + LANE_RUN / run)
        if gemm.rows.taps_first:
            run = rows if blocking.tap_blocks == 1 else blocking.rows.taps[-1]
        else:
            run = block.rows if gemm.rows.weight_stride == 1 else 1
        return weights * ((STORE + STORE_TRANSPOSE) / LANES + RUN / run)


def _memory(operand: GemmOperand, reading: Reading, channels: int) -> tuple[float, float]:
    """The runs and the lines that so many channels of a K block take."""
    runs: float
    runs, items = reading
    pixel = operand.axes[-1].stride
    if operand.channel_stride != 1:
        runs, items = (
            (runs, items * channels) if items >= operand.channel_stride else (runs * channels, items)
        )
    elif channels < pixel:
        runs, items = runs * items / pixel, channels
    return runs, runs * items * ITEM_BYTES[operand.dtype] / VECTOR_BYTES


def _terms_along(pixels: int, pairing: int) -> int:
    if not pairing:
        return pixels
    whole, rest = divmod(pixels, 2 * pairing)
    return whole * pairing + min(rest, pairing)
