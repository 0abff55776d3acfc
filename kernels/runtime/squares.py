"""The host's side of `squares.h`."""

from math import isfinite

import numpy as np
from numpy.typing import NDArray

from gradw.kernels.norms import Norms

STATISTICS_FLOATS = 8
_SQUARE_SCALES = np.array([2.0**-180, 1.0, 2.0**168])
"""Undo the scaling of the small, medium and large squares."""


def norms_of(statistics: NDArray[np.float32], starts: list[int]) -> list[Norms]:
    """Of each run of `Statistics`, from one start to the next."""
    with np.errstate(all="ignore"):
        totals = np.add.reduceat(statistics.reshape(-1, 2, STATISTICS_FLOATS // 2), starts, dtype=np.float64)
        norms = np.sqrt((totals[..., :-1] * _SQUARE_SCALES).sum(axis=-1))
    return [
        Norms(gradient, delta, isfinite(values), isfinite(state))
        for (gradient, delta), (values, state) in zip(norms.tolist(), totals[..., -1].tolist(), strict=True)
    ]
