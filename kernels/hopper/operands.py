"""The ways to bring activations and gradients into a form that `wgmma` reads."""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from math import gcd

from gradw.kernels.hopper.pack import Packing
from gradw.kernels.hopper.strides import TMA_ALIGNMENT, aligned_to, flattened
from gradw.kernels.plan import Operand, Scratch, ceil_div, round_up
from gradw.kernels.problem import ITEM_BYTES, DType, Problem, Tensor

OVERREAD_BYTES = 4096
"""After a packed tensor. A box of several chunks of quads may reach past the last channel."""


class Layout(IntEnum):
    """Of an operand in shared memory."""

    MN_MAJOR = 0
    """Rows of 64 channels, one for each term. `wgmma` allows this only for 16-bit types."""
    K_MAJOR = 1
    """Rows of terms, one for each channel."""
    K_QUADS = 2
    """As MN_MAJOR, but each element is 16 bytes: four samples of TF32. To `wgmma` that is K-major without a
    swizzle, and yet a tap can start at any pixel."""


@dataclass(frozen=True)
class TmaTensor:
    """What the TMA reads: a tensor as it is stored, or its packed copy."""

    tensor: Tensor
    group_pitch: int
    """Channels from the start of one group to the next."""
    pieces: int = 1
    """Values that add up to one element. In a packed copy, each piece has all groups in turn."""
    packing: Packing | None = None

    def scratch(self, operand: Operand) -> Scratch | None:
        if self.packing is None:
            return None
        return Scratch(f"packed {operand.name}", self.packing.packed_bytes + OVERREAD_BYTES)

    def fills_lines(self, groups: int) -> bool:
        """Whether the rows of a box start on 128-byte cache lines."""
        sample, channel, *pixel = self.tensor.strides
        strides = [sample, channel if channel > 4 else 0, *pixel, self.group_pitch * channel * (groups > 1)]
        return all(stride == 1 or stride * self.tensor.item_bytes % 128 == 0 for stride in strides)


@dataclass(frozen=True)
class Operands:
    problem: Problem
    """The geometry, which may have fewer axes than the one asked for. `x` and `dy` have the strides."""
    x: TmaTensor
    dy: TmaTensor
    layout: Layout
    dtype: DType
    """What `wgmma` multiplies; float32 stands for TF32."""
    stored_samples: int
    converts: bool = False
    """Whether the TMA brings float32, for converting warps to split or transpose in shared memory."""

    def __str__(self) -> str:
        route = "converted" if self.converts else "packed" if self.packs else "unpacked"
        kind = "tf32" if self.dtype == "float32" else self.dtype
        return f"{route} {kind}" + (f" x{self.products}" if self.products > 1 else "")

    @cached_property
    def packs(self) -> bool:
        return bool(self.x.packing or self.dy.packing)

    @property
    def reformats(self) -> bool:
        return self.packs or self.converts

    @property
    def is_plain_product(self) -> bool:
        """Whether both are matrices with a row for each term, which `wgmma` reads as they are stored."""
        has_rows = (
            self.layout is Layout.MN_MAJOR and _is_pointwise(self.problem) and self.problem.x.pixels == 1
        )
        return has_rows and not self.reformats

    @property
    def packs_quads(self) -> bool:
        return self.packs and self.layout is Layout.K_QUADS

    def box_channels(self, source: TmaTensor) -> int:
        """The TMA is slow to fill a row with zeros, and a swizzled row keeps its length in a narrow box."""
        is_swizzled = self.layout is Layout.MN_MAJOR and not self.converts
        return min(64, round_up(source.group_pitch, 8)) if is_swizzled else 64

    @cached_property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @cached_property
    def planes(self) -> int:
        return max(self.x.pieces, self.dy.pieces)

    @cached_property
    def products(self) -> int:
        """The pairs of pieces that are multiplied: all but those smaller than the last piece."""
        return sum(i + j < self.planes for i in range(self.x.pieces) for j in range(self.dy.pieces))

    @cached_property
    def input_bytes(self) -> int:
        return self.problem.input_bytes

    @cached_property
    def packed_bytes(self) -> int:
        return sum(each.packing.packed_bytes for each in (self.x, self.dy) if each.packing)

    @cached_property
    def lines_filled(self) -> tuple[bool, bool]:
        return self.x.fills_lines(self.problem.groups), self.dy.fills_lines(self.problem.groups)


def operand_options(problem: Problem) -> list[Operands]:
    problem = _with_contiguous_samples_as_pixels(without_unread_pixels(problem))
    both_float32 = problem.x.dtype == problem.dy.dtype == "float32"
    tf32 = both_float32 and problem.allows_tf32
    along_pixels = _along_pixels(problem)
    if along_pixels and (tf32 or problem.x.dtype != "float32"):
        return [along_pixels]

    options = [_packed_where_needed(problem)]
    if tf32:
        options.append(_packed_quads(problem))
    if both_float32 and (stored := along_pixels or _along_channels(problem)):
        options.append(_converted(stored))
    return [_pixels_as_samples(option) for option in options]


def _is_pointwise(problem: Problem) -> bool:
    return problem.taps == 1 and problem.offset == (0, 0, 0) and problem.x.size == problem.dy.size


def without_unread_pixels(problem: Problem) -> Problem:
    """A one-tap axis skips input through the tensor's stride, and the input ends with the last window."""
    size, strides, stride = list(problem.x.size), list(problem.x.strides), list(problem.stride)
    for axis in range(3):
        last_window = problem.offset[axis] + (problem.dy.size[axis] - 1) * stride[axis]
        reach = last_window + (problem.kernel[axis] - 1) * problem.dilation[axis] + 1
        size[axis] = max(1, min(size[axis], reach))
        if problem.kernel[axis] == 1 and problem.offset[axis] == 0:
            size[axis] = ceil_div(size[axis], stride[axis])
            strides[2 + axis] *= stride[axis]
            stride[axis] = 1
    x = Tensor(problem.x.dtype, tuple(size), tuple(strides))  # type: ignore[arg-type]
    return replace(problem, x=x, stride=(stride[0], stride[1], stride[2]))


def _with_contiguous_samples_as_pixels(problem: Problem) -> Problem:
    """A product of two matrices that are both summed along their rows is one image, channels first."""
    tensors = (problem.x, problem.dy)
    if not _is_pointwise(problem) or any(each.pixels > 1 or each.strides[0] != 1 for each in tensors):
        return problem
    x, dy = (Tensor(each.dtype, (1, 1, problem.samples), (0, each.strides[1], 0, 0, 1)) for each in tensors)
    return replace(problem, samples=1, x=x, dy=dy)


def _as_stored(problem: Problem, layout: Layout) -> Operands:
    x, dy = TmaTensor(problem.x, problem.in_channels), TmaTensor(problem.dy, problem.out_channels)
    return Operands(problem, x, dy, layout, problem.x.dtype, problem.samples)


def _along_pixels(problem: Problem) -> Operands | None:
    """The TMA can read a channels-first layer with one tap, if its channels start on 16 bytes."""
    flat = replace(problem, x=flattened(problem.x), dy=flattened(problem.dy))
    if not _is_pointwise(flat) or problem.x.dtype != problem.dy.dtype:
        return None
    for tensor, shape in ((flat.x, flat.x_shape), (flat.dy, flat.dy_shape)):
        contiguous = tensor.size[2] == tensor.pixels >= 32 and tensor.strides[4] == 1
        if not contiguous or aligned_to(tensor, shape, except_axis=4) * tensor.item_bytes < TMA_ALIGNMENT:
            return None
    return _as_stored(flat, Layout.K_MAJOR)


def _along_channels(problem: Problem) -> Operands | None:
    readable = _has_aligned_channels(problem, Operand.X) and _has_aligned_channels(problem, Operand.DY)
    return _as_stored(problem, Layout.MN_MAJOR) if readable else None


def _has_aligned_channels(problem: Problem, operand: Operand) -> bool:
    """Whether the tensor is channels-last, with every group of every pixel starting on 16 bytes."""
    tensor, shape = (problem.x, problem.x_shape) if operand is Operand.X else (problem.dy, problem.dy_shape)
    group_start = shape[1] // problem.groups if problem.groups > 1 else 0
    items = gcd(aligned_to(tensor, shape, except_axis=1), group_start)
    return tensor.strides[1] == 1 and items * tensor.item_bytes == TMA_ALIGNMENT


def _pieces(problem: Problem, stored: DType, multiplied: DType) -> int:
    if stored == multiplied:
        return 1
    return 3 if stored == problem.arithmetic == "float32" else 2


def _converted(stored: Operands) -> Operands:
    if stored.problem.allows_tf32:
        return replace(stored, layout=Layout.K_QUADS, converts=True)
    pieces = _pieces(stored.problem, "float32", "bfloat16")
    x, dy = (replace(each, pieces=pieces) for each in (stored.x, stored.dy))
    return replace(stored, x=x, dy=dy, dtype="bfloat16", converts=True)


def _packed_where_needed(problem: Problem) -> Operands:
    dtype: DType = "float16" if problem.x.dtype == problem.dy.dtype == "float16" else "bfloat16"

    def readable(operand: Operand, tensor: Tensor, channels: int) -> TmaTensor:
        if tensor.dtype == dtype and _has_aligned_channels(problem, operand):
            return TmaTensor(tensor, channels)
        pieces = _pieces(problem, tensor.dtype, dtype)
        packing = Packing(tensor, problem.samples, problem.groups, channels, dtype, pieces)
        return TmaTensor(packing.packed, packing.group_pitch, pieces, packing)

    x = readable(Operand.X, problem.x, problem.in_channels)
    dy = readable(Operand.DY, problem.dy, problem.out_channels)
    return Operands(problem, x, dy, Layout.MN_MAJOR, dtype, problem.samples)


def _packed_quads(problem: Problem) -> Operands:
    packings = (
        Packing(tensor, problem.samples, problem.groups, channels, "float32", pieces=1)
        for tensor, channels in ((problem.x, problem.in_channels), (problem.dy, problem.out_channels))
    )
    x, dy = (TmaTensor(packing.packed, packing.group_pitch, packing=packing) for packing in packings)
    return Operands(problem, x, dy, Layout.K_QUADS, "float32", problem.samples)


def _pixels_as_samples(operands: Operands) -> Operands:
    """With one tap and evenly spaced pixels, every pixel can be a sample, so that steps may span images."""
    problem, rows = operands.problem, []
    if not _is_pointwise(problem) or operands.layout is Layout.K_MAJOR:
        return operands
    for each in (operands.x, operands.dy):
        tensor = flattened(each.tensor)
        step = tensor.strides[4] if tensor.pixels > 1 else tensor.strides[0]
        spans_images = problem.samples == 1 or tensor.strides[0] == tensor.pixels * step
        if tensor.size[2] != tensor.pixels or not spans_images:
            return operands
        rows.append(replace(each, tensor=Tensor(tensor.dtype, (1, 1, 1), (step, tensor.strides[1], 0, 0, 0))))
    samples = 4 * ceil_div(problem.samples, 4) if operands.packs_quads else problem.samples
    x, dy = (replace(tensor, size=(1, 1, 1)) for tensor in (problem.x, problem.dy))
    problem = replace(problem, samples=samples * problem.dy.pixels, x=x, dy=dy)
    return replace(operands, problem=problem, x=rows[0], dy=rows[1])
