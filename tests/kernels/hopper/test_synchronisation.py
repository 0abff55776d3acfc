"""What the twin cannot show of Hopper's kernel: that its roles and work-groups wait for one another.

The scratch buffers start as NaN, so a box loaded before it is packed, or a partial sum read before it is
stored, spoils the result. Each problem takes the packers many rounds, and the consumers little time.
"""

from dataclasses import replace

import numpy as np
import pytest

from gradw.kernels.hopper import wgmma
from gradw.kernels.runtime.device import FEWEST_COUNTERS
from tests.kernels import harness
from tests.kernels.problems import CHANNELS_LAST, HALF, HWIO, make_problem

PROBLEMS = {
    "images": make_problem(40, (1, 24, 8), (1, 33, 33), (1, 33, 33), kernel=(1, 3, 3), offset=(0, -1, -1)),
    "one volume": make_problem(
        1, (1, 16, 8), (40, 40, 40), (18, 20, 40), kernel=(3, 2, 1), stride=(2, 2, 1), dilation=(3, 2, 1)
    ),
    "one tall image": make_problem(
        1, (2, 12, 4), (1, 900, 64), (1, 300, 64), kernel=(1, 2, 1), stride=(1, 3, 1), dilation=(1, 90, 1)
    ),
    "rows": make_problem(30_001, (1, 58, 20), dtypes=HALF, order=CHANNELS_LAST, weight_order=HWIO),
    "only dy packed": make_problem(30_001, (1, 8, 75), dtypes=HALF, order=CHANNELS_LAST),
}


@pytest.fixture
def device():
    device = harness.native("gpu")
    if device is None or device.traits.nvidia_generation != 90:
        pytest.skip("needs a Hopper GPU")
    return device


@pytest.mark.parametrize("seed", range(4 * harness.SCALE))
def test_stream_k_is_exact_wherever_its_cuts_fall(device, seed):
    traits = replace(device.traits, compute_units=(3, 5, 7, 11)[seed % 4])
    plans = (
        (wgmma.plan(problem, traits, streamed[seed % len(streamed)]), problem)
        for problem in harness.accepted("wgmma", traits, seed)
        if (streamed := [each for each in wgmma.ranked_schedules(problem, traits) if each.tasks.surplus])
    )
    for _ in range(3):
        harness.assert_exact(device, *next(plans))


@pytest.mark.parametrize("units", [5, None], ids=["five SMs", "all"])
@pytest.mark.parametrize("name", PROBLEMS)
def test_no_part_runs_ahead(device, name, units):
    problem = replace(PROBLEMS[name], bias="dy")
    if units is None:  # More work-groups pack more in a round.
        problem = replace(problem, samples=8 * problem.samples)
    traits = replace(device.traits, compute_units=units or device.traits.compute_units)
    x, dy = harness.inputs(problem, harness.small_integers(np.random.default_rng(0)))
    truths = harness.expected(problem, x, dy)
    streamed = [each for each in wgmma.ranked_schedules(problem, traits) if each.tasks.surplus][:1]
    for plan in (
        *wgmma.plans(problem, traits)[::4],
        *(wgmma.plan(problem, traits, each) for each in streamed),
    ):
        for result, truth in zip(harness.computed(device, plan, problem, x, dy), truths, strict=True):
            np.testing.assert_array_equal(result, truth, err_msg=plan.settings)
    assert not device.download(device.counters(FEWEST_COUNTERS), FEWEST_COUNTERS).any(), (
        "the next launch needs zeros"
    )
