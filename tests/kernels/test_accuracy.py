"""The default arithmetic is as accurate as float32, in every family, on data that could show otherwise.

A family that takes only 16-bit tensors gets bfloat16, which has the same range, and is held to their bound.
"""

from dataclasses import replace

import numpy as np
import pytest

from gradw.kernels.plan import ceil_div
from gradw.kernels.problem import ERROR_BOUNDS
from gradw.kernels.selector import FAMILIES
from tests.kernels import harness
from tests.kernels.problems import make_problem, usual_layers

LARGEST = {"float32": float(np.finfo(np.float32).max), "bfloat16": float.fromhex("0x1.FEp127")}
SMALL_LAYERS = [make_problem(1, (1, 32, 16), bias="dy")]


@pytest.fixture(scope="module", params=FAMILIES)
def case(request):
    """A device, a long sum and a plan. One compute unit leaves a family no reason to split the sum."""
    family = request.param
    device = harness.real_device_for(family)
    traits = replace(device.traits, compute_units=1)
    is_slow = device.overrides or family in ("direct", "cpu_small", "gpu_small")
    layers = [*SMALL_LAYERS, *reversed(usual_layers("float32", "first")), *usual_layers("float32", "last")]
    layers += usual_layers("bfloat16", "first")
    for layer in layers:
        problem = replace(layer, samples=ceil_div(1 << 12 if is_slow else 1 << 16, layer.terms))
        if harness.plans_of(family, problem, traits):
            return device, problem, harness.best_plan(family, problem, traits)
    pytest.fail(f"{family} takes none of the layers")


def errors(case, draw_x, draw_dy):
    """Of the weight gradient and the bias gradient, as shares of the true ones."""
    device, problem, plan = case
    draws = iter((draw_x, draw_dy))
    x, dy = harness.inputs(problem, lambda shape: next(draws)(shape))
    pairs = zip(harness.computed(device, plan, problem, x, dy), harness.expected(problem, x, dy), strict=True)
    return [np.linalg.norm(result - truth) / np.linalg.norm(truth) for result, truth in pairs]


@pytest.mark.parametrize(("x_scale", "dy_scale"), [(1, 1), (1e33, 1e-2), (1e-30, 1e30), (1e-18, 1e-16)])
def test_zero_mean_data_of_any_size(case, x_scale, dy_scale):
    normal = np.random.default_rng(0).standard_normal
    found = errors(case, lambda shape: x_scale * normal(shape), lambda shape: dy_scale * normal(shape))
    assert all(error <= case[1].error_bound for error in found), found


def test_data_of_one_sign(case):
    uniform = np.random.default_rng(0).random
    found = errors(case, uniform, uniform)
    bound = 2 * ERROR_BOUNDS["float32"] if case[1].x.dtype == "float32" else case[1].error_bound
    assert all(error <= bound for error in found), found


def test_the_largest_finite_values_stay_finite(case):
    if case[2].kernel == "cpu_winograd":
        pytest.skip("its transforms add inputs before multiplying")
    random, largest = np.random.default_rng(0), LARGEST[case[1].x.dtype]
    found = errors(
        case,
        lambda shape: random.choice([-largest, largest], shape),
        lambda shape: 1e-6 * random.random(shape),
    )
    assert all(error <= 2 * ERROR_BOUNDS["float32"] for error in found), found


def test_data_that_cancels(case):
    """Activations of mean 100 meet centred gradients, so products are 100 times the size of what they leave.

    cuBLAS errs by 5.2e-5 on such sums of 4,096 terms, and the promise is three times that.
    """
    normal = np.random.default_rng(0).standard_normal

    def centred(shape):
        values = normal(shape)
        return values - values.mean(axis=(0, 2, 3, 4), keepdims=True)

    weights_error, _ = errors(case, lambda shape: 100 + normal(shape), centred)
    assert weights_error <= 3 * 5.2e-5
