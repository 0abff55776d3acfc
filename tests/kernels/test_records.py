"""Records reach a kernel with every field in its place."""

import struct
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import pyopencl as cl
import pytest

from gradw.kernels.records import Float, Int, Long, Record, UInt, typedefs
from gradw.kernels.runtime import programs
from tests.kernels import harness


@dataclass(frozen=True)
class Inner(Record):
    wide: Long
    narrow: UInt


@dataclass(frozen=True)
class Outer(Record):
    first: Int
    pair: Annotated[tuple[Inner, ...], 2]
    three: Annotated[tuple[Int, ...], 3]
    inner: Inner
    last: Float


OUTER = Outer(first=-1, pair=(Inner(2**40, 3), Inner(4, 2**31)), three=(6, 7, 8), inner=Inner(9, 10), last=11)
KERNEL = """
__kernel void fields(Outer passed, __global long *out) {
    const Outer both[] = {passed, %s};
    for (int i = 0; i < 2; i++) {
        Outer it = both[i];
        long fields[] = {it.first, it.pair[0].wide, it.pair[1].narrow, it.three[2], it.inner.wide, it.last};
        for (int j = 0; j < 6; j++) *out++ = fields[j];
    }
}
"""


def test_a_kernel_sees_the_same_record_passed_or_compiled_in():
    device, found = harness.native("auto"), np.zeros((2, 6), np.int64)
    program = programs.build(device.context, "".join(typedefs((Outer, Inner))) + KERNEL % OUTER.initializer())
    out = device.allocate(found.nbytes)
    program.fields(device.queue, (1,), (1,), OUTER.packed().tobytes(), out)
    cl.enqueue_copy(device.queue, found, out)
    assert found.tolist() == [[-1, 2**40, 2**31, 8, 9, 11]] * 2


def test_a_value_that_does_not_fit_is_refused():
    with pytest.raises(struct.error):
        replace(OUTER, first=2**31).packed()
    with pytest.raises(ValueError, match="three has 3 elements"):
        replace(OUTER, three=(1, 2)).packed()
