"""Filling the cache of built programs from several processes, since NVIDIA's builds take turns in one.

The processes run this module. `multiprocessing` would run the script of whoever called the Python API.
"""

import json
import os
import subprocess
import sys
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pyopencl as cl

from gradw.kernels.plan import Source
from gradw.kernels.runtime import cache, discovery, programs
from gradw.kernels.runtime.device import Device
from gradw.kernels.runtime.properties import indices_of
from gradw.kernels.sources import source_text

MOST_PROCESSES = 16
LOADING_THREADS = 8
FEWEST_CHARACTERS = 150_000
"""Of all the programs' text. Less is built in the second that other processes take to open the device."""


def precompile(device: Device, sources: Iterable[Source]) -> None:
    """Only saves time: whatever fails here is built again when it is needed, and reported then.

    Does nothing on a CPU, whose kernels are few.
    """
    if device.traits.is_cpu:
        return
    opened = device.handle
    texts = (source_text(source, device.overrides) for source in dict.fromkeys(sources))
    unbuilt = [text for text in texts if cache.load(*programs.cache_key(opened, text)) is None]
    count = min(os.cpu_count() or 1, MOST_PROCESSES, len(unbuilt))
    if count < 2 or sum(map(len, unbuilt)) < FEWEST_CHARACTERS:
        return
    place = indices_of(opened)
    environment = discovery.driver_environment() | os.environ

    def delegate(share: list[str]) -> None:
        with suppress(OSError):
            command = [sys.executable, "-P", "-m", __name__, *map(str, place)]
            subprocess.run(command, input=json.dumps(share).encode(), capture_output=True, env=environment)

    unbuilt.sort(key=len, reverse=True)  # So that each process gets its part of the slow ones.
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(delegate, [unbuilt[first::count] for first in range(count)]))


def load(device: Device, sources: Iterable[Source]) -> None:
    """Loads cached programs in threads, since each takes the driver milliseconds. It too only saves time."""

    def load_one(source: Source) -> None:
        with suppress(cl.Error):
            device.program(source)

    device.queue.flush()  # Opens the context, before threads race to.
    # The threads' own filters overlap, and this one puts the caller's back.
    with (
        warnings.catch_warnings(action="ignore", category=cl.CompilerWarning),
        ThreadPoolExecutor(LOADING_THREADS) as pool,
    ):
        list(pool.map(load_one, dict.fromkeys(sources)))


def _build(platform: int, device: int) -> None:
    texts = json.load(sys.stdin)
    context = Device(cl.get_platforms()[platform].get_devices()[device]).context
    for text in texts:
        with suppress(cl.Error):
            programs.build(context, text)
            programs.build(context, text)  # From the stored PTX, so that NVIDIA's own cache holds that too.


if __name__ == "__main__":
    _build(*map(int, sys.argv[1:]))
