"""What both of Hopper's kernels ask of the card and its driver, and how they name its registers."""

from typing import NamedTuple

from gradw.kernels.plan import Declined
from gradw.kernels.problem import Problem
from gradw.kernels.traits import Traits

OLDEST_DRIVER = 555
"""That of CUDA 12.5. Before it, `tensormap.replace` takes strides in units of 16 bytes."""


class Registers(NamedTuple):
    """For each thread."""

    start: int
    producer: int
    consumer: int

    def macros(self) -> dict[str, int]:
        return {f"{role.upper()}_REGISTERS": count for role, count in self._asdict().items()}


def check_hardware(problem: Problem, traits: Traits) -> None:
    if traits.nvidia_generation != 90:
        raise Declined("it needs an NVIDIA Hopper GPU")
    if traits.nvidia_driver < OLDEST_DRIVER:
        raise Declined(
            f"NVIDIA's driver {traits.nvidia_driver} would give its tensor maps wrong strides;"
            f" it needs {OLDEST_DRIVER} or later"
        )
    if (problem.samples + 3) * max(problem.x.pixels, problem.dy.pixels) >= 2**31:
        raise Declined("the TMA counts pixels in 31 bits")


def accumulator_names(columns: int, first: int) -> str:
    """As a string for a `wgmma` statement, which numbers them after its other operands."""
    return '"' + ",".join(f"%{first + index}" for index in range(columns // 2)) + '"'
