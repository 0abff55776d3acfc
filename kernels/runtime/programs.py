"""Building programs. Binaries are cached between runs, by their text and device."""

import re
import warnings
from contextlib import suppress

import pyopencl as cl

from gradw.kernels.runtime import cache
from gradw.kernels.runtime.probe import OPTIONS
from gradw.kernels.runtime.properties import NVIDIA_PLATFORM, POCL_PLATFORM, compiler_key

HOPPER_ONLY = "//sm90a "
"""Hides an instruction from NVIDIA's OpenCL compiler, which cannot be told to target `sm_90a`."""
ENTRY_DIRECTIVE = re.compile(r"//entry (.*\n)")
"""Belongs at the head of the kernel, where OpenCL C has no way to put it."""


def build(context: cl.Context, text: str) -> cl.Program:
    program: cl.Program
    device = context.devices[0]
    key = cache_key(device, text)
    if device.platform.name == POCL_PLATFORM:
        try:
            cache.require_room(cache.workspace())
        except OSError as error:
            raise cl.RuntimeError(f"PoCL cannot write its kernels: {error}") from error
    with (
        cache.load_or_make(*key) as binary,
        warnings.catch_warnings(action="ignore", category=cl.CompilerWarning),
    ):
        if binary is not None:
            with suppress(cl.Error):  # A driver may disown a binary without changing its version.
                program = cl.Program(context, context.devices, [binary]).build()
                return program
        program = cl.Program(context, text).build(OPTIONS)
        binary = program.binaries[0]
        if HOPPER_ONLY in text or (ENTRY_DIRECTIVE.search(text) and device.platform.name == NVIDIA_PLATFORM):
            binary = retargeted(binary.decode()).encode()
            program = cl.Program(context, context.devices, [binary]).build()
        cache.store(binary, *key)
    return program


def cache_key(device: cl.Device, text: str) -> tuple[str, ...]:
    return "program", compiler_key(device), text


def retargeted(ptx: str) -> str:
    """NVIDIA's program binaries are PTX text, which the driver will assemble for the target that it names."""
    directives = "".join(ENTRY_DIRECTIVE.findall(ptx))
    ptx = re.sub(r"(\.entry [^{]*)", lambda head: head[1] + directives, ptx)
    return re.sub(r"\.target sm_90\b", ".target sm_90a", ptx).replace(HOPPER_ONLY, "")
