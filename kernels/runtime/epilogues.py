"""The host's side of `epilogue.h`: a gradient goes into a running sum, or straight into an optimizer."""

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gradw.kernels.coefficients import MAX_SLOTS, Coefficients, DeviceRule
from gradw.kernels.norms import Norms
from gradw.kernels.problem import FLOAT_BYTES
from gradw.kernels.records import ByValue
from gradw.kernels.runtime.device import Buffer, Cleared, Device, KernelArgument
from gradw.kernels.runtime.squares import STATISTICS_FLOATS, norms_of

Floats = NDArray[np.float32]


@lru_cache(maxsize=256)
def _scaling(factor: float) -> ByValue:
    return Coefficients(scale=factor).packed()


_NO_ARRAYS = (None,) * (1 + MAX_SLOTS)
NO_EPILOGUE: tuple[KernelArgument, ...] = (*_NO_ARRAYS, *_NO_ARRAYS, None, _scaling(1.0))


class Sum:
    """A gradient that slices add to. The sum is compensated, so their number costs no accuracy."""

    rule = "sum"

    def __init__(self, device: Device, count: int, start: Floats | None = None) -> None:
        self.device = device
        self.count = count
        self._buffer = device.pooled(count * FLOAT_BYTES) if start is None else device.copy_of(start)
        self._stored = 0 if start is None else count
        """The elements before this one have had a term. The others hold anything."""
        self.lost: Buffer | None = None
        """What rounding has taken from the sum. There is none until an element's second term."""

    @property
    def values(self) -> Buffer:
        if self._stored < self.count:
            self.device.clear(self._buffer, self.count - self._stored, self._stored)
            self._stored = self.count
        return self._buffer

    def begin_term(self) -> None:
        self.begin_range(0, self.count)

    def begin_range(self, start: int, count: int) -> Buffer:
        """A first term is simply stored, which saves two reads and a write. `lost` then stays `None`."""
        if start == self._stored:
            self._stored += count
            return self._buffer
        if self.lost is None:
            self.lost = self.device.zeros(self.count)
        return self.values

    def arguments(self, factor: float, work_items: int) -> tuple[KernelArgument, ...]:
        return (*_NO_ARRAYS, self.values, self.lost, None, None, None, _scaling(factor))

    def read(self) -> Floats:
        return self.device.download(self.values, self.count)


class Overwritten(Sum):
    """A result that every run replaces, as a step's only slice does."""

    def begin_term(self) -> None:
        self._stored = self.count


class ParameterBuffers(NamedTuple):
    """A parameter and its optimizer state. The slots are in the order of the rule in `optimizers.h`."""

    values: Buffer
    master: Buffer | None = None
    slot0: Buffer | None = None
    slot1: Buffer | None = None
    slot2: Buffer | None = None


class FusedUpdate:
    """Updates a float32 parameter as its gradient is finished, so the gradient is never stored.

    It gives the same bits as a `Sum` followed by `Updater.update`.
    """

    def __init__(
        self, device: Device, rule: DeviceRule, old: ParameterBuffers, new: ParameterBuffers
    ) -> None:
        """The two may be the same. An old slot that is `None` starts as zeros."""
        self.device = device
        self.rule = rule.name
        self.values = new.values
        self._coefficients = rule.coefficients
        self._buffers = (
            *(old.values, old.slot0, old.slot1, old.slot2),
            *(new.values, new.slot0, new.slot1, new.slot2),
        )
        self._statistics: list[Cleared] = []

    def begin_term(self) -> None:
        self._statistics.clear()

    def arguments(self, factor: float, work_items: int) -> tuple[KernelArgument, ...]:
        statistics = self.device.cleared_memory.take(STATISTICS_FLOATS * work_items)
        self._statistics.append(statistics)
        coefficients = self._coefficients
        if factor != 1:
            coefficients = replace(coefficients, scale=coefficients.scale * factor)
        return (*self._buffers, statistics.buffer, coefficients.packed())

    def read_norms(self) -> Norms:
        shares = [self.device.download(buffer, count) for buffer, count, _ in self._statistics]
        return norms_of(np.concatenate(shares), starts=[0])[0]


Epilogue = Sum | FusedUpdate
