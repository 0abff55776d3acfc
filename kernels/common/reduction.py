"""The last pass of a plan: it adds up partial sums in a fixed order and hands the totals to the epilogues."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gradw.kernels.common import channel_sums
from gradw.kernels.common.partials import Partials
from gradw.kernels.plan import (
    LAUNCH_SECONDS,
    Argument,
    Launch,
    Operand,
    Plan,
    Scratch,
    Source,
    ceil_div,
    struct,
)
from gradw.kernels.problem import Problem
from gradw.kernels.traits import Traits

CPU_RUNS_PER_GROUP = 2048
GPU_GROUPS_PER_UNIT = 16
MOST_SPLITS_GATHERED = 4


class Share(NamedTuple):
    """The struct of that name in `reduction.cl`."""

    elements: int = 0
    split_stride: int = 0
    splits: int = 0
    team: int = 1
    rounds: int = 0
    groups: int = 0

    def packed(self) -> np.generic:
        return struct(tuple(self), "i8,i8,i4,i4,i4,i4")


def launches(
    problem: Problem, traits: Traits, weights: Partials | None, bias: Partials | None = None
) -> tuple[Launch, ...]:
    """What must follow a family's own launches.

    `weights` is None if they emit the weight gradient themselves. Without `bias`, a bias gradient that
    the problem asks for takes a pass of its own.
    """
    before: tuple[Launch, ...] = ()
    if problem.bias and bias is None:
        bias, before = channel_sums.plan(problem, traits)
    if weights is None and bias is None:
        return ()
    source = _source(traits, *_reordering(problem, traits, weights))
    weight_share = _share(traits, problem.weight_count, weights)
    bias_share = _share(traits, problem.bias_count, bias)
    scratch = [partials and partials.scratch for partials in (weights, bias)]
    return (*before, _launch(traits, source, scratch[0], weight_share, scratch[1], bias_share))


def seconds(
    problem: Problem, traits: Traits, weights: Partials | None, bias: Partials | None = None
) -> float:
    """An estimate for `launches`."""
    own_bias_pass = bool(problem.bias) and bias is None
    traffic = 4 * problem.weight_count * (weights.splits + 1) if weights else 0
    traffic += channel_sums.traffic(problem) if own_bias_pass else 0
    return (
        LAUNCH_SECONDS * (bool(weights or problem.bias) + own_bias_pass) + traffic / traits.bytes_per_second
    )


def completed(plan: Plan, problem: Problem, traits: Traits) -> Plan:
    """Of a plan that emits the weight gradient and the sums of `dy` itself. Those of `x` take a pass."""
    if problem.bias != "x":
        return plan
    after, extra = launches(problem, traits, None), seconds(problem, traits, None)
    return replace(plan, launches=plan.launches + after, seconds=plan.seconds + extra)


def _width(traits: Traits) -> int:
    return 8 if traits.is_cpu else 4


def _group_size(traits: Traits) -> int:
    return 1 if traits.is_cpu else 1 << min(traits.max_group_size, 256).bit_length() - 1


def _share(traits: Traits, count: int, partials: Partials | None) -> Share:
    if partials is None:
        return Share()
    runs, group_size = ceil_div(count, _width(traits)), _group_size(traits)
    team = 1
    # Few elements with many splits would leave a GPU waiting on one load after another.
    while 8 * team <= group_size and 4 * team < partials.splits and runs * team < 1024 * traits.compute_units:
        team *= 2
    tiles = ceil_div(runs, group_size // team)
    if traits.is_cpu:
        rounds = min(tiles, ceil_div(CPU_RUNS_PER_GROUP, partials.splits))
    else:
        rounds = ceil_div(tiles, GPU_GROUPS_PER_UNIT * traits.compute_units)
    return Share(count, partials.split_stride, partials.splits, team, rounds, ceil_div(tiles, rounds))


def _reordering(
    problem: Problem, traits: Traits, partials: Partials | None
) -> tuple[list[tuple[int, int]], bool]:
    """The axes to walk, and whether they are the partial sums', which makes the kernel scatter."""
    if partials is None or partials.strides is None:
        return [], False
    gathered = _walk(problem, problem.weight_strides, partials.strides)
    last = sum((size - 1) * stride for size, stride in gathered)
    scatters = (
        not traits.is_cpu
        and partials.splits > MOST_SPLITS_GATHERED
        and last + 1 == problem.weight_count
        and bool(gathered)
        and not _runs_contiguous(traits, gathered)
    )
    return _walk(problem, partials.strides, problem.weight_strides) if scatters else gathered, scatters


def _walk(problem: Problem, walked: tuple[int, ...], other: tuple[int, ...]) -> list[tuple[int, int]]:
    """The walked axes, outermost first, as (size, stride in the other order). Empty if the orders agree."""
    axes: list[tuple[int, int]] = []
    described = zip(walked, problem.weight_shape, other, strict=True)
    for _, size, stride in sorted((axis for axis in described if axis[1] > 1), reverse=True):
        joins_previous = axes and axes[-1][1] == size * stride
        axes.append((axes.pop()[0] * size if joins_previous else size, stride))
    return [] if axes == [(problem.weight_count, 1)] else axes


def _runs_contiguous(traits: Traits, axes: list[tuple[int, int]]) -> bool:
    sizes, strides = zip(*axes, strict=True)
    return strides[-1] == 1 and all(n % _width(traits) == 0 for n in (sizes[-1], *strides[:-1]))


def _source(traits: Traits, axes: list[tuple[int, int]], scatters: bool = False) -> Source:
    width = _width(traits)
    source = Source("common/reduction.cl").defining(
        EPILOGUE_WIDTH=width, GROUP_SIZE=_group_size(traits), SCATTERS=scatters
    )
    if traits.is_cpu:
        source = source.defining(ALIGNMENT=1, UNROLL=1)
    else:
        source = source.defining(ALIGNMENT=width, UNROLL=4, EPILOGUE_ALIGNED=1)
    if not axes:
        return source.defining(RUNS_CONTIGUOUS=1)
    sizes, strides = zip(*axes, strict=True)
    return source.defining(
        AXES=len(axes),
        WALKED_SIZES=sizes,
        OTHER_STRIDES=strides,
        INDEX="uint" if sum(size * stride for size, stride in axes) < 2**32 else "ulong",
        RUNS_CONTIGUOUS=_runs_contiguous(traits, axes),
    )


def _launch(
    traits: Traits,
    source: Source,
    weight_partials: Scratch | Operand | None,
    weights: Share,
    bias_partials: Scratch | None,
    bias: Share,
) -> Launch:
    arguments: tuple[Argument, ...] = (weight_partials, weights.packed(), bias_partials, bias.packed())
    groups = weights.groups + bias.groups
    return Launch(source, "finish", (groups,), (_group_size(traits),), (*arguments, Operand.EPILOGUES))
