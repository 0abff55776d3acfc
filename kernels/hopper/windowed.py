"""Plans for `windowed.cl`: 16-bit channels-first convolutions on Hopper's tensor cores."""

from functools import partial
from math import prod

from gradw.kernels.buckets import bucket, keeping_the_first
from gradw.kernels.common.reduction import completed
from gradw.kernels.hopper import reduction, windowed_costs
from gradw.kernels.hopper.hardware import Registers, accumulator_names, check_hardware
from gradw.kernels.hopper.operands import Layout, without_unread_pixels
from gradw.kernels.hopper.tasks import Tasks, TaskShape, task_options
from gradw.kernels.hopper.tensor_map import TENSOR_MAP_BYTES, Axis, TensorMapShape, map_of
from gradw.kernels.hopper.tiling import ONES_BYTES, WARPGROUP_SLAB_BYTES
from gradw.kernels.hopper.window import ITEM_BYTES, Window, vector_of, windows
from gradw.kernels.hopper.windowed_tiling import WindowedTiling, tile_shapes
from gradw.kernels.plan import Declined, Launch, Operand, Plan, Scratch, Source, ceil_div
from gradw.kernels.problem import Problem
from gradw.kernels.traits import Traits

PLANS_OFFERED = 8
STEPS_TRIED = 2
"""With each shape of tile."""
PRODUCER_THREADS = 128
REGISTERS = {2: Registers(168, 40, 232), 3: Registers(128, 56, 152)}
"""By consumer warpgroups."""


def plans(problem: Problem, traits: Traits) -> list[Plan]:
    """They are ranked for a round batch size, so that nearby sizes share a program."""
    check_hardware(problem, traits)
    tilings = _promising_tilings(_checked(without_unread_pixels(problem)))
    if not tilings:
        raise Declined("the images are too small, or what a tile's taps meet of them is too large")
    samples = bucket(problem.samples, 1, ratio=2)
    options = [
        (tiling, tasks)
        for tiling in tilings
        for tasks in task_options(
            tiling.tiles, samples * tiling.window.sample_steps, tiling.window.slices, traits.compute_units
        )
    ]
    options.sort(key=lambda option: windowed_costs.seconds(option[0], option[1], traits))
    return keeping_the_first([_plan(problem, traits, *option) for option in options[:PLANS_OFFERED]])


def _checked(problem: Problem) -> Problem:
    x, dy = problem.x, problem.dy
    if x.dtype != dy.dtype or x.dtype == "float32":
        raise Declined("it needs both tensors in the same 16-bit type")
    if dy.size[1] == 1 or prod(problem.kernel[1:]) == 1:
        raise Declined("it needs images, and a kernel with several taps on them")
    if problem.in_channels * problem.taps <= 64:
        raise Declined("a group's taps would fill only one warpgroup's share of a tile")
    if x.strides[4] != 1 or dy.strides[4] != 1:
        raise Declined("it needs channels first")
    if vector_of(x) == 1 or vector_of(dy) == 1 or dy.size[2] % 2:
        raise Declined("it copies and gathers pixels in pairs, so it needs even widths")
    return problem


def _promising_tilings(problem: Problem) -> list[WindowedTiling]:
    chosen, steps = [], windows(problem)
    for shape in tile_shapes(problem):
        tilings = [tiling for window in steps if (tiling := WindowedTiling(window, *shape)).fits]
        tilings.sort(key=lambda tiling: tiling.window.sample_steps * windowed_costs.step_clocks(tiling))
        chosen += tilings[:STEPS_TRIED]
    return chosen


def _workspace(problem: Problem, splits: int) -> reduction.Workspace:
    """A tile's taps run on from one channel to the next. They or the outputs must be innermost."""
    group, out, channel, *kernel = problem.weight_strides
    long_axes = [axis for axis in range(3) if problem.kernel[axis] > 1]
    tap = kernel[long_axes[-1]]
    if all(kernel[axis] == tap * prod(problem.kernel[axis + 1 :]) for axis in long_axes):
        if tap == 1 and (channel == problem.taps or problem.in_channels == 1):
            shape = (problem.groups, problem.out_channels, problem.in_channels * problem.taps, 1, 1, 1)
            return reduction.Workspace("weight", shape, (group, out, 1, 0, 0, 0), splits)
        if out == 1 and tap > 1:
            shape = (problem.groups, problem.in_channels, problem.out_channels, 1, 1, problem.taps)
            return reduction.Workspace("weight", shape, (group, channel, 1, 0, 0, tap), splits)
    raise Declined("it needs weights whose taps or outputs are innermost, as oihw's and hwio's are")


def _plan(problem: Problem, traits: Traits, tiling: WindowedTiling, tasks: Tasks) -> Plan:
    tasks = tasks._replace(steps=problem.samples * tiling.window.sample_steps)
    weights, reduces = _workspace(problem, tasks.most_splits), tasks.most_splits > 1
    bias = reduction.bias_workspace(problem, tasks.most_splits * tiling.bias_turns)
    work_groups = tasks.sms if reduces else min(tasks.tiles, tasks.sms)
    arguments = (
        *(Operand.X, Operand.DY, Scratch("tensor maps", 2 * work_groups * TENSOR_MAP_BYTES)),
        tasks.shape(problem.samples).packed(),
        tasks.counters(tiling.consumer_threads),
        tasks.handed_sums(tiling.consumer_threads, tiling.mma_columns),
        weights.scratch if reduces else None,
        bias and bias.scratch,
        Operand.EPILOGUES,
    )
    source = (
        Source("hopper/windowed.cl")
        .declaring(TaskShape, TensorMapShape, reduction.Reduction)
        .defining(**_input_macros(tiling), **_window_macros(tiling.window), **_tile_macros(tiling))
        .defining(**reduction.macros(weights, bias, reduces, tiling.consumer_threads, work_groups))
        .defining(WORK_GROUPS=work_groups, STREAM_K=tasks.stream_k)
        # What store.h calls outputs are the taps.
        .defining(OUTS_INNERMOST=weights.shape[5] == 1, OUTER_TAPS=weights.shape[5])
    )
    threads = tiling.consumer_threads + PRODUCER_THREADS
    launch = Launch(source, "windowed_gradient", (work_groups,), (threads,), arguments)
    model = partial(windowed_costs.seconds, tiling, tasks, traits)
    plan = Plan("windowed", f"{tiling}, {tasks}", (launch,), model(), model)
    return completed(plan, problem, traits)


def _input_macros(tiling: WindowedTiling) -> dict[str, int | str]:
    problem = tiling.window.problem
    strides = {
        f"{name}_{axis}_STRIDE": f"{stride}L"
        for name, tensor in (("X", problem.x), ("DY", problem.dy))
        for axis, stride in zip(("SAMPLE", "CHANNEL", "DEPTH", "LINE"), tensor.strides[:4], strict=True)
    }
    return {
        **problem.macros(),
        **strides,
        **Layout.__members__,
        "OPERAND_TYPE": problem.x.dtype,
        "OPERAND_LAYOUT": Layout.K_MAJOR.name,
        "TENSOR_MAP_BYTES": TENSOR_MAP_BYTES,
        "WIDE_MAP": _dy_map(tiling, pixels=64).initializer(),
        "NARROW_MAP": _dy_map(tiling, pixels=16).initializer(),
    }


def _dy_map(tiling: WindowedTiling, pixels: int) -> TensorMapShape:
    """Where a step has several lines, a plane's lines are one axis."""
    problem, joins_lines = tiling.window.problem, tiling.window.height > 1
    (depth, height, width), strides = problem.dy.size, problem.dy.strides
    axes = [
        Axis(height * width if joins_lines else width, 1, pixels),
        Axis(problem.dy_shape[1], strides[1], tiling.mma_columns),
        Axis(2, strides[0]),  # The kernel sets its size.
        Axis(depth, strides[2]),
        Axis(1 if joins_lines else height, strides[3]),
    ]
    return map_of(axes, sample_axis=2, item_bytes=ITEM_BYTES)


def _window_macros(window: Window) -> dict[str, int]:
    return {
        "STEP_WIDTH": window.width,
        "STEP_HEIGHT": window.height,
        "X_VECTOR": window.x_vector,
        "DY_VECTOR": window.dy_vector,
        "DY_BY_TMA": window.dy_by_tma,
        "WINDOW_LEAD": window.lead,
        "LINE_PITCH": window.line_pitch,
        "PLANE_PITCH": window.plane_pitch,
        "FIRST_COPIED_LINE": window.copied_lines.start,
        "COPIED_LINES": len(window.copied_lines),
        "FIRST_COPIED_VECTOR": window.copied_vectors.start,
        "COPIED_VECTORS": len(window.copied_vectors),
    }


def _tile_macros(tiling: WindowedTiling) -> dict[str, int | str]:
    """The reduction takes the place of the stages, and the ones and the slabs follow them."""
    ones_offset = max(tiling.stages * tiling.stage_bytes, reduction.shared_bytes(tiling.consumer_threads))
    return {
        "TILE_ROWS": tiling.rows,
        "TILE_COLUMNS": tiling.columns,
        "OUT_BLOCKS": tiling.warpgroups,
        "CHUNKS": ceil_div(tiling.mma_columns, 64),
        "MMA_COLUMNS": tiling.mma_columns,
        "ACCUMULATOR_NAMES": accumulator_names(tiling.mma_columns, first=5),
        "PROMOTION_STEPS": tiling.promotion_steps,
        "WINDOW_PLANES": tiling.planes,
        "LOADED_BYTES": tiling.dy_bytes,
        "STAGES": tiling.stages,
        "STAGE_BYTES": tiling.stage_bytes,
        "BIAS_TURNS": tiling.bias_turns,
        "ONES_OFFSET": ones_offset,
        "SLABS_OFFSET": ones_offset + ONES_BYTES,
        "SHARED_BYTES": ones_offset + ONES_BYTES + WARPGROUP_SLAB_BYTES * tiling.warpgroups,
        "CONSUMER_THREADS": tiling.consumer_threads,
        "PRODUCER_THREADS": PRODUCER_THREADS,
        **REGISTERS[tiling.warpgroups].macros(),
    }
