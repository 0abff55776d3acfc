"""Runs `probe.py`. Having loaded PoCL's compiler, its process can then build one program beside this one."""

import atexit
import os
import select
import sys
import warnings
from contextlib import suppress
from subprocess import PIPE, Popen
from threading import Thread

import pyopencl as cl

from gradw.kernels.runtime import cache, driver, head_start, host, probe, programs
from gradw.kernels.runtime.properties import indices_of, stand_in_processor

PROBE_SECONDS = 120

_idle: dict[cl.Device, Popen[bytes]] = {}


def complaint(device: cl.Device, environment: dict[str, str]) -> str:
    """What a failing probe printed, or nothing."""
    command = [
        sys.executable,
        "-I",
        "-S",
        probe.__file__,
        driver.LIBRARY_PATH,
        *map(str, indices_of(device)),
        stand_in_processor(device),
    ]
    variables = os.environ | environment | {"POCL_KERNEL_CACHE": "0"}
    try:
        process = Popen(command, bufsize=0, stdin=PIPE, stdout=PIPE, stderr=PIPE, env=variables)
    except OSError as error:
        return str(error)
    atexit.register(process.kill)
    _load_compiler(device)
    assert process.stdout
    if not select.select([process.stdout], [], [], PROBE_SECONDS)[0]:
        process.kill()
        return f"no answer within {PROBE_SECONDS} seconds"
    has_passed = process.stdout.read(1) == probe.PASSED
    if has_passed and host.is_owned():
        _idle[device] = process
        return ""
    printed = process.communicate()[1].decode(errors="replace").strip()
    return "" if has_passed else printed or f"exit code {process.returncode}"


def build_aside(device: cl.Device, text: str) -> None:
    """Into the cache, if the probe is still there. Whoever needs the program meanwhile waits for it."""

    def build(process: Popen[bytes]) -> None:
        with cache.load_or_make(*key) as known:
            binary, _ = process.communicate(text.encode() if known is None else b"")
            if binary and process.returncode == 0:
                cache.store(binary, *key)

    if device in _idle:
        key = programs.cache_key(device, text)
        Thread(target=build, args=(_idle.pop(device),), daemon=True).start()


def _load_compiler(device: cl.Device) -> None:
    """PoCL's first build in a process takes a second longer, which can pass while the probe runs.

    Nothing is linked, so nothing can abort. PoCL keeps what it loaded only while a context lives.
    """
    probe.name_processor(device.int_ptr, stand_in_processor(device))
    with suppress(cl.Error), warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
        context = head_start.keep_context(cl.Context([device]))
        cl.Program(context, probe.KERNEL).build(probe.WITHOUT_BUILT_INS)
