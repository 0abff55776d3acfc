"""The probe's process, as a second compiler."""

import threading
from uuid import uuid4

import numpy as np
import pytest

from gradw.kernels.runtime import cache, discovery, host, probe, probing, programs
from gradw.kernels.runtime.properties import POCL_PLATFORM
from tests.kernels import harness


@pytest.mark.parametrize("flaw", ["", "this is no C"], ids=["a program", "no program"])
def test_what_it_builds_aside_reaches_the_cache_only_if_it_runs(flaw, monkeypatch):
    device = harness.native("cpu")
    if device is None or device.handle.platform.name != POCL_PLATFORM:
        pytest.skip("needs PoCL")
    monkeypatch.setattr(host, "is_owned", lambda: True)
    text, others = f"{probe.KERNEL} {flaw} // {uuid4()}", set(threading.enumerate())
    assert probing.complaint(device.handle, discovery.driver_environment()) == ""
    probing.build_aside(device.handle, text)
    for thread in set(threading.enumerate()) - others:
        thread.join()
    assert (cache.load(*programs.cache_key(device.handle, text)) is None) == bool(flaw)
    if not flaw:
        answer = device.zeros(1)
        programs.build(device.context, text).answer(device.queue, (1,), (1,), answer)
        assert device.download(answer, 1).view(np.int32) == 42
