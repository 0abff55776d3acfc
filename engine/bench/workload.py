"""Random inputs on a device, on which plans are timed and their results checked."""

from functools import cache, partial
from math import prod, sqrt

import numpy as np

from gradw.engine.dtypes import Array, Floats, narrow, norm
from gradw.engine.errors import InputError, MismatchError
from gradw.engine.optimizers.table import Rule
from gradw.kernels.plan import Plan, Scratch, ceil_div
from gradw.kernels.problem import FLOAT_BYTES, DType, Problem
from gradw.kernels.runtime import execute, spot_check, timing
from gradw.kernels.runtime.device import Buffer, Device
from gradw.kernels.runtime.epilogues import Epilogue, FusedUpdate, Overwritten, ParameterBuffers, Sum

ROTATED_BYTES = 128 << 20
"""Input sets take turns, and together exceed a last-level cache."""
MOST_SETS = 64
X_PERIOD, DY_PERIOD = 1_000_003, 999_983
"""Tensors repeat a block of random values, as drawing them all is slow. The periods are prime."""


@cache
def random_block(period: int, dtype: DType) -> Array:
    return narrow(np.random.default_rng(period).standard_normal(period, np.float32), dtype)


def set_count(problem: Problem) -> int:
    return min(ceil_div(ROTATED_BYTES, problem.input_bytes), MOST_SETS)


def check_fits(problem: Problem, device: Device) -> None:
    sizes = (
        prod(problem.x_shape) * problem.x.item_bytes,
        prod(problem.dy_shape) * problem.dy.item_bytes,
        problem.weight_count * FLOAT_BYTES,
    )
    # Kernels may want as much again for a packed copy or partial sums.
    if max(sizes) > device.traits.max_buffer_bytes or 2 * sum(sizes) > device.traits.memory_bytes:
        raise InputError(f"{sum(sizes) / 1e9:.3g} GB of tensors do not fit {device.name}; try fewer samples")


class Workload:
    """Every result is checked at a sample of its elements, and for elements that were never written."""

    def __init__(self, device: Device, problem: Problem, compares_results: bool = False) -> None:
        """With `compares_results`, a weight gradient must also agree in whole with the first that passed."""
        self.device = device
        self.problem = problem
        self._compares_results = compares_results
        self._first_result: Floats | None = None
        self._sets = [self._random_set()]
        self._sets += [
            (device.duplicate(x), device.duplicate(dy)) for x, dy in self._sets * (set_count(problem) - 1)
        ]
        self._weight_spots, self._bias_spots = spot_check.sample(device, problem, *self._sets[0])

    def time_gradient(self, plan: Plan, rounds: int = timing.ROUNDS) -> tuple[float, Floats]:
        """Seconds for a run into a sum, and the weight gradient that the last run left."""
        weights, bias = (self._poisoned(n) for n in (self.problem.weight_count, self.problem.bias_count))
        seconds = self._seconds(plan, weights, bias, rounds)
        gradient = weights.read()
        self._check_weights(plan, gradient)
        return seconds, gradient

    def time_step(self, plan: Plan, rounds: int = timing.ROUNDS) -> float:
        """Seconds for a run into SGD with momentum, of a plan that takes the bias gradient too."""
        counts = (self.problem.weight_count, self.problem.groups * self.problem.out_channels)
        # Momentum costs the same whatever its factor, and a factor of zero leaves the gradient to be checked.
        rule, momenta = Rule("sgd", lr=1e-3).on_device(), [self.device.zeros(count) for count in counts]
        parameters = [
            ParameterBuffers(self.device.zeros(count), slot0=momentum)
            for count, momentum in zip(counts, momenta, strict=True)
        ]
        weights, bias = (FusedUpdate(self.device, rule, each, each) for each in parameters)
        seconds = self._seconds(plan, weights, bias, rounds)
        weight_gradient, bias_gradient = map(self.device.download, momenta, counts)
        self._check_weights(plan, weight_gradient)
        self._check(plan, bias_gradient, self._bias_spots)
        return seconds

    def _seconds(self, plan: Plan, weights: Epilogue, bias: Epilogue, rounds: int) -> float:
        # An earlier plan's partial sums could stand in for some that this one fails to write.
        for argument in (argument for launch in plan.launches for argument in launch.arguments):
            if isinstance(argument, Scratch):
                self.device.poison(self.device.scratch(argument))
        bound = execute.BoundPlan(self.device, plan, weights.rule)
        runs = [partial(bound.run, x, dy, (weights, bias)) for x, dy in self._sets]
        return timing.median_seconds(self.device, runs, rounds)

    def _check_weights(self, plan: Plan, result: Floats) -> None:
        self._check(plan, result, self._weight_spots)
        if self._first_result is not None:
            self._judge(plan, result - self._first_result, self._first_result, erring_sides=2)
        elif self._compares_results:
            self._first_result = result

    def _check(self, plan: Plan, result: Floats, spots: spot_check.Spots) -> None:
        if not np.isfinite(result).all():
            raise MismatchError(f"{plan.kernel} ({plan.settings}) left values that are not finite")
        self._judge(plan, result[spots.indices] - spots.values, spots.values)

    def _judge(self, plan: Plan, errors: Array, truth: Array, erring_sides: int = 1) -> None:
        # A few sums may cancel by chance, so their expected size is the least that the error is measured by.
        error = norm(errors) / max(norm(truth), sqrt(truth.size * self.problem.terms))
        if not error <= erring_sides * self.problem.error_bound:
            raise MismatchError(f"{plan.kernel} ({plan.settings}) is wrong by {error:.1e} of the gradient")

    def _poisoned(self, count: int) -> Sum:
        epilogue = Overwritten(self.device, max(count, 1))
        self.device.poison(epilogue.values)
        return epilogue

    def _random_set(self) -> tuple[Buffer, Buffer]:
        problem = self.problem
        return (
            self.device.repeated(random_block(X_PERIOD, problem.x.dtype), prod(problem.x_shape)),
            self.device.repeated(random_block(DY_PERIOD, problem.dy.dtype), prod(problem.dy_shape)),
        )
