"""The host's side of `tile.h`: the ways to cut the weights into tiles, and the sum into steps."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from gradw.kernels.hopper.operands import Layout, Operands
from gradw.kernels.plan import ceil_div, round_up
from gradw.kernels.problem import Math, Problem

SHARED_BYTES = 225 * 1024
"""The most that a kernel's array may take, beside its mbarriers and the drafts of its tensor maps."""
PACKERS_CACHE_BYTES = 31 * 1024
"""Of that, left to the L1 that the packers' loads pass through."""
ONES_BYTES = 2048
WARPGROUP_SLAB_BYTES = 8192
MOST_STAGES = 8
WARPGROUP_GRIDS = [(2, 1), (1, 2), (1, 3), (3, 1), (1, 1)]
TMA_MOST_BOX, TMA_MOST_STEP = 256, 8

# Each wgmma truncates up to 2e-7 of a same-sign sum, and about 2e-8 of one of mixed signs.
WGMMAS_PER_PROMOTION: dict[Math, int] = {"float32": 48, "bf16x3": 64, "tf32": 3072}
UNSPLIT_WGMMAS_PER_PROMOTION = 160
"""16-bit values lose nothing to being split, so they have all of their bound to spend here."""


class Step(NamedTuple):
    """The terms of the sum that one pipeline stage holds."""

    samples: int
    width: int
    height: int
    per_batch: int

    @property
    def terms(self) -> int:
        return self.samples * self.width * self.height


def step_of(problem: Problem, samples: int, across: int, down: int) -> Step:
    depth, height, width = problem.dy.size
    count = ceil_div(problem.samples, samples) * ceil_div(width, across) * ceil_div(height, down) * depth
    return Step(samples, across, down, count)


class Tiling:
    def __init__(
        self, operands: Operands, out_blocks: int, panels: int, chunks: int, shared_taps: bool, step: Step
    ) -> None:
        self.operands, self.step, self.shared_taps = operands, step, shared_taps
        self.out_blocks, self.panels, self.chunks = out_blocks, panels, chunks
        self.warpgroups = out_blocks * panels
        self.chunks_in_one_box = operands.packs_quads and chunks > 1 and not shared_taps
        self.panel_boxes = 1 if shared_taps or self.chunks_in_one_box else chunks

        problem, term_bytes = operands.problem, 64 * operands.item_bytes
        reach = (step.width - 1) * problem.stride[2] + (chunks - 1) * problem.dilation[2] + 1
        self.x_box_width = reach if shared_taps else step.width
        panel_terms = step.samples * self.x_box_width * step.height * (1 if shared_taps else chunks)
        self.panel_bytes = round_up(panel_terms, 8) * term_bytes
        plane_bytes = out_blocks * step.terms * term_bytes + panels * self.panel_bytes
        self.stage_bytes = operands.planes * plane_bytes
        self.raw_stage_bytes = plane_bytes * 4 // operands.item_bytes if operands.converts else 0
        self.loaded_x_bytes, self.loaded_dy_bytes = (
            terms
            * operands.box_channels(source)
            * (4 if operands.converts else operands.item_bytes * source.pieces)
            for terms, source in ((panels * panel_terms, operands.x), (out_blocks * step.terms, operands.dy))
        )
        self.stages, self.raw_stages = self._stages()
        self.wgmmas = step.terms * operands.item_bytes // 32 * operands.products
        """That each warpgroup issues in a step."""

    def __str__(self) -> str:
        taps = f" sharing {self.chunks} taps" if self.shared_taps else ""
        tile = f"{self.out_blocks}x{self.panels} of 64x{self.mma_columns}"
        return f"{self.operands}, {tile}{taps}, step {self.step.samples}x{self.step.width}x{self.step.height}"

    def _stages(self) -> tuple[int, int]:
        """Raw stages hide the memory's latency, so they get most of the room if there are any."""
        room = SHARED_BYTES - ONES_BYTES - WARPGROUP_SLAB_BYTES * self.warpgroups
        room -= PACKERS_CACHE_BYTES if self.operands.packs else 0
        if not self.operands.converts:
            return min(MOST_STAGES, room // self.stage_bytes), 0
        stages = 3 if 3 * (self.stage_bytes + self.raw_stage_bytes) <= room else 2
        return stages, min(MOST_STAGES, (room - stages * self.stage_bytes) // self.raw_stage_bytes)

    @property
    def mma_columns(self) -> int:
        """The N of each wgmma. It stops short where every panel ends with the last of the input channels."""
        in_channels = self.operands.problem.in_channels
        in_blocks = ceil_div(in_channels, 64)
        ends_channels = in_blocks == 1 or (not self.shared_taps and self.chunks % in_blocks == 0)
        return 64 * self.chunks - (-in_channels % 64 // 8 * 8 if ends_channels else 0)

    @property
    def last_columns(self) -> int:
        """The N of the last panel. It leaves out the spare taps of a tile that spans the kernel's width."""
        spare_taps = self.panels * self.chunks - self.operands.problem.kernel[2]
        # With one tap left, reading dy would take as long as the spare taps do.
        is_short = self.shared_taps and 0 < spare_taps < self.chunks - 1
        return self.mma_columns - 64 * spare_taps * is_short

    @property
    def consumer_threads(self) -> int:
        return 128 * self.warpgroups

    @property
    def staggers(self) -> bool:
        """Whether one warpgroup finishes before the others, as `multiply.h` explains."""
        return self.warpgroups > 1 and not self.operands.reformats

    @property
    def producer_warps(self) -> int:
        """Reformatting takes what is left of sixteen, unless the accumulators then would not fit."""
        return 16 - 4 * self.warpgroups if self.operands.reformats and self.chunks < 4 else 4

    @property
    def loader_warps(self) -> int:
        if not self.operands.reformats:
            return 4
        return 1 if self.operands.packs or self.producer_warps == 4 else 2

    @property
    def boxes(self) -> int:
        """The TMA copies in a step."""
        x, dy = (1, 1) if self.operands.converts else (self.operands.x.pieces, self.operands.dy.pieces)
        return x * self.panels * self.panel_boxes + dy * self.out_blocks

    @property
    def reformatting_warps(self) -> int:
        """Those that pack or convert. Packers also have an announcer."""
        return self.producer_warps - self.loader_warps - self.operands.packs

    @property
    def rows(self) -> int:
        return ceil_div(self.operands.problem.out_channels, 64 * self.out_blocks)

    @property
    def columns(self) -> int:
        problem = self.operands.problem
        in_blocks, width = ceil_div(problem.in_channels, 64), problem.kernel[2]
        if self.shared_taps:
            return ceil_div(problem.taps // width * ceil_div(width, self.chunks) * in_blocks, self.panels)
        return ceil_div(problem.taps * in_blocks, self.chunks * self.panels)

    @property
    def tiles(self) -> int:
        return self.operands.problem.groups * self.rows * self.columns

    @property
    def promotion_steps(self) -> int:
        arithmetic = self.operands.problem.arithmetic
        unsplit = self.operands.products == 1 and arithmetic != "tf32"
        return max(
            1, (UNSPLIT_WGMMAS_PER_PROMOTION if unsplit else WGMMAS_PER_PROMOTION[arithmetic]) // self.wgmmas
        )


def tilings(operands: Operands) -> Iterator[list[Tiling]]:
    """For each shape of tile, its tilings with every step that suits it."""
    problem, steps = operands.problem, _steps(operands)
    chunk_count = problem.taps * ceil_div(problem.in_channels, 64)
    for (out_blocks, panels), chunks, shared in product(WARPGROUP_GRIDS, (1, 2, 3, 4), (False, True)):
        oversized = 64 * (out_blocks - 1) >= problem.out_channels or chunks * panels > chunk_count
        shares_nothing = shared and not 1 < chunks <= problem.kernel[2]
        if not oversized and not shares_nothing and _has_registers(operands, out_blocks * panels, chunks):
            options = (Tiling(operands, out_blocks, panels, chunks, shared, step) for step in steps)
            if valid := list(filter(is_valid, options)):
                yield valid


def _has_registers(operands: Operands, warpgroups: int, chunks: int) -> bool:
    """A wgmma's accumulators must fit the equal share that each thread starts with."""
    if operands.converts and operands.layout is Layout.K_QUADS and chunks == 4:
        return warpgroups == 2  # Merely transposing is light enough for three warps.
    if operands.reformats:
        return warpgroups < 3 and chunks < 4
    return warpgroups < 3 or chunks < 4


def _steps(operands: Operands) -> list[Step]:
    """For each count of terms, the few shapes that overhang the batch least."""
    problem = operands.problem
    _, height, width = problem.dy.size

    if operands.layout is Layout.K_MAJOR:
        return [step_of(problem, 1, 128 // operands.x.tensor.item_bytes, 1)]
    sample_counts: tuple[int, ...]
    if operands.layout is Layout.K_QUADS:
        counts, sample_counts = range(16, 65, 8), (4, 8, 16, 24, 32, 48, 64)
    else:
        counts = range(16, 65, 16) if operands.converts else range(32, 129, 16)
        sample_counts = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128)
    covered: dict[Step, int] = {}
    for terms in counts:
        shapes = [
            step_of(problem, samples, terms // samples // down, down)
            for samples in sample_counts
            for down in ((1, 2, 4, 8) if problem.stride[1] <= TMA_MOST_STEP else (1,))
            if terms % (samples * down) == 0
            and down < 2 * height
            and terms // samples // down <= width + 32 // samples
        ]
        shapes.sort(key=lambda shape: (shape.per_batch, -shape.width))
        # Shared taps may need certain samples, and a very large stride needs a step of a single pixel.
        for kind in (
            shapes[:2],
            [shape for shape in shapes if _suits_any_stride(operands, shape)][:1],
            [shape for shape in shapes if shape.width == 1][:1],
        ):
            covered |= {shape: shape.per_batch * terms for shape in kind}
    least = min(covered.values())
    return [shape for shape, terms in covered.items() if terms <= 1.35 * least]


def _suits_any_stride(operands: Operands, step: Step) -> bool:
    """Whether each half of a wgmma's terms lies in one pixel, as shared taps need unless the stride is 1."""
    return step.samples == 4 if operands.layout is Layout.K_QUADS else step.samples % 8 == 0


def is_valid(tiling: Tiling) -> bool:
    operands, step = tiling.operands, tiling.step
    problem, across = operands.problem, operands.problem.stride[2]
    if tiling.stages < 2 or (operands.converts and tiling.raw_stages < 2):
        return False
    if not tiling.shared_taps:
        # The chunks of one box take the place of the pixels' axes.
        if tiling.chunks_in_one_box and (problem.taps, problem.dy.pixels, problem.x.pixels) != (1, 1, 1):
            return False
        if tiling.chunks_in_one_box and (problem.offset != (0, 0, 0) or step.terms != step.samples):
            return False
        return step.width == 1 or (across <= TMA_MOST_STEP and step.width * across <= TMA_MOST_BOX)
    if operands.layout is Layout.K_QUADS:
        # One tap's channels must follow straight on the last one's.
        paired = step.samples == 4 and problem.dilation[2] == 1
    else:
        paired = _suits_any_stride(operands, step) or (across == 1 and step.samples * step.width % 8 == 0)
    return paired and tiling.x_box_width <= TMA_MOST_BOX
