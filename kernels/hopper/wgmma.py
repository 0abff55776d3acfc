"""Plans for `wgmma.cl`: dense layers on Hopper's tensor cores."""

from dataclasses import dataclass
from math import prod

from gradw.kernels.buckets import keeping_the_first
from gradw.kernels.common.reduction import completed
from gradw.kernels.hopper import costs, pack, reduction, tensor_map
from gradw.kernels.hopper.choice import ranked_schedules
from gradw.kernels.hopper.hardware import Registers, accumulator_names, check_hardware
from gradw.kernels.hopper.operands import Layout
from gradw.kernels.hopper.schedule import TileSchedule
from gradw.kernels.hopper.tasks import TaskShape
from gradw.kernels.hopper.tiling import ONES_BYTES, WARPGROUP_SLAB_BYTES, Tiling
from gradw.kernels.plan import Declined, Launch, Operand, Plan, Scratch, Source
from gradw.kernels.problem import Problem
from gradw.kernels.records import Int, UInt
from gradw.kernels.traits import Traits

CANDIDATES = 8
PREFETCHED_BYTES = 3 << 20
"""Of the inputs, prefetched as the kernel starts. More would delay the first stage."""


@dataclass(frozen=True)
class BatchShape(TaskShape):
    stored_samples: UInt
    x_prefetch: UInt
    """The bytes at the start of `x` that each work-group prefetches."""
    dy_prefetch: UInt
    in_width: Int
    """This and the rest are read only for a layer with one spatial axis. Others have them compiled in."""
    out_width: Int
    x_row: pack.PackRow
    dy_row: pack.PackRow
    x_map: tensor_map.TensorMapShape
    dy_map: tensor_map.TensorMapShape


REGISTERS = {1: Registers(232, 216, 248), 2: Registers(168, 24, 240), 3: Registers(128, 32, 160)}
"""By consumer warpgroups."""
REFORMATTING_REGISTERS = {12: Registers(128, 88, 248), 8: Registers(128, 72, 184), 4: Registers(168, 56, 224)}
"""By producer warps."""


def plans(problem: Problem, traits: Traits) -> list[Plan]:
    check_hardware(problem, traits)
    ranked = ranked_schedules(problem, traits)
    if not ranked:
        raise Declined("the stride is too large for the TMA")
    return keeping_the_first([plan(problem, traits, schedule) for schedule in ranked[:CANDIDATES]])


def plan(problem: Problem, traits: Traits, schedule: TileSchedule) -> Plan:
    tiling, operands = schedule.tiling, schedule.tiling.operands
    batch = _batch_shape(problem, schedule)
    arguments = (
        *(Operand.X, operands.x.scratch(Operand.X), Operand.DY, operands.dy.scratch(Operand.DY)),
        Scratch("tensor maps", 2 * schedule.work_groups * tensor_map.TENSOR_MAP_BYTES),
        batch.packed(),
        schedule.tasks.counters(tiling.consumer_threads, progress=schedule.rounds + schedule.early_rows),
        schedule.tasks.handed_sums(tiling.consumer_threads, tiling.mma_columns),
        schedule.weights.scratch if schedule.reduces else None,
        schedule.bias and schedule.bias.scratch,
        Operand.EPILOGUES,
    )
    source = (
        Source("hopper/wgmma.cl")
        .declaring(BatchShape, pack.PackShape, tensor_map.TensorMapShape, reduction.Reduction)
        .defining(**_shape_macros(problem, tiling, batch))
        .defining(**_tile_macros(tiling), **_shared_memory_macros(schedule))
        .defining(**_role_macros(schedule), **_output_macros(schedule))
    )
    threads = tiling.consumer_threads + 32 * tiling.producer_warps
    launch = Launch(source, "wgmma_gradient", (schedule.work_groups,), (threads,), arguments)
    return completed(
        Plan("wgmma", str(schedule), (launch,), costs.seconds(schedule, traits)), problem, traits
    )


def _batch_shape(problem: Problem, schedule: TileSchedule) -> BatchShape:
    tiling, operands = schedule.tiling, schedule.tiling.operands
    share = min(1.0, PREFETCHED_BYTES / problem.input_bytes) / schedule.tasks.sms
    x_prefetch, dy_prefetch = (
        int(prod(shape) * tensor.item_bytes * share) // 128 * 128
        for tensor, shape in ((problem.x, problem.x_shape), (problem.dy, problem.dy_shape))
    )
    return BatchShape(
        **vars(schedule.tasks.shape(operands.problem.samples, schedule.rounds, schedule.early_rows)),
        stored_samples=operands.stored_samples,
        x_prefetch=x_prefetch,
        dy_prefetch=dy_prefetch,
        in_width=operands.problem.x.size[2],
        out_width=operands.problem.dy.size[2],
        x_row=operands.x.packing.row if operands.x.packing else pack.PackRow(),
        dy_row=operands.dy.packing.row if operands.dy.packing else pack.PackRow(),
        x_map=tensor_map.x_map(tiling),
        dy_map=tensor_map.dy_map(tiling),
    )


def _shape_macros(problem: Problem, tiling: Tiling, batch: BatchShape) -> dict[str, int | str]:
    """With one spatial axis, all that follows from its length is left to the arguments."""
    viewed = tiling.operands.problem
    macros = viewed.macros()
    any_length = (
        problem.x.size[:2] == problem.dy.size[:2] == (1, 1) and max(problem.dy.pixels, viewed.dy.pixels) > 1
    )
    for name in ("x_row", "dy_row", "x_map", "dy_map"):
        macros[name.upper()] = f"batch.{name}" if any_length else getattr(batch, name).initializer()
    if any_length:
        macros |= {"IN_WIDTH": "batch.in_width", "OUT_WIDTH": "batch.out_width"}
    return macros


def _tile_macros(tiling: Tiling) -> dict[str, int | str]:
    operands = tiling.operands
    row_bytes = {
        Layout.MN_MAJOR: 128,
        Layout.K_MAJOR: tiling.step.terms * operands.item_bytes,
        Layout.K_QUADS: 0,
    }
    return {
        **Layout.__members__,
        "OPERAND_TYPE": operands.dtype,
        "OPERAND_LAYOUT": operands.layout.name,
        "SWIZZLE_BYTES": row_bytes[operands.layout],
        "X_PIECES": operands.x.pieces,
        "DY_PIECES": operands.dy.pieces,
        "X_GROUP_PITCH": operands.x.group_pitch,
        "DY_GROUP_PITCH": operands.dy.group_pitch,
        "TENSOR_MAP_BYTES": tensor_map.TENSOR_MAP_BYTES,
        "TILE_ROWS": tiling.rows,
        "TILE_COLUMNS": tiling.columns,
        "OUT_BLOCKS": tiling.out_blocks,
        "PANELS": tiling.panels,
        "CHUNKS": tiling.chunks,
        "MMA_COLUMNS": tiling.mma_columns,
        "ACCUMULATOR_NAMES": accumulator_names(tiling.mma_columns, first=2),
        "LAST_COLUMNS": tiling.last_columns,
        "LAST_ACCUMULATOR_NAMES": accumulator_names(tiling.last_columns, first=2),
        "SHARED_TAPS": tiling.shared_taps,
        "PANEL_BOXES": tiling.panel_boxes,
        "X_BOX_WIDTH": tiling.x_box_width,
        "STEP_SAMPLES": tiling.step.samples,
        "STEP_WIDTH": tiling.step.width,
        "STEP_HEIGHT": tiling.step.height,
        "PROMOTION_STEPS": tiling.promotion_steps,
    }


def _shared_memory_macros(schedule: TileSchedule) -> dict[str, int]:
    """One array, since aligning several would waste a stage's room: stages, raw stages, ones and slabs.

    The reduction takes the place of the stages.
    """
    tiling = schedule.tiling
    raw_offset = tiling.stages * tiling.stage_bytes
    raw_end = raw_offset + tiling.raw_stages * tiling.raw_stage_bytes
    ones_offset = max(raw_end, reduction.shared_bytes(tiling.consumer_threads))
    early_offset = ones_offset + ONES_BYTES + WARPGROUP_SLAB_BYTES * tiling.warpgroups
    early_bytes = reduction.shared_bytes(32 * tiling.reformatting_warps) if schedule.early_rows else 0
    return {
        "PANEL_BYTES": tiling.panel_bytes,
        "LOADED_BYTES": tiling.loaded_x_bytes + tiling.loaded_dy_bytes,
        "STAGES": tiling.stages,
        "STAGE_BYTES": tiling.stage_bytes,
        "RAW_STAGES": tiling.raw_stages,
        "RAW_STAGE_BYTES": tiling.raw_stage_bytes,
        "RAW_OFFSET": raw_offset,
        "ONES_OFFSET": ones_offset,
        "SLABS_OFFSET": ones_offset + ONES_BYTES,
        "EARLY_SUMS_OFFSET": early_offset,
        "SHARED_BYTES": early_offset + early_bytes,
    }


def _role_macros(schedule: TileSchedule) -> dict[str, int | str]:
    tiling, operands = schedule.tiling, schedule.tiling.operands
    registers = (
        REFORMATTING_REGISTERS[tiling.producer_warps] if operands.reformats else REGISTERS[tiling.warpgroups]
    )
    x, dy = operands.x.packing, operands.dy.packing
    x_packing = x.shape(schedule.x_warps) if x else pack.PackShape()
    dy_packing = dy.shape(tiling.reformatting_warps - schedule.x_warps) if dy else pack.PackShape()
    return {
        "WORK_GROUPS": schedule.work_groups,
        "CONSUMER_THREADS": tiling.consumer_threads,
        "PRODUCER_THREADS": 32 * tiling.producer_warps,
        "LOADER_WARPS": tiling.loader_warps,
        "REFORMATTING_WARPS": tiling.reformatting_warps,
        "CONVERTS": operands.converts,
        "PACKS_X": x is not None,
        "PACKS_DY": dy is not None,
        "X_PACKING": x_packing.initializer(),
        "DY_PACKING": dy_packing.initializer(),
        "HELD_WORDS": pack.HELD_WORDS,
        "STAGGERS": tiling.staggers,
        "HEAD_STAGES": schedule.head_stages,
        "LATE_BOXES": schedule.has_late_boxes,
        "STREAMS_INPUTS": schedule.streams_inputs,
        **registers.macros(),
    }


def _output_macros(schedule: TileSchedule) -> dict[str, int | str]:
    tiling = schedule.tiling
    early = reduction.Early(
        schedule.early_rows, tiling.tiles // tiling.columns, 32 * tiling.reformatting_warps
    )
    return {
        "STREAM_K": schedule.tasks.stream_k,
        "OUTS_INNERMOST": schedule.outs_innermost,
        "BOUND_BY_WEIGHTS": schedule.is_bound_by_weights,
        **reduction.macros(
            schedule.weights,
            schedule.bias,
            schedule.reduces,
            tiling.consumer_threads,
            schedule.work_groups,
            early,
        ),
    }
