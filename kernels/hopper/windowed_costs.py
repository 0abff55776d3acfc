"""The cost model of `windowed.cl`. `benchmarks/fit_costs.py` fits its constants."""

from typing import NamedTuple

from gradw.kernels.hopper.costs import FITTED, SHARED_BYTES_PER_CLOCK, overlapped, reducing_seconds
from gradw.kernels.hopper.tasks import Tasks
from gradw.kernels.hopper.window import ITEM_BYTES, SLICE_TERMS
from gradw.kernels.hopper.windowed_tiling import WindowedTiling
from gradw.kernels.plan import LAUNCH_SECONDS, ceil_div
from gradw.kernels.problem import FLOAT_BYTES
from gradw.kernels.traits import Traits


class Costs(NamedTuple):
    """Fitted to timings on an H100. Overlapped times add to the longest, so some are below 1."""

    multiplying: float = 1.1
    """Over the tensor cores' nominal time."""
    reading_dy: float = 1.1
    """Over the nominal time of wgmma's reads from shared memory."""
    filling: float = 0.745
    """Likewise, of the TMA's writes."""
    gather_clocks: float = 47.7
    """For a warpgroup to gather one slice."""
    conflict_clocks: float = 28
    """What each further turn at the banks adds to that."""
    copy_clocks: float = 2.75
    """For each of a warp's copies."""
    copied_bytes_per_clock: float = 125
    step_clocks: float = 44.4
    """What no overlap hides of each step."""
    copied_step_clocks: float = 386
    """More of that, where the producers copy `dy` too."""
    latency_clocks: float = 2030
    """From a stage's release until it is full again."""
    promotion_clocks: float = 2.01
    """For each column of a warpgroup."""
    idle_relief: float = 0.209
    """The share of idle SMs' time that the others win back, from the power and the bandwidth left over."""
    store_bytes_per_clock: float = 20.3
    handing: float = 1.61
    """Stream-K's handover, over the time of a store."""
    start_seconds: float = 2.64e-6
    reading_share: float = 0.923
    """Of the memory's rough bandwidth."""
    reducing: float = 0.894
    """Over the time that `wgmma.cl`'s model gives a reduction."""


COSTS = Costs()


def step_clocks(tiling: WindowedTiling, costs: Costs = COSTS) -> float:
    """The tensor cores share the shared memory with the gathering and the copies."""
    window, columns = tiling.window, tiling.mma_columns
    wgmmas = window.slices * tiling.warpgroups
    reading = costs.reading_dy * SLICE_TERMS * ITEM_BYTES * columns / SHARED_BYTES_PER_CLOCK
    gathering = costs.gather_clocks + costs.conflict_clocks * (window.bank_conflicts - 1)
    x_vectors = tiling.planes * len(window.copied_lines) * len(window.copied_vectors)
    filling = _copying_clocks(x_vectors, window.x_vector, costs)
    if window.dy_by_tma:
        filling += costs.filling * tiling.dy_bytes / SHARED_BYTES_PER_CLOCK
    else:
        filling += _copying_clocks(tiling.dy_bytes // ITEM_BYTES // window.dy_vector, window.dy_vector, costs)
    multiplying, sharing = costs.multiplying * wgmmas * columns / 2, wgmmas * (reading + gathering) + filling
    waiting = (costs.latency_clocks + filling) / (tiling.stages - 1)
    unhidden = costs.step_clocks + (0 if window.dy_by_tma else costs.copied_step_clocks)
    return overlapped(multiplying, sharing, waiting) + unhidden


def seconds(tiling: WindowedTiling, tasks: Tasks, traits: Traits, costs: Costs = COSTS) -> float:
    problem, bandwidth = tiling.window.problem, traits.bytes_per_second
    columns = tiling.warpgroups * tiling.mma_columns
    promoting = (tasks.most_steps - 1) // tiling.promotion_steps * columns * costs.promotion_clocks
    relief = costs.idle_relief * min(tasks.idle_share, 0.5)
    task = (tasks.most_steps * step_clocks(tiling, costs) + promoting) * (1 - relief)
    reading = problem.input_bytes / (costs.reading_share * bandwidth)
    stores = ceil_div(tasks.total, tasks.sms) + costs.handing * bool(tasks.surplus)
    storing = stores * 64 * columns * FLOAT_BYTES / costs.store_bytes_per_clock
    busy = overlapped(tasks.waves * task / traits.clock_hz, reading) + storing / traits.clock_hz
    if tasks.most_splits > 1:
        reducing = reducing_seconds(tasks, problem.weight_count * FLOAT_BYTES, bandwidth)
        busy += FITTED.barrier_seconds + costs.reducing * reducing
    return LAUNCH_SECONDS + costs.start_seconds + busy


def _copying_clocks(vectors: int, vector: int, costs: Costs) -> float:
    return vectors * (costs.copy_clocks / 32 + vector * ITEM_BYTES / costs.copied_bytes_per_clock)
