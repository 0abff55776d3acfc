"""The cost model of a schedule. `benchmarks/hopper_costs.py` fits its constants."""

from typing import NamedTuple

from gradw.kernels.hopper.schedule import CACHED_BYTES, TileSchedule
from gradw.kernels.hopper.tasks import Tasks
from gradw.kernels.hopper.tiling import Tiling
from gradw.kernels.plan import LAUNCH_SECONDS, ceil_div
from gradw.kernels.traits import Traits

SHARED_BYTES_PER_CLOCK = 128
CHUNK_BYTES = 64 * 64 * 4
LONG_ROW_CHANNELS = 1024
IN_STEP_SECONDS, OUT_OF_STEP_L2_RATE = 50e-6, 1e13
"""SMs load faster than this only while they read the same lines at once. In a longer launch they may
drift apart, and the same plan then takes from 80 to 130 us."""


class Costs(NamedTuple):
    """Fitted to timings on an H200 and an H100. Overlapped times add to the longest, so some are below 1."""

    multiplying: float = 0.994
    """Over the tensor cores' nominal time."""
    shared_traffic: float = 1.01
    """Over the nominal time of wgmma's reads from shared memory."""
    filling: float = 0.368
    """Likewise, of the TMA's writes."""
    converting: float = 0.999
    """Likewise, of all that passes through the converters."""
    l2_bytes_per_clock: float = 88.2
    straddling: float = 2.34
    """The cost of a row that lies across two cache lines."""
    late_straddling: float = 1.25
    """The same in a head with late boxes, whose copies take only the sectors that they need."""
    issue_clocks: float = 73.2
    """For a loader warp to issue one TMA copy."""
    loader_clocks: float = 247
    """For it to work out where a step lies."""
    step_clocks: float = 70.6
    """What no overlap hides of each step."""
    packed_step_clocks: float = 133
    converted_step_clocks: float = 220
    latency_clocks: float = 421
    """From a stage's release to its first new bytes."""
    holding: float = 1.88
    """The steps for which the consumers hold a stage."""
    promotion_clocks: float = 78.9
    """For each chunk, where another warpgroup can multiply meanwhile."""
    lone_promotion_clocks: float = 158
    idle_relief: float = 0.215
    """The share of idle SMs' time that the others win back, from the power and the bandwidth left over."""
    store_bytes_per_clock: float = 20.3
    staggering: float = 0.1
    """The share of the last store that staggered warpgroups hide."""
    handover_seconds: float = 1.08e-6
    handing: float = 0.858
    """What stream-K's handover takes besides, over the time of a store."""
    straying: float = 0.366
    """The share of a stray task's loads from memory that nothing hides."""
    start_seconds: float = 1.43e-6
    barrier_seconds: float = 1.38e-6
    straggling_seconds: float = 9.86e-7
    """SMs that all wait for memory do not finish together."""
    memory_latency_seconds: float = 1.7e-6
    """Under load. It bounds an SM's loads while the consumers hold one of its few stages."""
    reading_share: float = 1.21
    """Of the memory's rough bandwidth, as the next three are."""
    writing_share: float = 1.42
    packing_share: float = 0.764
    reducing_share: float = 0.762
    narrow_reading: float = 0.05
    """What reading loses where a tile takes only one cache line of each long row."""
    cached_reducing_rate: float = 4.82e12
    early_reducing: float = 0.418
    """What is left of a reduction's time when the packers do it."""
    first_round_seconds: float = 9.66e-7
    round_seconds: float = 1.85e-6
    lone_drag: float = 0.741
    """The time that one consumer warpgroup loses for each second of packing beside it."""
    pair_drag: float = 0.269
    rereading: float = 0.129
    """The share of the operands that later waves fetch from memory again, if the L2 cannot hold them."""


FITTED = Costs()


def loading_clocks(tiling: Tiling, costs: Costs) -> float:
    x, dy = (1 if filled else costs.straddling for filled in tiling.operands.lines_filled)
    return (x * tiling.loaded_x_bytes + dy * tiling.loaded_dy_bytes) / costs.l2_bytes_per_clock


def step_clocks(tiling: Tiling, costs: Costs = FITTED) -> float:
    """The tensor cores, shared memory, the L2 and the loaders all work at once."""
    wgmmas, columns, converts = (
        tiling.wgmmas * tiling.warpgroups,
        tiling.mma_columns - (tiling.mma_columns - tiling.last_columns) / tiling.panels,
        tiling.operands.converts,
    )
    shared_bytes = costs.shared_traffic * wgmmas * 32 * (64 + columns) + (
        costs.converting * (tiling.stage_bytes + 2 * tiling.raw_stage_bytes)
        if converts
        else costs.filling * tiling.stage_bytes
    )
    multiplying = overlapped(costs.multiplying * wgmmas * columns / 2, shared_bytes / SHARED_BYTES_PER_CLOCK)
    issuing = costs.loader_clocks + costs.issue_clocks * ceil_div(tiling.boxes, tiling.loader_warps)
    loading = overlapped(loading_clocks(tiling, costs), issuing)
    # Every stage must go once round the pipeline in as many steps as there are stages.
    lap = costs.latency_clocks + loading + (0 if converts else costs.holding * multiplying)
    busy = overlapped(multiplying, loading, lap / (tiling.raw_stages or tiling.stages))
    if converts:
        return busy + costs.converted_step_clocks
    return busy + (costs.packed_step_clocks if tiling.operands.packs else costs.step_clocks)


def seconds(schedule: TileSchedule, traits: Traits, costs: Costs = FITTED) -> float:
    tiling, operands, tasks = schedule.tiling, schedule.tiling.operands, schedule.tasks
    if schedule.has_late_boxes and tasks.steps <= schedule.head_stages:
        costs = costs._replace(straddling=costs.late_straddling)
    bandwidth, chunks = traits.bytes_per_second, tiling.warpgroups * tiling.mma_columns / 64
    steps, waves, stores = tasks.most_steps, tasks.waves, ceil_div(tasks.total, tasks.sms)
    promotion = costs.lone_promotion_clocks if tiling.warpgroups == 1 else costs.promotion_clocks
    promoting = (steps - 1) // tiling.promotion_steps * chunks * promotion
    idle = tasks.idle_share
    clocks = (steps * step_clocks(tiling, costs) + promoting) * (1 - costs.idle_relief * min(idle, 0.5))
    task, task_bytes = clocks / traits.clock_hz, steps * (tiling.loaded_x_bytes + tiling.loaded_dy_bytes)
    if waves * task > IN_STEP_SECONDS:
        task = max(task, task_bytes * tasks.total / waves / OUT_OF_STEP_L2_RATE)

    # Each split reads terms of its own, so only waves within one split read the same ones again.
    read_bytes = operands.packed_bytes or operands.input_bytes
    rereads = max(0, tiling.tiles / tasks.sms - 1) ** 0.5 if read_bytes > 2 * CACHED_BYTES else 0
    rereading = costs.rereading * rereads * read_bytes / bandwidth
    # Under stream-K, a task between two cuts is out of step with the others, and shares no loads with them.
    strayed_bytes = tasks.surplus * task_bytes
    straying = costs.straying * strayed_bytes * read_bytes / (read_bytes + 2 * CACHED_BYTES) / bandwidth
    if operands.packs:
        traffic = operands.input_bytes + operands.packed_bytes
        packing = max(traffic / (costs.packing_share * bandwidth), schedule.rounds * costs.round_seconds)
        # Only the first wave runs beside the packers, and not before its first step is packed.
        beside = packing * max(0, 1 - _first_step_share(tiling))
        drag = costs.lone_drag if tiling.warpgroups == 1 else costs.pair_drag
        first_wave = overlapped(task + drag * min(beside, task), beside)
        later_waves = overlapped((waves - 1) * task, rereading)
        busy = costs.first_round_seconds + packing - beside + first_wave + later_waves
    else:
        input_bytes = operands.input_bytes * (1 + costs.narrow_reading * _narrow_share(tiling))
        reading = input_bytes / (costs.reading_share * bandwidth) + rereading
        uncached_share = min(1, operands.input_bytes / (tasks.total * task_bytes))
        laps = 0 if operands.converts else waves * steps / (tiling.stages - 1)
        waiting = uncached_share * laps * costs.memory_latency_seconds
        busy = overlapped(waves * task, reading + costs.straggling_seconds * (1 - idle), waiting)
    store = chunks * CHUNK_BYTES / costs.store_bytes_per_clock / traits.clock_hz
    busy += (stores - costs.staggering * tiling.staggers) * store
    if tasks.surplus:
        busy += costs.handover_seconds + costs.handing * store + straying
    if schedule.reduces:
        early_share = schedule.early_rows * tiling.columns / tiling.tiles
        busy += costs.barrier_seconds + reducing_seconds(
            tasks, schedule.weight_bytes, bandwidth, costs, early_share
        )
    else:
        busy = overlapped(busy, schedule.weight_bytes / (costs.writing_share * bandwidth))
    return LAUNCH_SECONDS + costs.start_seconds + loading_clocks(tiling, costs) / traits.clock_hz + busy


def _first_step_share(tiling: Tiling) -> float:
    """What it needs of the batch. Of one volume, or one quad, it needs a few planes."""
    problem, samples = tiling.operands.problem, tiling.step.samples
    is_within = samples == (4 if tiling.operands.packs_quads else 1)
    return samples * (min(1, problem.kernel[0] / problem.dy.size[0]) if is_within else 1) / problem.samples


def _narrow_share(tiling: Tiling) -> float:
    """Of a plain product's inputs."""
    problem = tiling.operands.problem
    rows = ((problem.out_channels, tiling.out_blocks), (problem.in_channels, tiling.panels * tiling.chunks))
    narrow = sum(channels for channels, lines in rows if lines == 1 and channels >= LONG_ROW_CHANNELS)
    return tiling.operands.is_plain_product * narrow / (problem.out_channels + problem.in_channels)


def reducing_seconds(
    tasks: Tasks, weight_bytes: int, bandwidth: float, costs: Costs = FITTED, early_share: float = 0
) -> float:
    """Packers may take a share of the weights early."""
    traffic = (tasks.splits + 1) * weight_bytes
    early = traffic * early_share
    cached = min(traffic - early, CACHED_BYTES)
    uncached = traffic - early - cached + costs.early_reducing * early
    return cached / costs.cached_reducing_rate + uncached / (costs.reducing_share * bandwidth)


def overlapped(*times: float) -> float:
    """A little more than the longest, the more so as the others come near it."""
    return float(sum(time**4 for time in times) ** 0.25)
