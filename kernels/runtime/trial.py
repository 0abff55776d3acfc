"""The first run of a plan's programs on a device and driver: on data of its own, checked against float64.

The gradients are zero but for a few hundred terms, which keeps the reference cheap however long the sum is.
"""

from math import sqrt
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from gradw.kernels.coefficients import Coefficients, DeviceRule
from gradw.kernels.plan import Plan
from gradw.kernels.problem import FLOAT_BYTES, DType, Problem, Tensor
from gradw.kernels.runtime import cache, execute
from gradw.kernels.runtime.device import Buffer, Device
from gradw.kernels.runtime.epilogues import Epilogue, FusedUpdate, ParameterBuffers, Sum
from gradw.kernels.runtime.update import Piece, Updater
from gradw.kernels.sources import source_text

TERMS, WEIGHTS, BIASES = 256, 64, 4
"""The terms that are not zero, and the elements that are checked."""
PERIOD = 10_007
"""The tensors repeat a block of random values. It is prime, so that no stride meets it."""
LEAST_TOLERANCE = 1e-4
"""The trial looks for a miscompiled program, and must never fail a right one."""
EPSILON = 2.0**40
"""So large that an adaptive optimizer's first step is the gradient over it."""
WIDEST_LOAD = 16
"""Neighbouring channels that a kernel may read at once."""
PASSED = b"passed"

Array = NDArray[Any]


class Sample(NamedTuple):
    """Some elements of a gradient."""

    indices: Array
    values: Array
    terms: int


def failure(device: Device, problem: Problem, plan: Plan, rule: str) -> str | None:
    """What is wrong with the plan's result, now or when its programs were first tried.

    A launch that fails raises the driver's error, and is not remembered: its cause may pass.
    """
    texts = [source_text(source, device.overrides) for source in plan.sources(rule)]
    key = ("trial", device.traits.compiler, plan.kernel, _form(problem), *texts)
    if cache.load(*key) == PASSED:
        return None
    # A failure counts against this plan alone, since others may share a program that is not to blame.
    own_key = (*key, str(problem), repr(plan.launches))
    if remembered := cache.load(*own_key):
        return remembered.decode()
    found = _run(device, problem, plan, rule)
    if found:
        cache.store(found.encode(), *own_key)
    else:
        cache.store(PASSED, *key)
    return found


def _form(problem: Problem) -> str:
    """A program that takes shapes as arguments reads each form of tensor by other code."""
    tensors = (problem.x, problem.in_channels), (problem.dy, problem.out_channels)
    return repr(
        [(each.dtype, each.strides[1] == 1 and channels >= WIDEST_LOAD) for each, channels in tensors]
    )


def _run(device: Device, problem: Problem, plan: Plan, rule: str) -> str | None:
    x, dy, samples = _inputs(problem)
    epilogues = [
        _epilogue(device, rule, count) for count in (problem.weight_count, problem.bias_count) if count
    ]
    buffers = device.upload(x), device.upload(dy)
    execute.run(device, plan, *buffers, epilogues)
    for epilogue, sample in zip(epilogues, samples, strict=True):
        unit, *expected = _delivered(device, rule, np.append(1, sample.values))
        errors = (_elements(device, epilogue.values, sample.indices).astype(np.float64) - expected) / unit
        error = np.linalg.norm(errors) / sqrt(errors.size * sample.terms)
        if not error <= max(2 * problem.error_bound, LEAST_TOLERANCE):
            return f"its first result on this device and driver was wrong by {error:.1e} of the gradient"
    return None


def _inputs(problem: Problem) -> tuple[Array, Array, list[Sample]]:
    """x and dy as stored, and samples of the weight gradient and of any bias gradient."""
    random = np.random.default_rng(0)
    block = random.standard_normal(PERIOD, np.float32)
    x = np.resize(_stored(block, problem.x.dtype), _extent(problem.x_shape, problem.x))
    gradients = np.resize(
        _stored(block[::-1], problem.dy.dtype), (min(TERMS, problem.terms), problem.dy_shape[1])
    )
    dy = np.zeros(_extent(problem.dy_shape, problem.dy), gradients.dtype)
    terms = _chosen(random, problem.terms, TERMS)
    sample, *pixel = np.unravel_index(terms, (problem.samples, *problem.dy.size))
    _viewed(dy, problem.dy_shape, problem.dy)[sample, :, pixel[0], pixel[1], pixel[2]] = gradients
    x_view = _viewed(x, problem.x_shape, problem.x)

    spots = np.unravel_index(_chosen(random, problem.weight_count, WEIGHTS), problem.weight_shape)
    group, out, channel, *tap = (axis[:, None] for axis in spots)
    places = [
        problem.offset[axis] + pixel[axis] * problem.stride[axis] + tap[axis] * problem.dilation[axis]
        for axis in range(3)
    ]
    inside = np.all(
        [(at >= 0) & (at < size) for at, size in zip(places, problem.x.size, strict=True)], axis=0
    )
    inputs = x_view[sample, group * problem.in_channels + channel, *(at * inside for at in places)]
    factors = _doubles(gradients.T[(group * problem.out_channels + out)[:, 0]], problem.dy.dtype)
    sums = (_doubles(inputs, problem.x.dtype) * inside * factors).sum(axis=1)
    samples = [Sample(np.transpose(spots) @ problem.weight_strides, sums, terms.size)]

    if problem.bias:
        summed, dtype = (x_view, problem.x.dtype) if problem.bias == "x" else (gradients, problem.dy.dtype)
        channels = _chosen(random, problem.bias_count, BIASES)
        totals = np.array([_doubles(summed[:, channel], dtype).sum() for channel in channels])
        # A block that repeats has a mean, so its sum may grow as fast as its length.
        samples.append(Sample(channels, totals, max(summed[:, 0].size, int(np.max(totals**2)))))
    return x, dy, samples


def _chosen(random: "np.random.Generator", count: int, most: int) -> Array:
    """Distinct indices, with the first and the last."""
    if count <= most:
        return np.arange(count)
    return np.concatenate([[0, count - 1], 1 + random.choice(count - 2, most - 2, replace=False)])


def _stored(values: Array, dtype: DType) -> Array:
    return (values.view(np.uint32) >> 16).astype(np.uint16) if dtype == "bfloat16" else values.astype(dtype)


def _doubles(stored: Array, dtype: DType) -> Array:
    return ((stored.astype(np.uint32) << 16).view(np.float32) if dtype == "bfloat16" else stored).astype(
        float
    )


def _extent(shape: tuple[int, ...], tensor: Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, tensor.strides, strict=True))


def _viewed(flat: Array, shape: tuple[int, ...], tensor: Tensor) -> Array:
    return as_strided(flat, shape, [stride * flat.itemsize for stride in tensor.strides])


def _epilogue(device: Device, rule: str, count: int) -> Epilogue:
    if rule == Sum.rule:
        return Sum(device, count)
    parameter = ParameterBuffers(device.zeros(count))
    return FusedUpdate(device, _device_rule(rule), parameter, parameter)


def _delivered(device: Device, rule: str, gradients: Array) -> Array:
    """What an epilogue should leave for these gradients. For an optimizer, its separate update says."""
    if rule == Sum.rule:
        return gradients
    count = gradients.size
    updater, parameter = Updater(device, {"sample": count}, rule), ParameterBuffers(device.zeros(count))
    held = device.copy_of(gradients.astype(np.float32))
    updater.update(
        Piece(count), _device_rule(rule), held, None, parameter, parameter, updater.new_statistics()
    )
    return device.download(parameter.values, count)


def _device_rule(rule: str) -> DeviceRule:
    return DeviceRule(rule, Coefficients(rate=1, square_decay=0, square_gain=0, epsilon=EPSILON))


def _elements(device: Device, buffer: Buffer, indices: Array) -> Array:
    found = np.empty((indices.size, 1), np.float32)
    for element, index in zip(found, indices, strict=True):
        cl.enqueue_copy(device.queue, element, buffer, src_offset=int(index) * FLOAT_BYTES)
    return found[:, 0]
