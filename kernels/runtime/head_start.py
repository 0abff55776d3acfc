"""Opens an NVIDIA GPU while the process is still importing. Each of the two takes a quarter of a second."""

import ctypes
import os
import sys
from contextlib import suppress
from threading import Thread
from typing import TYPE_CHECKING

from gradw.kernels.runtime import cache

if TYPE_CHECKING:
    import pyopencl as cl

_openers: dict["cl.Device", Thread] = {}
_contexts: dict["cl.Device", "cl.Context | None"] = {}


def begin(pinned_bytes: int = 0) -> None:
    """Only saves time: whatever fails here is tried again when it is needed, and reported then."""
    if "pyopencl" in sys.modules:
        return
    statuses: list[int] = []

    def start_driver() -> None:
        with suppress(OSError):
            cuda = ctypes.CDLL("libcuda.so.1")  # The OpenCL driver is built on it.
            for name, value in cache.nvidia_environment().items():
                os.environ.setdefault(name, value)
            statuses.append(cuda.cuInit(0))

    starter = Thread(target=start_driver)
    starter.start()
    # These bring pyopencl, while the driver starts.
    from gradw.kernels.runtime import discovery, driver, pinned

    starter.join()
    best = next(iter(discovery.makers_gpus()), None) if statuses == [0] else None
    if best is None:
        return

    def open_context() -> None:
        context = _contexts[best] = driver.new_context(best)
        if context and pinned_bytes >= pinned.BLOCK_BYTES:
            Thread(target=pinned.pin_ahead, args=(context, pinned_bytes)).start()

    _openers[best] = Thread(target=open_context)
    _openers[best].start()


def keep_context(context: "cl.Context") -> "cl.Context":
    """For whoever opens its device next."""
    _contexts[context.devices[0]] = context
    return context


def take_context(device: "cl.Device") -> "cl.Context | None":
    if device in _openers:
        _openers.pop(device).join()
    return _contexts.pop(device, None)
