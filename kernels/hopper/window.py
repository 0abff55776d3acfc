"""A step of `windowed.cl`, and how shared memory holds the activations that it meets."""

from functools import cached_property
from math import gcd

import numpy as np
from numpy.typing import NDArray

from gradw.kernels.hopper.strides import TMA_ALIGNMENT
from gradw.kernels.plan import ceil_div
from gradw.kernels.problem import Problem, Tensor

ITEM_BYTES = 2
WIDEST_VECTOR = TMA_ALIGNMENT // ITEM_BYTES
SLICE_TERMS = 16
BANKS = 32
BANK_PERIOD = BANKS * 4 // ITEM_BYTES
"""The elements after which the banks of shared memory repeat."""
STEP_TERMS = range(48, 257)
MOST_PADDING = 1.2
"""A step's terms with their padding, over those of the step that pads least."""


def vector_of(tensor: Tensor, line_step: int = 1) -> int:
    """The most elements in one copy, if copies start at every so many lines."""
    sample, channel, depth, line, _ = tensor.strides
    return gcd(
        WIDEST_VECTOR,
        sample,
        channel,
        depth * (tensor.size[0] > 1),
        line * line_step * (tensor.size[1] > line_step),
    )


class Window:
    """For steps of `height` whole lines, or of a part of one line. Pitches count elements."""

    def __init__(self, problem: Problem, width: int, height: int) -> None:
        self.problem, self.width, self.height = problem, width, height
        depth, out_height, out_width = problem.dy.size
        self.sample_steps = depth * ceil_div(out_height, height) * ceil_div(out_width, width)
        self.slices = ceil_div(width * height, SLICE_TERMS)
        self.x_vector, self.dy_vector = vector_of(problem.x), vector_of(problem.dy, height)
        # The TMA fills a slice with zeros only at the end of a line, or of a plane.
        ends_in_zeros = width * height % SLICE_TERMS == 0 or height in (1, out_height)
        self.dy_by_tma = self.dy_vector == WIDEST_VECTOR and ends_in_zeros

        (_, top, left), (_, in_height, in_width) = problem.offset, problem.x.size
        self.lead = left % self.x_vector
        """The elements before the first tap, since copies start on whole vectors."""
        self.lines = _reach(problem, 1, height)
        self.vectors = ceil_div(self.lead + _reach(problem, 2, width), self.x_vector)
        self.copied_lines, self.copied_vectors = range(self.lines), range(self.vectors)
        if height == out_height:
            self.copied_lines = _inside(self.lines, top, in_height)
        if width == out_width:
            self.copied_vectors = _inside(
                self.vectors, left // self.x_vector, ceil_div(in_width, self.x_vector)
            )

    @property
    def line_pitch(self) -> int:
        return self._best_layout[0]

    @property
    def bank_conflicts(self) -> float:
        """The mean number of turns that shared memory takes over one of a warp's loads."""
        return self._best_layout[1]

    @property
    def plane_pitch(self) -> int:
        """Lines of taps are then evenly spaced in the banks, from one plane to the next too."""
        least = self.lines * self.line_pitch
        spaced = self.problem.kernel[1] * self.problem.dilation[1] * self.line_pitch
        return least + (spaced - least) % BANK_PERIOD

    @property
    def least_plane_pitch(self) -> int:
        return self.lines * self.vectors * self.x_vector

    @cached_property
    def _best_layout(self) -> tuple[int, float]:
        """A warp loads eight neighbouring taps at every second of eight pixels."""
        (_, down, across), (_, line_gap, tap_gap) = self.problem.stride, self.problem.dilation
        kernel_width = self.problem.kernel[2]
        pitches = self.vectors * self.x_vector + np.arange(0, BANK_PERIOD, self.x_vector)
        pitch, first_tap, first_pixel, tap, pixel = np.ix_(
            pitches,
            np.arange(min(kernel_width, 8)),
            np.arange(0, SLICE_TERMS * self.slices, 8),
            np.arange(8),
            np.arange(0, 8, 2),
        )
        tap_line, tap_column = np.divmod(first_tap + tap, kernel_width)
        line, column = np.divmod(first_pixel + pixel, self.width)
        start = (tap_line * line_gap + line * down) * pitch + self.lead
        elements = start + tap_column * tap_gap + column * across
        conflicts = _turns(elements.reshape(-1, 32)).reshape(len(pitches), -1).mean(axis=1)
        # A few conflicts cost less than a much larger window.
        best = int(np.argmin(conflicts + 0.05 * pitches / pitches[0]))
        return int(pitches[best]), float(conflicts[best])


def windows(problem: Problem) -> list[Window]:
    """Those that pad the sum little."""
    _, out_height, out_width = problem.dy.size
    most_lines = out_height if problem.dy.strides[3] == out_width else 1
    shapes = [(out_width, lines) for lines in range(1, min(most_lines, STEP_TERMS[-1] // out_width) + 1)]
    shapes += [(width, 1) for width in STEP_TERMS[::SLICE_TERMS] if width < out_width]
    options = [Window(problem, *shape) for shape in shapes if shape[0] * shape[1] in STEP_TERMS]
    options = [each for each in options if each.copied_lines and each.copied_vectors]
    least = min((each.sample_steps * each.slices for each in options), default=0)
    return [each for each in options if each.sample_steps * each.slices <= MOST_PADDING * least]


def _turns(loads: NDArray[np.int_]) -> NDArray[np.int_]:
    """For each row of elements, the most different words that it needs from one bank."""
    words = np.sort(loads * ITEM_BYTES // 4)
    banks = np.arange(len(words))[:, None] * BANKS + words % BANKS
    is_new = np.diff(words, prepend=-1) != 0
    turns: NDArray[np.int_] = (
        np.bincount(banks[is_new], minlength=len(words) * BANKS).reshape(-1, BANKS).max(axis=1)
    )
    return turns


def _reach(problem: Problem, axis: int, outputs: int) -> int:
    return (outputs - 1) * problem.stride[axis] + (problem.kernel[axis] - 1) * problem.dilation[axis] + 1


def _inside(count: int, start: int, size: int) -> range:
    """Of so many places from `start` on, those that an axis of this size has."""
    return range(max(0, -start), min(count, size - start))
