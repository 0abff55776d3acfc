"""Each way in which Hopper's kernel brings its operands to the tensor cores, and the accuracy of float32.

Emulating is slow, so without a Hopper GPU only the first cases run, unless GRADW_TEST_FULL is set.
"""

import os
from dataclasses import replace

import numpy as np
import pytest

from gradw.kernels.hopper import wgmma
from tests.kernels import harness
from tests.kernels.problems import CHANNELS_LAST, HALF, HWIO, OHWI, make_problem

LAST = {"order": CHANNELS_LAST, "weight_order": OHWI}
WINDOW = {"kernel": (1, 3, 3), "offset": (0, -1, -1)}
IMAGE, HALVED = (1, 7, 12), (1, 4, 6)
EMULATED_CASES = 3

ROWS = make_problem(300, (1, 100, 72), **LAST)
WIDE_ROWS = make_problem(320, (1, 200, 136), dtypes=HALF, **LAST)
GROUPED_ROWS = make_problem(700, (2, 72, 136), dtypes=HALF, **LAST)
POINTWISE = make_problem(3, (2, 70, 24), IMAGE, IMAGE)
CONVOLUTION = make_problem(7, (1, 20, 68), IMAGE, IMAGE, **WINDOW)
STRIDED = make_problem(15, (2, 12, 8), IMAGE, HALVED, stride=(1, 2, 2), **WINDOW, **LAST)
CASES = {
    "rows": (ROWS, "converted bfloat16 x6, 2x1 of 64x104, step 32x1x1, split 5, stream-K"),
    "a head and more tasks": (GROUPED_ROWS, "unpacked float16, 1x1 of 64x72, step 64x1x1, split 2"),
    "tf32 convolution": (replace(CONVOLUTION, math="tf32"), "packed tf32, 2x1 of 64x152 sharing"),
    "all steps in the head": (GROUPED_ROWS, "unpacked float16, 3x1 of 64x72, step 64x1x1, split 4"),
    "late boxes of dy": (WIDE_ROWS, "unpacked float16, 3x1 of 64x128, step 64x1x1, split 1"),
    "late boxes of x, and more tasks": (
        GROUPED_ROWS,
        "unpacked float16, 1x2 of 64x64, step 64x1x1, split 1",
    ),
    "rows, packed": (ROWS, "packed bfloat16 x6, 1x2"),
    "bf16x3 rows": (replace(ROWS, math="bf16x3"), "converted bfloat16 x3, 1x2"),
    "tf32 rows": (replace(ROWS, math="tf32"), "converted tf32, 2x1 of 64x104"),
    "wide tf32 rows": (make_problem(100, (1, 200, 72), math="tf32", **LAST), "converted tf32, 2x1 of 64x200"),
    "tf32 rows, packed": (make_problem(301, (1, 250, 70), math="tf32"), "packed tf32, 1x2 of 64x128"),
    "few inputs": (make_problem(300, (1, 8, 136), **LAST), "converted bfloat16 x6, 2x1 of 64x8,"),
    "few inputs, 16-bit": (make_problem(300, (1, 24, 136), dtypes=HALF, **LAST), "2x1 of 64x24,"),
    "pointwise": (POINTWISE, "converted bfloat16 x6, 1x1 of 64x72"),
    "tf32 pointwise": (replace(POINTWISE, math="tf32"), "unpacked tf32"),
    "tf32 odd pointwise": (
        make_problem(6, (2, 70, 9), (1, 5, 5), (1, 5, 5), math="tf32"),
        "packed tf32, 1x1 of 64x72",
    ),
    "convolution": (CONVOLUTION, "packed bfloat16 x6, 2x1 of 64x152 sharing"),
    "strided": (STRIDED, "converted bfloat16 x6, 1x1 of 64x144 sharing"),
    "tf32 strided": (replace(STRIDED, math="tf32"), "converted tf32, 1x1 of 64x144 sharing"),
    "tf32 strided, unshared": (replace(STRIDED, math="tf32"), "converted tf32, 1x2 of 64x80,"),
    "tf32 strided, packed": (replace(STRIDED, math="tf32"), "packed tf32, 1x1 of 64x144 sharing"),
    "mixed types": (
        make_problem(90, (1, 40, 30), dtypes=("float16", "float32"), **LAST),
        "packed bfloat16 x5",
    ),
    "summed along rows": (
        make_problem(200, (1, 72, 130), dtypes=HALF, order=(1, 0, 2, 3, 4)),
        "unpacked float16",
    ),
    "early reduction": (
        make_problem(2, (2, 70, 140), IMAGE, IMAGE, dtypes=HALF, **WINDOW),
        "packed float16, 1x2 of 64x192 sharing 3 taps, step 2x12x4, split 1",
    ),
    "stream-K": (WIDE_ROWS, "unpacked float16, 1x1 of 64x128, step 64x1x1, split 1, stream-K"),
    "stream-K with splits": (make_problem(700, (1, 64, 136), **LAST), "split 2, stream-K"),
    "stream-K with early reduction": (
        make_problem(3, (2, 70, 140), IMAGE, IMAGE, dtypes=HALF, **WINDOW),
        "packed float16, 1x2 of 64x192 sharing 3 taps, step 1x16x4, split 1, stream-K",
    ),
    "five taps in two panels": (
        make_problem(2, (1, 72, 40), IMAGE, IMAGE, kernel=(1, 2, 5), offset=(0, 0, -2), dtypes=HALF),
        "packed float16, 1x2 of 64x192 sharing 3 taps",
    ),
    "sequence of even taps": (
        make_problem(
            3, (1, 64, 200), (1, 1, 90), (1, 1, 44), kernel=(1, 1, 4), stride=(1, 1, 2), dtypes=HALF
        ),
        "packed float16, 1x1 of 64x128,",
    ),
    "io weights": (
        make_problem(40, (1, 72, 136), dtypes=HALF, order=CHANNELS_LAST, weight_order=HWIO),
        "split 1",
    ),
    "odd hwio weights": (
        make_problem(9, (2, 10, 35), IMAGE, IMAGE, dtypes=HALF, weight_order=HWIO, **WINDOW),
        "split 2",
    ),
}


@pytest.fixture(params=CASES)
def case(request):
    device = harness.device_for("wgmma") or pytest.skip("no device here can run wgmma")
    is_among_first = list(CASES).index(request.param) < EMULATED_CASES
    if device.overrides and not is_among_first and not os.environ.get("GRADW_TEST_FULL"):
        pytest.skip("slow to emulate")
    problem, settings = CASES[request.param]
    problem, traits = replace(problem, bias="dy"), replace(device.traits, compute_units=4)
    plans = (wgmma.plan(problem, traits, schedule) for schedule in wgmma.ranked_schedules(problem, traits))
    return device, next(plan for plan in plans if f" {settings}" in f" {plan.settings}"), problem


def relative_errors(device, plan, problem, x, dy):
    results, truths = harness.computed(device, plan, problem, x, dy), harness.expected(problem, x, dy)
    return [
        np.linalg.norm(got - truth) / np.linalg.norm(truth)
        for got, truth in zip(results, truths, strict=True)
    ]


def test_small_integers_are_exact(case):
    harness.assert_exact(*case)


@pytest.mark.parametrize(("x_scale", "dy_scale"), [(1, 1), (1e30, 1e-30), (1e-30, 1e32), (1e-15, 1e-15)])
def test_values_of_any_size_are_within_the_bound(case, x_scale, dy_scale):
    device, plan, problem = case
    if x_scale != 1 and problem.x.dtype != "float32":
        pytest.skip("float16 has no such values")
    random, scales = np.random.default_rng(0), iter((x_scale, dy_scale))
    x, dy = harness.inputs(problem, lambda shape: next(scales) * random.standard_normal(shape))
    assert all(error <= problem.error_bound for error in relative_errors(device, plan, problem, x, dy))


def test_an_infinite_activation_keeps_its_sign(case):
    device, plan, problem = case
    if problem.taps > 1 or problem.x.dtype != "float32":
        pytest.skip("there it may also meet a zero that pads a step, or a piece that is zero")
    x, dy = harness.inputs(problem, np.random.default_rng(0).standard_normal)
    x[0] = -np.inf
    result, truth = harness.computed(device, plan, problem, x, dy)[0], harness.expected(problem, x, dy)[0]
    np.testing.assert_array_equal(*(np.where(np.isfinite(each), 0, each) for each in (result, truth)))
