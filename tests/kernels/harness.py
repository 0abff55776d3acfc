"""Runs any family's plans, on a device of its kind or else emulated on the CPU, and judges the results.

GRADW_TEST_SCALE multiplies the number of random problems.
"""

import os
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyopencl as cl
import pytest
from numpy.lib.stride_tricks import as_strided

from gradw.engine.dtypes import narrow, widen
from gradw.engine.referee import reference
from gradw.kernels.plan import Declined, Scratch
from gradw.kernels.problem import ERROR_BOUNDS
from gradw.kernels.runtime import discovery, execute
from gradw.kernels.runtime.device import Device
from gradw.kernels.runtime.epilogues import Sum
from gradw.kernels.selector import FAMILIES
from tests.kernels.nvidia_compiler import H100
from tests.kernels.problems import extent, random_problems, usual_layers

SCALE = int(os.environ.get("GRADW_TEST_SCALE", "1"))
TWINS = Path(__file__).parent / "twins"
GPU_FAMILIES = [name for name in FAMILIES if not name.startswith("cpu")]
TAIL = 256
"""NaNs after each input, which a read past its end would bring into the result."""
SMALL_CACHE_BYTES = 256 << 10
"""PoCL's local memory is the processor's second-level cache, and a kernel that takes more crashes."""
MOST_NOTES, NOTE_BYTES = 24000, 24
"""Each work-group's list of `Copy` in twins/hopper/pipeline.h."""


@cache
def native(kind):
    """The "gpu", the "cpu" or with "auto" the better of them; or None."""
    device = discovery.choose(kind).device
    return device and Device(device)


@cache
def emulated(generation):
    """The CPU, passing for a small GPU: NVIDIA's of that generation, or with 0 another maker's."""
    # PoCL 7 crashes as it compiles some of the kernels that are written for GPUs.
    if native("cpu") is None or "PoCL 7." in native("cpu").handle.platform.version:
        return None
    device = Device(native("cpu").handle, overrides=TWINS)
    # Nothing that a cost model reads comes from the host, so that every machine tests the same plans.
    device.traits = replace(
        H100, compute_units=4, max_buffer_bytes=device.traits.max_buffer_bytes, nvidia_generation=generation
    )
    return device


def as_kind(kind):
    """The "cpu", or a "gpu" even if it must be emulated."""
    device = native(kind) or (emulated(0) if kind == "gpu" else None)
    return device or pytest.skip(f"no OpenCL driver here can stand for a {kind}")


def plans_of(family, problem, traits):
    try:
        return FAMILIES[family](problem, traits)
    except Declined:
        return []


def accepted(family, traits, seed):
    """Random problems that the family takes."""
    return (problem for problem in islice(random_problems(seed), 3000) if plans_of(family, problem, traits))


@cache
def device_for(family):
    """None for a family that nothing here can run, such as a CPU's where there is only a GPU."""
    problems = list(islice(random_problems(0), 300))
    for device in (native("gpu"), native("cpu"), emulated(0), emulated(80), emulated(90)):
        if device and any(plans_of(family, problem, device.traits) for problem in problems):
            return device
    assert emulated(0) is None, f"{family} accepts none of the random problems"
    return None


def real_device_for(family):
    """Skips the test where the family must be emulated, unless GRADW_TEST_FULL is set."""
    device = device_for(family) or pytest.skip(f"no device here can run {family}")
    if device.overrides and not os.environ.get("GRADW_TEST_FULL"):
        pytest.skip(f"emulating {family} is slow")
    return device


def best_plan(family, problem, traits):
    return min(FAMILIES[family](problem, traits), key=lambda plan: plan.seconds)


def favourite_case(family, traits, dtype, order, samples_of, layers=usual_layers):
    """The usual layer on which the family expects its highest rate, and its plan for it."""
    problems = [replace(layer, samples=samples_of(layer)) for layer in layers(dtype, order)]
    cases = [(problem, plan) for problem in problems for plan in plans_of(family, problem, traits)]
    if not cases:
        pytest.skip(f"{family} takes no such layer")
    return min(cases, key=lambda case: case[1].seconds / case[0].flops)


def inputs(problem, draw):
    """x and dy as stored. `draw(shape)` gives the values, and whatever is no element is NaN."""
    stored = []
    for tensor, shape in ((problem.x, problem.x_shape), (problem.dy, problem.dy_shape)):
        flat = np.full(extent(shape, tensor.strides) + TAIL, np.nan, np.float32)
        as_strided(flat, shape, [stride * flat.itemsize for stride in tensor.strides])[...] = draw(shape)
        stored.append(narrow(flat, tensor.dtype))
    return stored


def small_integers(random):
    """Every order of summation gives the same, exact result."""
    return lambda shape: random.integers(-3, 4, shape)


def same_sign_draws(seed):
    """Their rounding errors add up. The last value loses the most when split into two bfloat16 pieces."""
    return np.random.default_rng(seed).random, lambda shape: 1.1, lambda shape: 1 + 2**-8 - 2**-17 - 2**-23


def expected(problem, x, dy, transform=np.asarray):
    """The float64 weight gradient and, if the problem has one, bias gradient."""
    values = transform(widen(x, problem.x.dtype)), transform(widen(dy, problem.dy.dtype))
    gradients = (reference.weight_gradient, reference.bias_gradient)[: 1 + bool(problem.bias)]
    with np.errstate(invalid="ignore"):
        return [gradient(problem, *values) for gradient in gradients]


@contextmanager
def poisoned_allocations(device):
    """New buffers hold NaN, in place of whatever was there."""

    def poisoning(allocate):
        def allocate_and_poison(nbytes):
            buffer = allocate(nbytes)
            cl.enqueue_fill_buffer(device.queue, buffer, np.uint8(0xFF), 0, nbytes)
            return buffer

        return allocate_and_poison

    with patch.multiple(device, allocate=poisoning(device.allocate), pooled=poisoning(device.pooled)):
        yield


def poison(device, buffer):
    cl.enqueue_fill_buffer(device.queue, buffer, np.uint8(0xFF), 0, buffer.size)


def counts(problem):
    return [count for count in (problem.weight_count, problem.bias_count) if count]


def for_twin(launch):
    """The twins of Hopper's kernels take three launches, with the consumer threads alone."""
    if not launch.source.file.startswith("hopper/"):
        return [launch]
    threads = int(dict(launch.source.defines)["CONSUMER_THREADS"])
    parts = {"preparing": threads, "multiplying": threads, "reducing": 1}
    notes = Scratch("notes", launch.groups[0] * MOST_NOTES * NOTE_BYTES)
    source = launch.source.defining(MOST_NOTES=MOST_NOTES)
    twin = replace(launch, source=source, arguments=(*launch.arguments, notes))
    return [replace(twin, name=name, group_size=(size,)) for name, size in parts.items()]


def assert_fits_local_memory(device, plan, rule):
    for launch in plan.launches:
        kernel = device.shared_kernel(launch.source_for(rule), launch.name)
        used = kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, device.handle)
        assert used <= SMALL_CACHE_BYTES, f"{launch.name} takes {used} bytes of local memory"


def run_into(device, plan, x, dy, epilogues):
    """`x` and `dy` are arrays or buffers."""
    for launch in plan.launches:
        for argument in launch.arguments:
            if isinstance(argument, Scratch):
                poison(device, device.scratch(argument))
    if device.overrides:
        plan = replace(plan, launches=tuple(part for launch in plan.launches for part in for_twin(launch)))
        assert_fits_local_memory(device, plan, epilogues[0].rule)
    buffers = [device.upload(tensor) if isinstance(tensor, np.ndarray) else tensor for tensor in (x, dy)]
    with poisoned_allocations(device):
        execute.run(device, plan, *buffers, epilogues)
        device.queue.finish()
    return epilogues


def computed(device, plan, problem, x, dy):
    """As `expected`, by the plan."""
    sums = [Sum(device, count) for count in counts(problem)]
    return [total.read() for total in run_into(device, plan, x, dy, sums)]


def assert_exact(device, plan, problem, seed=0):
    x, dy = inputs(problem, small_integers(np.random.default_rng(seed)))
    for result, truth in zip(computed(device, plan, problem, x, dy), expected(problem, x, dy), strict=True):
        np.testing.assert_array_equal(result, truth, err_msg=f"{plan.settings} on {problem}")


def assert_accurate(device, plan, problem, draw, zero_mean=False, twice=True):
    """Within the promised bound and, if run `twice`, with the same bits."""
    x, dy = inputs(problem, draw)
    results, truths = computed(device, plan, problem, x, dy), expected(problem, x, dy)
    for result, truth, absolute in zip(results, truths, expected(problem, x, dy, np.abs), strict=True):
        # A handful of sums may all cancel by chance.
        scale = np.linalg.norm(truth if zero_mean and np.count_nonzero(truth) >= 8 else absolute)
        error = np.linalg.norm(result - truth)
        is_typical = zero_mean and np.count_nonzero(truth) >= 64
        bound = problem.error_bound if is_typical else max(problem.error_bound, ERROR_BOUNDS["bf16x3"])
        assert error <= bound * scale, f"{error / scale:.2e}: {plan.settings} on {problem}"
    if twice:
        for first, second in zip(results, computed(device, plan, problem, x, dy), strict=True):
            assert first.tobytes() == second.tobytes(), f"bits vary: {plan.settings} on {problem}"


def assert_keeps_infinity(device, plan, problem, seed=0):
    random = np.random.default_rng(seed)
    for spoilt in (0, 1):
        stored = inputs(problem, random.standard_normal)
        dtype = (problem.x, problem.dy)[spoilt].dtype
        elements = np.flatnonzero(np.isfinite(widen(stored[spoilt], dtype)))
        stored[spoilt][random.choice(elements, 2)] = narrow(np.float32([np.inf, -np.inf]), dtype)
        for result, truth in zip(
            computed(device, plan, problem, *stored), expected(problem, *stored), strict=True
        ):
            assert not np.isfinite(result[~np.isfinite(truth)]).any(), f"{plan.settings} on {problem}"
