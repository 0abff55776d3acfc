"""Seeded random problems, of every geometry, type and layout, small enough to emulate."""

from math import prod

import numpy as np

from gradw.kernels.problem import Problem, Tensor

DTYPES = ("float32", "float16", "bfloat16")
HALF = ("float16", "float16")
CHANNELS_FIRST, CHANNELS_LAST = (0, 1, 2, 3, 4), (0, 2, 3, 4, 1)
ORDERS = {"first": CHANNELS_FIRST, "last": CHANNELS_LAST}
OIHW, OHWI, HWIO = (0, 1, 2, 3, 4, 5), (0, 1, 3, 4, 5, 2), (3, 4, 5, 2, 0, 1)
MOST_FLOPS = 3e7


def strides_for(shape, order, gap=0):
    """`order` lists the axes from the outermost. `gap` leaves unused elements after each innermost run."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step = step * shape[axis] + gap
        gap = 0
    return tuple(strides)


def extent(shape, strides):
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def make_problem(
    samples,
    channels,
    x_size=(1, 1, 1),
    dy_size=(1, 1, 1),
    *,
    kernel=(1, 1, 1),
    dtypes=("float32", "float32"),
    order=CHANNELS_FIRST,
    weight_order=OIHW,
    gap=0,
    **settings,
):
    """`channels` are the groups, and the inputs and outputs of each."""
    groups, inputs, outputs = channels
    x, dy = (
        Tensor(dtype, size, strides_for((samples, groups * width, *size), order, gap))
        for dtype, width, size in zip(dtypes, (inputs, outputs), (x_size, dy_size), strict=True)
    )
    weight_strides = strides_for((groups, outputs, inputs, *kernel), weight_order)
    return Problem(samples, groups, inputs, outputs, x, dy, weight_strides, kernel, **settings)


def usual_layers(dtype, order):
    """One sample of a 3x3 layer: dense, on an image, in narrow groups, and depthwise."""
    size, window = (1, 16, 16), {"kernel": (1, 3, 3), "offset": (0, -1, -1), "bias": "dy"}
    return [
        make_problem(1, channels, size, size, dtypes=(dtype, dtype), order=ORDERS[order], **window)
        for channels in ((1, 64, 64), (1, 3, 32), (8, 8, 8), (64, 1, 1))
    ]


def random_problems(seed):
    random = np.random.default_rng(seed)
    while True:
        problem = _random_problem(random)
        if problem.flops <= MOST_FLOPS and problem.input_bytes <= 1 << 21:
            yield problem


def _random_problem(random):
    def pick(*choices):
        return choices[random.integers(len(choices))]

    def between(least, most):
        return int(random.integers(least, most + 1))

    def shuffled(count):
        return tuple(map(int, random.permutation(count)))

    narrow = pick(2, 4, 8, 16, 24, 32)
    channels = pick(
        (1, between(1, 80), between(1, 150)),
        (1, 8 * between(1, 20), 8 * between(1, 20)),
        (1, 64 * between(1, 3), 64 * between(1, 3)),
        (1, between(1, 4), pick(between(1, 40), 32, 64, 96)),
        (between(2, 4), between(1, 20), between(1, 20)),
        (between(2, 3), 8 * between(1, 8), 8 * between(1, 8)),
        (pick(between(2, 9), 8, 16), narrow, narrow),
        (pick(between(1, 70), 8 * between(1, 20)), 1, pick(1, 1, 2, 3)),
    )

    def usual_axis(taps, step):
        size = pick(between(taps, 20), 7, 8, 14, 16)
        return size, (size + taps // 2 * 2 - taps) // step + 1, taps, step, 1, -(taps // 2)

    def any_axis():
        """Windows may start anywhere, and stop short of the end of x or run past it."""
        taps, step, gap = pick(1, 2, 3, 3, 4, 5), pick(1, 1, 2, 3), pick(1, 1, 2, 3)
        span, outputs = (taps - 1) * gap + 1, between(1, 12)
        offset = between(-span, 2)
        size = max(1, offset + (outputs - 1) * step + span + between(-span, 2))
        return size, outputs, taps, step, gap, offset

    rank, usual, window = pick(0, 1, 2, 2, 2, 2, 3), pick(True, False), (pick(1, 3, 3, 5, 7), pick(1, 1, 2))
    axes = [(1, 1, 1, 1, 1, 0)] * (3 - rank) + [
        usual_axis(*window) if usual else any_axis() for _ in range(rank)
    ]
    x_size, dy_size, kernel, stride, dilation, offset = zip(*axes, strict=True)
    dtype = pick(*DTYPES)
    return make_problem(
        between(1, max(3, 300 // prod(dy_size))),
        channels,
        x_size,
        dy_size,
        kernel=kernel,
        dtypes=(dtype, pick(dtype, dtype, dtype, pick(*DTYPES))),
        order=pick(CHANNELS_FIRST, CHANNELS_FIRST, CHANNELS_LAST, CHANNELS_LAST, shuffled(5)),
        weight_order=pick(OIHW, OHWI, HWIO, shuffled(6)),
        gap=pick(*[0] * 10, 1, 8),
        stride=stride,
        dilation=dilation,
        offset=offset,
        bias=pick(None, "dy", "dy", "dy", "x"),
        math=pick("float32", "float32", "bf16x3", "tf32"),
    )
