"""Launches `update.cl`: norms, clipping and the optimizer's update, with no wait for the device."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import accumulate
from typing import Annotated

import numpy as np

from gradw.kernels.coefficients import MAX_SLOTS, Coefficients, DeviceRule
from gradw.kernels.norms import Norms
from gradw.kernels.plan import Source, ceil_div
from gradw.kernels.problem import FLOAT_BYTES, DType
from gradw.kernels.records import Int, Long, Record
from gradw.kernels.runtime import driver
from gradw.kernels.runtime.device import Buffer, Device, KernelArgument
from gradw.kernels.runtime.epilogues import ParameterBuffers, Sum
from gradw.kernels.runtime.squares import STATISTICS_FLOATS, norms_of
from gradw.kernels.traits import Traits

CPU_BLOCK, GPU_BLOCK = 2**15, 2**12
"""The elements that a work-group takes. A piece of a parameter starts at a multiple of both."""
_TYPE_CODES: dict[DType, int] = {"float32": 1, "float16": 2, "bfloat16": 3}
"""Those of `tensor.h`."""


@dataclass(frozen=True)
class Piece(Record):
    """Consecutive elements of one parameter, and where its arrays start in their buffers."""

    count: Long
    gradient: Long = 0
    """In elements. The other offsets are in bytes, and multiples of 16."""
    first_block: Long = 0
    values: Long = 0
    master: Long = 0
    slots: Annotated[tuple[Long, ...], MAX_SLOTS] = (0,) * MAX_SLOTS
    recorded: Long = 0
    deltas: Long = 0
    type: Int = _TYPE_CODES["float32"]


def type_code(dtype: DType) -> int:
    return _TYPE_CODES[dtype]


class Updater:
    """The passes of one rule over a fixed set of parameters. It can serve any number of steps."""

    def __init__(self, device: Device, sizes: Mapping[str, int], rule: str = "sgd") -> None:
        self._device = device
        self._kernel = cache(
            lambda name: device.shared_kernel(source(device.traits, rule, is_update=name == "update"), name)
        )
        self._block, self._group_size = _block(device.traits), (_group_size(device.traits),)
        *starts, self._blocks = accumulate((ceil_div(n, self._block) for n in sizes.values()), initial=0)
        self._first_blocks = dict(zip(sizes, starts, strict=True))

    def first_block(self, parameter: str, start: int = 0) -> int:
        """For the `Piece` that starts at this element."""
        return self._first_blocks[parameter] + start // self._block

    def new_statistics(self) -> Buffer:
        """For one step. Every piece must be measured or updated before they are used."""
        return self._device.pooled(self._blocks * STATISTICS_FLOATS * FLOAT_BYTES)

    def measure(
        self, piece: Piece, gradient: Buffer, scale: float, statistics: Buffer, recorded: Buffer | None = None
    ) -> None:
        self._launch(
            "measure", piece.count, _packed(piece), np.float32(scale), gradient, recorded, statistics
        )

    def clip_factor(self, statistics: Buffer, limit: float, epsilon: float) -> Buffer:
        """Once every parameter is measured."""
        factor = self._device.pooled(FLOAT_BYTES)
        scalars = np.int64(self._blocks), np.float32(limit), np.float32(epsilon)
        self._launch("clip_factor", 1, statistics, *scalars, factor)
        return factor

    def update(
        self,
        piece: Piece,
        rule: DeviceRule,
        gradient: Buffer,
        clip_factor: Buffer | None,
        old: ParameterBuffers,
        new: ParameterBuffers,
        statistics: Buffer,
        recorded: Buffer | None = None,
        deltas: Buffer | None = None,
    ) -> None:
        """`recorded` gets the scaled gradient, and `deltas` the change before it is rounded."""
        records = _packed(piece), rule.coefficients.packed()
        self._launch(
            "update", piece.count, *records, gradient, clip_factor, *old, *new, recorded, deltas, statistics
        )

    def add(self, total: Sum, start: int, count: int, given: Buffer, dtype: DType, factor: float) -> None:
        """Adds `factor` times a gradient that is given, from the element `start` of the sum on."""
        sums = total.begin_range(start, count)
        piece = Piece(count, gradient=start, type=_TYPE_CODES[dtype])
        self._launch("accumulate", count, _packed(piece), np.float32(factor), given, sums, total.lost)

    def read_norms(self, statistics: Buffer) -> dict[str, Norms]:
        """Waits for the device. A parameter that no pass has reached gets any values."""
        blocks = self._device.download(statistics, self._blocks * STATISTICS_FLOATS)
        return dict(zip(self._first_blocks, norms_of(blocks, list(self._first_blocks.values())), strict=True))

    def _launch(self, name: str, count: int, *arguments: KernelArgument) -> None:
        kernel = self._kernel(name)
        driver.set_arguments(kernel, enumerate(arguments))
        driver.launch(self._device.queue, kernel, (ceil_div(count, self._block),), self._group_size)


def source(traits: Traits, rule: str, is_update: bool = True) -> Source:
    """Of the update, or of the other passes. A CPU builds them apart, since a plain step needs no others."""
    if traits.is_cpu and not is_update:
        rule = Sum.rule
    shared = Source("common/update.cl").declaring(Piece, Coefficients)
    shared = shared.defining(RULE=rule.upper(), BLOCK=_block(traits), GROUP_SIZE=_group_size(traits))
    if traits.is_cpu:
        return shared.defining(EPILOGUE_WIDTH=8, WITH_UPDATE=is_update, WITH_OTHER_PASSES=not is_update)
    return shared.defining(EPILOGUE_WIDTH=4, EPILOGUE_ALIGNED=1, WITH_UPDATE=1, WITH_OTHER_PASSES=1)


def _block(traits: Traits) -> int:
    return CPU_BLOCK if traits.is_cpu else GPU_BLOCK


def _group_size(traits: Traits) -> int:
    return 1 if traits.is_cpu else 1 << min(traits.max_group_size, 256).bit_length() - 1


_packed = lru_cache(maxsize=4096)(Piece.packed)
