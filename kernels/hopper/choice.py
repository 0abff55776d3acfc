"""Ranks a problem's schedules."""

from dataclasses import replace

from gradw.kernels.buckets import bucket, is_sequence
from gradw.kernels.hopper import costs
from gradw.kernels.hopper.operands import Operands, operand_options
from gradw.kernels.hopper.schedule import TileSchedule, schedule, schedules
from gradw.kernels.hopper.tiling import Tiling, is_valid, step_of, tilings
from gradw.kernels.problem import Problem
from gradw.kernels.traits import Traits

ROUND_SLACK, ODD_SLACK, SLACK_SECONDS = 1.1, 1.3, 2e-6
"""What a problem may lose by sharing the program of a round batch size, or else that of an odd one."""


def ranked_schedules(problem: Problem, traits: Traits) -> list[TileSchedule]:
    """The quickest first, but for a preference for one that many sizes of the problem can share."""
    options = operand_options(problem)
    ranked = _by_estimate(options, traits)
    round_size, odd_size = bucket(problem.samples, 1, ratio=2), bucket(problem.samples, 1, ratio=8) // 2 + 1
    for samples, slack in ((round_size, ROUND_SLACK), (odd_size, ODD_SLACK)):
        typical = _of_typical_length(replace(problem, samples=samples))
        if not ranked or typical == problem:
            break
        shared = _typical_schedule(typical, options, traits)
        limit = slack * costs.seconds(ranked[0], traits) + SLACK_SECONDS
        if shared and is_valid(shared.tiling) and costs.seconds(shared, traits) <= limit:
            return [shared, *(each for each in ranked if str(each) != str(shared))]
    return ranked


def _typical_schedule(typical: Problem, options: list[Operands], traits: Traits) -> TileSchedule | None:
    by_kind = {(str(operands), operands.layout): operands for operands in options}
    for model in _by_estimate(operand_options(typical), traits):
        if operands := by_kind.get((str(model.tiling.operands), model.tiling.operands.layout)):
            return _moved(model, operands)
    return None


def _by_estimate(options: list[Operands], traits: Traits) -> list[TileSchedule]:
    candidates = (
        each
        for operands in options
        for tiling in _promising_tilings(operands)
        for each in schedules(tiling, traits.compute_units)
    )
    return sorted(candidates, key=lambda each: costs.seconds(each, traits))


def _promising_tilings(operands: Operands) -> list[Tiling]:
    """Each shape of tile with its best step."""
    chosen = []
    for options in tilings(operands):
        best, *others = sorted(options, key=lambda tiling: tiling.step.per_batch * costs.step_clocks(tiling))
        chosen.append(best)
        if operands.packs:  # A step of fewer samples can start sooner behind the packers.
            chosen += [tiling for tiling in others if tiling.step.samples < best.step.samples][:1]
    return chosen


def _of_typical_length(problem: Problem) -> Problem:
    """For ranking alone. A sequence's length is within a factor of two."""
    if problem.taps == 1 or not is_sequence(problem):
        return problem
    width = 15  # Most steps divide this times 4 or 16, so that they overhang one more pixel at their worst.
    while 2 * width < problem.dy.size[2]:
        width *= 4
    x_size, dy_size = (1, 1, (width + 1) * problem.stride[2]), (1, 1, width + 1)
    return replace(problem, x=replace(problem.x, size=x_size), dy=replace(problem.dy, size=dy_size))


def _moved(model: TileSchedule, operands: Operands) -> TileSchedule:
    """The same tile, step and splits on other operands."""
    it = model.tiling
    step = step_of(operands.problem, it.step.samples, it.step.width, it.step.height)
    tiling = Tiling(operands, it.out_blocks, it.panels, it.chunks, it.shared_taps, step)
    tasks = model.tasks._replace(tiles=tiling.tiles, steps=step.per_batch)
    return schedule(tiling, tasks.short_enough(tiling.wgmmas))
