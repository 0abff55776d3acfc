"""Searches for the K block, split-K factor and task block that the cost model rates fastest.

K blocks and splits set the order of summation, so they depend only on the shape and the kind of processor.
Only the task block depends on the number of cores.
"""

import itertools
from collections.abc import Iterator
from math import inf, prod
from typing import NamedTuple

from gradw.kernels.cpu import costs
from gradw.kernels.cpu.blocking import LANES, MOST_TERMS, VECTOR_BYTES, Blocking, TaskBlock
from gradw.kernels.cpu.gemm import Gemm, Quad
from gradw.kernels.plan import Declined, ceil_div, round_up
from gradw.kernels.traits import Traits

MOST_K_BLOCKS_PER_SPLIT = 128
"""With `MOST_TERMS`, no value passes through more than 384 plain additions: 2.3e-5 at the very worst."""
MOST_PIXELS = 2 * MOST_TERMS
"""In a K block. The bias adds them in two accumulators."""
K_BLOCK_EDGES = (MOST_TERMS, 32, 16, 8)
"""Long rows read memory best, and square K blocks have the least halo."""
MOST_SCRATCH_BYTES = 3 << 19
SPARE_CACHE_BYTES = 1 << 19
"""Of the L2, which is PoCL's local memory. A core can count on the rest, and on this much at least."""
MOST_SPARE_SPLITS = 64
SPLIT_SHARE = 0.015
"""The share of the time that may go to splits which only more cores would need."""


class Core(NamedTuple):
    vector_width: int
    tile_columns: int
    terms: int
    """The most in a K block. With narrow register tiles, a column's panel must stay in the L1 cache."""
    scratch_vectors: int
    cache_lines: int

    @classmethod
    def of(cls, traits: Traits) -> "Core":
        scratch_vectors = min(traits.local_bytes, MOST_SCRATCH_BYTES) // VECTOR_BYTES
        cache_bytes = min(max(traits.local_bytes - SPARE_CACHE_BYTES, SPARE_CACHE_BYTES), MOST_SCRATCH_BYTES)
        sizes = scratch_vectors, cache_bytes // VECTOR_BYTES
        if traits.vector_width >= LANES:
            return cls(LANES, 4, MOST_TERMS, *sizes)
        return cls(LANES // 2, 1, MOST_TERMS // 2, *sizes)


class Partition(NamedTuple):
    blocking: Blocking
    block: TaskBlock
    splits: int
    cycles: float
    """The estimate for one core."""


class Option(NamedTuple):
    """One blocking of a GEMM, with the best block for one core."""

    cycles: float
    block: TaskBlock
    model: costs.Costs


def choose(gemm: Gemm, core: Core, cores: int) -> Partition:
    options: list[Option] = []
    for taps in _tap_blocks(gemm):
        options += _options(gemm, core, taps)
        if any(_is_roomy(option.model.blocking, core) for option in options):
            break
    if not options:
        raise Declined("its smallest block does not fit in the device's local memory")
    best = min(options, key=lambda option: option.cycles)
    cycles, _, model = best
    splits = _splits(model.blocking, cycles)
    if splits > 1:
        cycles += splits * costs.split(gemm.weight_count)
    return Partition(model.blocking, _best_block(best, core, splits, cores), splits, cycles)


def _splits(blocking: Blocking, cycles: float) -> int:
    each = costs.split(blocking.gemm.weight_count)
    # Each split needs a few k_blocks, or their numbers would differ too much.
    spare = int(min(SPLIT_SHARE * cycles / each, MOST_SPARE_SPLITS, blocking.k_blocks / 4))
    needed = ceil_div(blocking.k_blocks, MOST_K_BLOCKS_PER_SPLIT)
    return max(1 << max(spare.bit_length() - 1, 0), needed if needed < 3 else round_up(needed, 4))


def _options(gemm: Gemm, core: Core, taps: Quad) -> list[Option]:
    """Tries smaller and smaller K blocks, until the estimate stops improving."""
    options: list[Option] = []
    terms, seen, best = core.terms, set[Quad](), inf
    while terms:
        k_blocks = sorted({_k_block(gemm, terms, edge) for edge in K_BLOCK_EDGES} - seen)
        seen.update(k_blocks)
        blockings = (Blocking(gemm, k_block, taps) for k_block in k_blocks if prod(k_block) <= MOST_PIXELS)
        models = (
            costs.Costs(b, core.tile_columns, core.cache_lines) for b in blockings if b.terms <= MOST_TERMS
        )
        found = [option for model in models if (option := _option(model, core))]
        options += found
        least = min((option.cycles for option in found), default=inf)
        if best <= least < inf:
            break
        terms, best = terms // 2, min(best, least)
    return options


def _is_roomy(blocking: Blocking, core: Core) -> bool:
    """Whether this many taps leave room for a K block and a task block of efficient size."""
    gemm = blocking.gemm
    width, groups = (1, LANES) if gemm.lanes_are_groups else (4 * LANES, 1)
    block = TaskBlock(min(gemm.rows.channels, width), min(gemm.columns.channels, width), groups)
    return (blocking.k_blocks == 1 or blocking.terms >= core.terms // 4) and blocking.fits(
        block, core.scratch_vectors
    )


def _tap_blocks(gemm: Gemm) -> Iterator[Quad]:
    """The taps that one task might take: all, and then fewer, halving the outermost axis first."""
    taps = [axis.taps for axis in gemm.x.axes]
    if gemm.points > 1:
        yield tuple(3 if distance else 1 for distance in gemm.pairing)
        return
    yield tuple(taps)
    for a in range(len(taps)):
        while taps[a] > 1:
            taps[a] = ceil_div(taps[a], 2)
            yield tuple(taps)


def _k_block(gemm: Gemm, terms: int, edge: int) -> Quad:
    """Up to `terms`, filling the innermost axis first, with at most `edge` pixels where windows overlap."""
    k_block = []
    for axis, pixels, pairing in reversed(list(zip(gemm.x.axes, gemm.pixels, gemm.pairing, strict=True))):
        grain, grain_terms = (2 * pairing, pairing) if pairing else (1, 1)
        most = terms // grain_terms
        if axis.taps > 1:
            most = min(most, edge // grain)
        grains = ceil_div(pixels, grain)
        grains = ceil_div(grains, ceil_div(grains, max(most, 1)))
        k_block.append(grains * grain)
        terms //= grains * grain_terms
    return tuple(reversed(k_block))


def _option(model: costs.Costs, core: Core) -> Option | None:
    """Halves the block until it fits, and then for as long as that helps."""
    blocking, gemm = model.blocking, model.blocking.gemm
    grains = _grains(gemm)
    block = TaskBlock(gemm.rows.channels, gemm.columns.channels, gemm.groups)
    best: Option | None = None
    while True:
        if blocking.fits(block, core.scratch_vectors):
            cycles = blocking.tasks(block) * model.task(block, splits=1)
            if best and cycles >= best.cycles:
                return best
            best = Option(cycles, block, model)
        if block.groups > grains.groups:
            block = block._replace(groups=_halved(block.groups, grains.groups))
        elif block.columns > max(grains.columns, block.rows):
            block = block._replace(columns=_halved(block.columns, grains.columns))
        elif block.rows > 1:
            block = block._replace(rows=_halved(block.rows, grains.rows))
        else:
            return best


def _best_block(option: Option, core: Core, splits: int, cores: int) -> TaskBlock:
    """The task block with which the last core finishes soonest."""
    model, blocking, gemm = option.model, option.model.blocking, option.model.blocking.gemm
    grains = _grains(gemm)
    whole = gemm.rows.channels, gemm.columns.channels
    parts = itertools.product(_sizes(whole[0], grains.rows), _sizes(whole[1], grains.columns))
    candidates = [
        option.block,
        *(TaskBlock(*whole, groups) for groups in _sizes(gemm.groups, grains.groups)),
    ]
    candidates += (TaskBlock(*part, grains.groups) for part in parts)
    return min(
        (block for block in candidates if blocking.fits(block, core.scratch_vectors)),
        key=lambda block: ceil_div(splits * blocking.tasks(block), cores) * model.task(block, splits),
    )


def _grains(gemm: Gemm) -> TaskBlock:
    return TaskBlock(1, 1, LANES) if gemm.lanes_are_groups else TaskBlock(LANES, LANES, 1)


def _halved(size: int, grain: int) -> int:
    return round_up(ceil_div(size, 2), grain) if size > grain else size // 2


def _sizes(total: int, grain: int) -> list[int]:
    """Block sizes that share `total` out evenly, from the largest down."""
    grains = ceil_div(total, grain)
    wanted = (128, 64, 32, 24, 16, 12, 8, 6, 4, 3, 2, 1)
    sizes = {min(ceil_div(grains, ceil_div(grains, most)) * grain, total) for most in wanted}
    return sorted(sizes, reverse=True)
