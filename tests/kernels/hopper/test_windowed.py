"""Each way in which `windowed` copies, gathers and stores. Few of the families' random problems suit it.

Emulating is slow, so without a Hopper GPU only the first cases run, unless GRADW_TEST_FULL is set.
"""

from dataclasses import replace
from itertools import islice
from unittest.mock import patch

import numpy as np
import pytest

from gradw.kernels.hopper import windowed
from gradw.kernels.hopper.tiling import SHARED_BYTES
from gradw.kernels.plan import Declined
from gradw.kernels.runtime.device import FEWEST_COUNTERS
from tests.cli.files.processes import FULL
from tests.kernels import harness
from tests.kernels.nvidia_compiler import H100
from tests.kernels.problems import CHANNELS_LAST, HALF, HWIO, OHWI, OIHW, make_problem

EMULATED_CASES = 3


def layer(samples, channels, x_size, dy_size=None, kernel=(1, 3, 3), **settings):
    settings = {"dtypes": HALF, "offset": tuple(-(taps // 2) for taps in kernel), "bias": "dy"} | settings
    return make_problem(samples, channels, x_size, dy_size or x_size, kernel=kernel, **settings)


CASES = {
    "narrow blocks": (layer(2, (1, 20, 40), (1, 10, 40), (1, 5, 20), stride=(1, 2, 2)), "step 20x5"),
    "wide and narrow boxes": (layer(2, (2, 9, 36), (1, 12, 20), weight_order=HWIO), "step 20x4, split 1"),
    "depth": (layer(1, (1, 7, 24), (3, 8, 8), kernel=(3, 3, 3)), "split 1"),
    "stream-K": (layer(4, (1, 70, 33), (1, 8, 8)), "split 1, stream-K"),
    "stream-K with splits": (layer(9, (1, 40, 8), (1, 8, 8)), "split 2, stream-K"),
    "copied dy": (layer(3, (2, 20, 70), (1, 14, 14)), "step 14x14"),
    "copied dy, in pairs": (layer(3, (1, 20, 300), (1, 15, 10)), "step 10x8"),
    "lines that end within a slice": (layer(2, (1, 16, 16), (1, 6, 24)), "step 24x3"),
    "parts of lines": (layer(1, (1, 9, 16), (1, 3, 152)), "step 80x1"),
    "copied parts of lines": (layer(1, (1, 9, 16), (1, 3, 150)), "step 80x1"),
    "gaps between lines": (layer(2, (1, 9, 16), (1, 3, 56), gap=8), "step 56x1"),
    "hwio with splits": (layer(8, (1, 10, 35), (1, 8, 16), weight_order=HWIO), "split 4"),
    "the widest tile": (layer(2, (1, 15, 256), (1, 8, 8)), "2 of 64x256"),
    "three warpgroups": (layer(2, (1, 21, 320), (1, 8, 8)), "3 of 64x160"),
    "dilated": (layer(2, (1, 16, 16), (1, 12, 16), dilation=(1, 3, 5), offset=(0, -3, -5)), "step 16x4"),
    "patches": (
        layer(2, (1, 3, 48), (1, 56, 56), (1, 7, 8), (1, 8, 7), stride=(1, 8, 7), offset=(0, 0, 0)),
        "64x",
    ),
    "bfloat16": (layer(2, (1, 6, 16), (1, 8, 8), kernel=(1, 5, 5), dtypes=("bfloat16",) * 2), "64x"),
}


def every_plan(problem, traits):
    with patch.multiple(windowed, PLANS_OFFERED=1000, STEPS_TRIED=1000):
        return harness.plans_of("windowed", problem, traits)


def random_layers(seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    def axis(outputs):
        taps, step, gap = pick(1, 2, 3, 3, 4, 5, 7), pick(1, 1, 2, 3), pick(1, 1, 1, 2)
        offset = pick(-(taps // 2) * gap, 0, int(random.integers(-9, 4)))
        size = max(1, offset + (outputs - 1) * step + (taps - 1) * gap + 1 + pick(0, offset, 3))
        return size + -size % pick(2, 4, 8), outputs, taps, step, gap, offset

    while True:
        depth = pick((1, 1, 1, 1, 1, 0), (1, 1, 1, 1, 1, 0), (4, 2, 2, 2, 1, -1), (3, 3, 3, 1, 2, -2))
        width = 2 * int(random.integers(2, pick(12, 30, 150)))
        axes = depth, axis(int(random.integers(2, 4 + 400 // width))), axis(width)
        x_size, dy_size, kernel, stride, dilation, offset = zip(*axes, strict=True)
        channels = pick(1, 1, 2), int(random.integers(2, 40)), int(random.integers(1, pick(40, 340)))
        yield layer(
            *(pick(1, 2, 5), channels, x_size, dy_size, kernel),
            **{"stride": stride, "dilation": dilation, "offset": offset},
            **{
                "weight_order": pick(OIHW, HWIO),
                "gap": pick(0, 0, 0, 0, 2, 8),
                "bias": pick(None, "dy", "x"),
            },
        )


@pytest.fixture
def device():
    return harness.device_for("windowed") or pytest.skip("no device here can run windowed")


@pytest.mark.parametrize("name", CASES)
def test_small_integers_are_exact(device, name):
    problem, settings = CASES[name]
    plans = every_plan(problem, replace(device.traits, compute_units=4))
    plan = next(plan for plan in plans if settings in plan.settings)
    if device.overrides and list(CASES).index(name) >= EMULATED_CASES and not FULL:
        pytest.skip("slow to emulate")
    harness.assert_exact(device, plan, problem)


@pytest.mark.parametrize("seed", range(8 * harness.SCALE))
def test_any_plan_for_a_random_layer_is_exact(seed):
    device, random = harness.real_device_for("windowed"), np.random.default_rng(seed)
    traits = replace(
        device.traits, compute_units=min((3, 5, 11, 1000)[seed % 4], device.traits.compute_units)
    )
    offers = ((problem, plans) for problem in random_layers(seed) if (plans := every_plan(problem, traits)))
    for problem, plans in islice(offers, 4):
        harness.assert_exact(device, plans[random.integers(len(plans))], problem)
    assert not device.download(device.counters(FEWEST_COUNTERS), FEWEST_COUNTERS).any()


def test_plans_fit_shared_memory():
    plans = [
        plan
        for problem in islice(random_layers(0), 40)
        for plan in harness.plans_of("windowed", problem, H100)
    ]
    assert plans
    assert all(int(dict(plan.launches[0].source.defines)["SHARED_BYTES"]) <= SHARED_BYTES for plan in plans)


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (layer(8, (1, 64, 64), (1, 16, 16), dtypes=("float16", "bfloat16")), "same 16-bit type"),
        (layer(8, (1, 64, 64), (1, 16, 16), order=CHANNELS_LAST), "channels first"),
        (layer(8, (1, 64, 64), (1, 16, 15)), "even widths"),
        (layer(8, (1, 64, 64), (1, 16, 16), weight_order=OHWI), "taps or outputs are innermost"),
        (layer(8, (1, 64, 64), (1, 1, 256), kernel=(1, 1, 3)), "needs images"),
        (layer(8, (1, 64, 64), (1, 4, 4)), "too small"),
    ],
)
def test_what_it_cannot_read_or_write_is_declined(problem, reason):
    with pytest.raises(Declined, match=reason):
        windowed.plans(problem, H100)
