"""One problem stands for all that differ from it only in batch size or sequence length, within a bucket.

A family that takes what it compiles in from the representative builds few programs as those sizes vary.
"""

from dataclasses import replace
from math import gcd, inf, nextafter

from gradw.kernels.plan import Plan, round_up
from gradw.kernels.problem import Problem, Tensor

SHORTEST_SEQUENCE = 256
RUN_BYTES = 16
"""The most that one instruction loads."""


def representative(problem: Problem) -> Problem:
    """It has at least as many samples and pixels, and its rows are aligned no better."""
    problem = replace(problem, samples=bucket(problem.samples, least=1, ratio=4))
    if not is_sequence(problem):
        return problem
    rows = [tensor for tensor in (problem.x, problem.dy) if tensor.strides[4] == 1]
    whole_run = max((RUN_BYTES // tensor.item_bytes for tensor in rows), default=1)
    run = gcd(whole_run, *(tensor.size[2] for tensor in rows))
    excess = 0 if run == whole_run else min(run, 2)
    dy_width = bucket(problem.dy.size[2], SHORTEST_SEQUENCE, ratio=8)
    reach = dy_width * problem.stride[2] + problem.kernel[2] * problem.dilation[2]
    x_width = round_up(reach, RUN_BYTES) if problem.x.size[2] <= reach else bucket(problem.x.size[2], 16, 2)
    if problem.x.size == problem.dy.size:
        x_width = dy_width
    return replace(
        problem, x=_widened(problem.x, x_width + excess), dy=_widened(problem.dy, dy_width + excess)
    )


def keeping_the_first(plans: list[Plan]) -> list[Plan]:
    """Of plans in the representative's order. If another could come first, each size might build its own."""
    least = nextafter(plans[0].seconds, inf)
    return [plans[0], *(replace(plan, seconds=max(plan.seconds, least)) for plan in plans[1:])]


def is_sequence(problem: Problem) -> bool:
    """Whether it has one spatial axis, along which the tensors have no gaps."""
    return all(
        tensor.size[:2] == (1, 1)
        and tensor.size[2] > 1
        and all(stride <= tensor.strides[4] or stride % _row(tensor) == 0 for stride in tensor.strides[:2])
        for tensor in (problem.x, problem.dy)
    )


def bucket(size: int, least: int, ratio: int) -> int:
    """The first of `least` times a power of `ratio` that holds the size."""
    while least < size:
        least *= ratio
    return least


def _row(tensor: Tensor) -> int:
    return tensor.size[2] * tensor.strides[4]


def _widened(tensor: Tensor, width: int) -> Tensor:
    column = tensor.strides[4]
    sample, channel = (
        stride if stride <= column else stride // tensor.size[2] * width for stride in tensor.strides[:2]
    )
    return Tensor(tensor.dtype, (1, 1, width), (sample, channel, width * column, width * column, column))
