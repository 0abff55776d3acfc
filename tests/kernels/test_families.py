"""The promises that every family in the selector's list keeps, on problems that it accepts."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from gradw.engine.optimizers.table import Rule
from gradw.kernels.plan import ceil_div
from gradw.kernels.runtime.epilogues import FusedUpdate, ParameterBuffers, Sum
from gradw.kernels.runtime.update import Piece, Updater
from gradw.kernels.selector import FAMILIES
from tests.cli.files.processes import FULL
from tests.kernels import harness
from tests.kernels.problems import DTYPES, extent, random_problems

PROGRAMS_PER_SEED = 5
"""Building is what costs time, so a family that builds few programs meets more problems."""
LONGEST_SUMS = {"direct": 1 << 14, "cpu_small": 1 << 14, "gpu_small": 1 << 12}
"""Of the families that take only small work."""

pytestmark = pytest.mark.parametrize("family", FAMILIES)
seeds = pytest.mark.parametrize("seed", range(harness.SCALE))


@pytest.fixture
def device(family):
    return harness.device_for(family) or pytest.skip(f"no device here can run {family}")


def cases(family, device, seed):
    """Problems with the plan that the selector would take, or in turn one that only tuning would."""
    random, built = np.random.default_rng(seed), set()
    for number, problem in enumerate(islice(harness.accepted(family, device.traits, seed), 60)):
        plans = sorted(FAMILIES[family](problem, device.traits), key=lambda plan: plan.seconds)
        plan = plans[random.integers(len(plans)) if number % 2 else 0]
        needed = {launch.source for launch in plan.launches}
        most = 2 if family == "thin" and device.overrides and not FULL else PROGRAMS_PER_SEED
        if len(built) < most or needed <= built:
            built |= needed
            yield problem, plan


def lengthened(seed, terms):
    """Those random problems that can simply be given more samples, with enough for this many terms."""
    for problem in islice(random_problems(seed), 600):
        tensors = ((problem.x, problem.x_shape), (problem.dy, problem.dy_shape))
        whole = all(tensor.strides[0] >= extent(shape[1:], tensor.strides[1:]) for tensor, shape in tensors)
        if whole and first_tap_mostly_meets_x(problem):
            yield replace(problem, samples=ceil_div(terms, problem.dy.pixels))


def first_tap_mostly_meets_x(problem):
    axes = zip(problem.offset, problem.stride, problem.dy.size, problem.x.size, strict=True)
    shares = [
        np.isin(start + step * np.arange(count), range(size)).mean() for start, step, count, size in axes
    ]
    return np.prod(shares) > 0.5


@seeds
def test_random_problems(family, device, seed):
    random = np.random.default_rng(seed)
    for problem, plan in cases(family, device, seed):
        harness.assert_exact(device, plan, problem, seed)
        harness.assert_accurate(device, plan, problem, random.standard_normal, zero_mean=True)
        harness.assert_keeps_infinity(device, plan, problem, seed)


@pytest.mark.slow
@seeds
@pytest.mark.parametrize("dtype", DTYPES if FULL else DTYPES[:2])
def test_long_sums_do_not_drift(family, device, dtype, seed):
    # With one compute unit there is no reason to split, so the family's own blocking is all that protects it.
    traits = replace(device.traits, compute_units=1)
    problems = sorted(
        lengthened(seed, terms=LONGEST_SUMS.get(family, 1 << 14 if device.overrides else 1 << 19)),
        key=lambda p: (p.x.dtype != dtype, p.math == "tf32", p.bias != "dy", p.flops + 100 * p.input_bytes),
    )
    accepted = list(islice((problem for problem in problems if harness.plans_of(family, problem, traits)), 8))
    # Emulation also pays for a tile's padding, which the estimate counts and the flops do not.
    options = [(harness.best_plan(family, problem, traits), problem) for problem in accepted]
    plan, problem = min(options, key=lambda option: (option[1].x.dtype != dtype, option[0].seconds))
    for draw in harness.same_sign_draws(seed):
        harness.assert_accurate(device, plan, problem, draw, twice=False)


@pytest.mark.slow
@seeds
@pytest.mark.parametrize(
    ("rule", "slots"),
    [
        (Rule("sgd", 0.1, weight_decay=0.01, momentum=0.9), 1),
        (Rule("adamw", 0.01, step=3, weight_decay=0.1), 2),
    ],
    ids=["sgd", "adamw"],
)
@pytest.mark.parametrize("in_place", [False, True])
def test_a_fused_update_has_the_bits_of_a_separate_one(family, device, rule, slots, in_place, seed):
    if device.overrides and rule.name == "sgd" and not FULL:
        pytest.skip("emulating is slow, and AdamW uses more of the epilogue")
    random = np.random.default_rng(seed)
    problem, plan = next(cases(family, device, seed))
    x, dy = harness.inputs(problem, random.standard_normal)
    starts = [random.random(count, np.float32) for count in harness.counts(problem)]
    rule = rule.on_device(grad_scale=0.3)

    def filled(values):
        return ParameterBuffers(device.copy_of(values), None, *(device.copy_of(values) for _ in range(slots)))

    def bits(parameter, count):
        return [device.download(buffer, count).tobytes() for buffer in parameter if buffer is not None]

    olds = [filled(start) for start in starts]
    news = olds if in_place else [filled(np.full_like(start, np.nan)) for start in starts]
    epilogues = [FusedUpdate(device, rule, old, new) for old, new in zip(olds, news, strict=True)]
    harness.run_into(device, plan, x, dy, epilogues)
    sums = harness.run_into(device, plan, x, dy, [Sum(device, start.size) for start in starts])
    for start, total, epilogue, old, new in zip(starts, sums, epilogues, olds, news, strict=True):
        updater, expected = Updater(device, {"w": start.size}, rule.name), filled(start)
        statistics = updater.new_statistics()
        updater.update(Piece(start.size), rule, total.values, None, expected, expected, statistics)
        assert bits(new, start.size) == bits(expected, start.size)
        assert in_place or set(bits(old, start.size)) == {start.tobytes()}
        norms = updater.read_norms(statistics)["w"]
        assert norms.values_are_finite
        assert epilogue.read_norms() == pytest.approx(norms, rel=1e-5)
