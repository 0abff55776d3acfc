"""What a driver says about its device."""

from contextlib import suppress
from functools import cache
from itertools import takewhile
from pathlib import Path

import pyopencl as cl

from gradw.kernels.traits import Traits

NVIDIA_PLATFORM = "NVIDIA CUDA"
POCL_PLATFORM = "Portable Computing Language"
"""It can drive NVIDIA's cards too, under their vendor's name but without inline PTX."""
POCL_WHEEL = "OpenCL 3.0 PoCL 3.0-rc2  Linux, Release, RELOC, LLVM 14.0.6, SLEEF, DISTRO, POCL_DEBUG"
"""The version of the platform in `pocl-binary-distribution`."""
NVIDIA_RESERVED_BYTES = 16
"""NVIDIA's driver adds a few bytes of its own to a kernel's shared memory."""


def traits_of(device: cl.Device) -> Traits:
    generation = driver = reserved = 0
    if device.platform.name == NVIDIA_PLATFORM:
        driver, reserved = int(device.driver_version.partition(".")[0]), NVIDIA_RESERVED_BYTES
        generation = 10 * device.compute_capability_major_nv + device.compute_capability_minor_nv
    return Traits(
        is_cpu=not device.type & cl.device_type.GPU,
        compute_units=device.max_compute_units,
        clock_hz=device.max_clock_frequency * 1e6 or 1e9,  # A driver may not know it.
        max_group_size=device.max_work_group_size,
        local_bytes=device.local_mem_size - reserved,
        max_buffer_bytes=device.max_mem_alloc_size,
        memory_bytes=device.global_mem_size,
        nvidia_generation=generation,
        vector_width=device.preferred_vector_width_float,
        nvidia_driver=driver,
        compiler=compiler_key(device),
    )


def compiler_key(device: cl.Device) -> str:
    """Differs between devices whose binaries do, as among machines that share a home folder."""
    processor = _processor() if device.type & cl.device_type.CPU else ""
    return "\n".join([device.platform.version, device.name, device.driver_version, processor])


def indices_of(device: cl.Device) -> tuple[int, int]:
    """Of its platform, and of the device on it. Another process finds it by these."""
    return cl.get_platforms().index(device.platform), device.platform.get_devices().index(device)


def stand_in_processor(device: cl.Device) -> str:
    """For PoCL's wheel alone: a processor that its LLVM knows, whose instructions this one has too."""
    if device.platform.version != POCL_WHEEL:
        return ""
    flags = set(_processor().split())
    if flags >= {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}:
        return "skx"
    return "haswell" if flags >= {"avx2", "bmi2", "f16c", "fma", "movbe"} else "x86-64"


@cache
def _processor() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as cpuinfo:
        first = takewhile(str.strip, cpuinfo)
        return "".join(line for line in first if line.startswith(("model", "flags", "Features")))
    return ""
