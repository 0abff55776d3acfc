"""What a kernel family answers a problem with: launches, their arguments and an estimate of their time."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from math import prod
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from gradw.kernels.coefficients import Coefficients
from gradw.kernels.records import ByValue, Record, typedefs

LAUNCH_SECONDS = 1.9e-6
"""What one more launch costs, for the families' estimates."""


class Declined(Exception):
    """A family cannot serve this problem on this device. The message is the reason."""


@dataclass(frozen=True)
class Source:
    """A `.cl` file, by its path in this package, and the macros that specialise it."""

    file: str
    defines: tuple[tuple[str, str], ...] = ()
    typedefs: tuple[str, ...] = ()
    """As text, so that a remembered plan needs none of the modules that made it."""

    def declaring(self, *records: type[Record]) -> Self:
        """Puts their typedefs before the file's text."""
        return replace(self, typedefs=tuple(dict.fromkeys(self.typedefs + typedefs(records))))

    def defining(self, **macros: int | str | tuple[int | str, ...]) -> Self:
        """A tuple becomes a comma-separated list, and a truth value 0 or 1."""

        def spelled(value: int | str | tuple[int | str, ...]) -> str:
            if isinstance(value, tuple):
                return ",".join(map(spelled, value))
            return value if isinstance(value, str) else str(int(value))

        return replace(self, defines=self.defines + tuple((k, spelled(v)) for k, v in macros.items()))


class Operand(Enum):
    """Arguments that the caller supplies."""

    X = auto()
    DY = auto()
    EPILOGUES = auto()
    """Stands for the `EPILOGUES` parameters of `epilogue.h`, and defines `RULE` in the source."""


@dataclass(frozen=True)
class Scratch:
    """A buffer that lives for one run of a plan. Arguments with one name are one buffer."""

    name: str
    nbytes: int


@dataclass(frozen=True)
class Counters:
    """32-bit words that the launch finds at zero, and must leave so."""

    count: int


@dataclass(frozen=True)
class Local:
    """Local memory for each work-group, whose size need not be compiled in."""

    nbytes: int


Argument = Operand | Scratch | Counters | Local | ByValue | np.generic | bytes | None
"""`bytes` is a record too large to pass by value. The kernel gets a pointer to a copy."""


@dataclass(frozen=True)
class Launch:
    source: Source
    name: str
    groups: tuple[int, ...]
    """Work-groups along each axis."""
    group_size: tuple[int, ...]
    arguments: tuple[Argument, ...]

    @cached_property
    def work_items(self) -> int:
        return prod(self.groups) * prod(self.group_size)

    def source_for(self, rule: str) -> Source:
        """The source when the gradient goes to epilogues that follow `rule`."""
        has_epilogues = any(argument is Operand.EPILOGUES for argument in self.arguments)
        return (
            self.source.defining(RULE=rule.upper()).declaring(Coefficients) if has_epilogues else self.source
        )


@dataclass(frozen=True)
class Plan:
    """Launches that deliver every weight's and bias's gradient to its epilogue exactly once."""

    kernel: str
    """The family's name."""
    settings: str
    """What tells this plan from the family's others for the problem, such as `128x64 split 4`."""
    launches: tuple[Launch, ...]
    seconds: float
    """The cost model's estimate; the selector takes the lowest."""
    cost_model: Callable[[Any], float] | None = field(default=None, compare=False, repr=False)
    """The estimate as a function of the family's `Costs`, for fitting those."""

    def sources(self, rule: str) -> list[Source]:
        """All that must be built to run it into epilogues that follow `rule`."""
        return [launch.source_for(rule) for launch in self.launches]


def struct(values: tuple[object, ...], layout: DTypeLike) -> np.void:
    """An argument that a kernel takes as a struct, by value."""
    return np.void(np.array(values, layout).tobytes())


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
