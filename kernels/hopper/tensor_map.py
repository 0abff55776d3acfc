"""The host's side of `tensor_map.h`: the five axes by which the TMA sees each tensor, and its box on them."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

from gradw.kernels.hopper.operands import Layout, TmaTensor
from gradw.kernels.hopper.strides import TMA_ALIGNMENT
from gradw.kernels.hopper.tiling import Tiling
from gradw.kernels.records import Int, Long, Record

TENSOR_MAP_BYTES = 128


@dataclass(frozen=True)
class TensorMapShape(Record):
    strides: Annotated[tuple[Long, ...], 4]
    """In bytes, of all axes but the first."""
    sizes: Annotated[tuple[Int, ...], 5]
    box: Annotated[tuple[Int, ...], 5]
    steps: Annotated[tuple[Int, ...], 5]
    sample_axis: Int
    """The kernel sets this axis's size, so that one program serves any batch."""


class Axis(NamedTuple):
    size: int
    stride: int
    """In elements."""
    box: int = 1
    """Elements that one copy takes, `step` apart."""
    step: int = 1


def map_of(axes: list[Axis], sample_axis: int, item_bytes: int) -> TensorMapShape:
    return TensorMapShape(
        strides=tuple(axis.stride * item_bytes if axis.size > 1 else TMA_ALIGNMENT for axis in axes[1:]),
        sizes=tuple(axis.size for axis in axes),
        box=tuple(axis.box * axis.step for axis in axes),
        steps=tuple(axis.step for axis in axes),
        sample_axis=sample_axis,
    )


def x_map(tiling: Tiling) -> TensorMapShape:
    _, down, across = tiling.operands.problem.stride
    chunks = tiling.chunks if tiling.chunks_in_one_box else 1
    return _map(
        tiling, tiling.operands.x, tiling.x_box_width, 1 if tiling.shared_taps else across, down, chunks
    )


def dy_map(tiling: Tiling) -> TensorMapShape:
    return _map(tiling, tiling.operands.dy, tiling.step.width, across=1, down=1, chunks=1)


def _map(
    tiling: Tiling, source: TmaTensor, width: int, across: int, down: int, chunks: int
) -> TensorMapShape:
    """The axes are in the order that they have in shared memory, and that `load.h` gives coordinates in."""
    operands, step, tensor = tiling.operands, tiling.step, source.tensor
    channel_count = operands.problem.groups * source.group_pitch * (source.pieces if source.packing else 1)
    channels = Axis(channel_count, tensor.strides[1], operands.box_channels(source))
    samples = Axis(min(operands.problem.samples, 2), tensor.strides[0], step.samples)
    if operands.packs_quads:
        channels, samples = Axis(4 * channel_count, 1, 256), samples._replace(box=step.samples // 4)
    pixels = [
        Axis(tensor.size[2], tensor.strides[4], width, across if width > 1 else 1),
        Axis(tensor.size[1], tensor.strides[3], step.height, down if step.height > 1 else 1),
        Axis(tensor.size[0], tensor.strides[2]),
    ]
    unused = [Axis(1, 0)] * 2
    if operands.layout is Layout.K_MAJOR:
        axes, sample_axis = [pixels[0], channels, samples, *unused], 2
    elif tiling.chunks_in_one_box:
        axes, sample_axis = [channels, Axis(chunks, 256, chunks), samples, *unused], 2
    else:
        axes, sample_axis = [channels, samples, *pixels], 1
    return map_of(axes, sample_axis, tensor.item_bytes)
