"""Memory that is pinned ahead of its use."""

import numpy as np
import pyopencl as cl
import pytest

from gradw.kernels.runtime import pinned
from tests.kernels import harness


def test_each_block_is_handed_out_once_and_only_where_it_is_large_enough():
    device = harness.native("auto") or pytest.skip("needs an OpenCL device")
    queue = cl.CommandQueue(cl.Context([device.handle]))
    pinned.pin_ahead(queue.context, 3 * pinned.BLOCK_BYTES - 1)
    taken = [pinned.take_pinned(queue, nbytes) for nbytes in (pinned.BLOCK_BYTES + 1, 5, 5, 5)]
    assert [each.size for each in taken] == [pinned.BLOCK_BYTES + 1, *[pinned.BLOCK_BYTES] * 2, 5]
    assert not np.may_share_memory(taken[1], taken[2])
