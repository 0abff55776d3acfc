"""Finds the OpenCL devices, and says why one does not work and what to do about it."""

import ctypes
import os
import shutil
from contextlib import nullcontext, suppress
from functools import cache as once
from pathlib import Path
from typing import Literal, NamedTuple

import pyopencl as cl

from gradw.kernels.runtime import cache, host, probing, workers
from gradw.kernels.runtime.properties import POCL_PLATFORM, compiler_key, stand_in_processor

Kind = Literal["gpu", "cpu"]

NVIDIA_LIBRARY = "libnvidia-opencl.so.1"
INSTALL_POCL = "install PoCL (apt-get install pocl-opencl-icd, or conda install -c conda-forge pocl)"


class Fault(NamedTuple):
    kind: Kind
    """The kind of device that it costs."""
    reason: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.reason}: {self.remedy}"


NO_GPU = Fault("gpu", "no OpenCL driver offers a GPU", "if there is one, install its maker's OpenCL driver")


class Choice(NamedTuple):
    device: cl.Device | None
    """None when no such device works: `auto` then falls back on NumPy, and anything else fails."""
    faults: list[Fault]
    """Why it is not a GPU, or why there is none."""


def choose(request: str, local_rank: int = 0) -> Choice:
    """`request` is `auto`, `gpu`, `cpu` or an index. Ranks on one host take its GPUs in turn."""
    found = (makers_gpus() if request in ("auto", "gpu") else ()) or listed()
    if request.isdecimal():
        if int(request) >= len(found):
            reason = f"there is no device {request} among the {len(found)} found"
            return Choice(None, [Fault("gpu", reason, "`gradw devices` lists them")])
        fault = fault_of(found[int(request)])
        return Choice(None, [fault]) if fault else Choice(found[int(request)], [])

    faults = []
    kinds: tuple[Kind, ...] = (
        ("gpu", "cpu") if request == "auto" else ("gpu",) if request == "gpu" else ("cpu",)
    )
    for kind in kinds:
        candidates = [device for device in found if kind_of(device) == kind]
        if not candidates:
            faults.append(absence(kind))
        elif kind == "gpu":
            # Only those of the best one's driver: another may be integrated graphics, or the same card again.
            turn = local_rank % sum(device.platform == candidates[0].platform for device in candidates)
            candidates.insert(0, candidates.pop(turn))
        for device in candidates:
            if (fault := fault_of(device)) is None:
                return Choice(device, [] if kind == "gpu" else faults)
            faults.append(fault)
    return Choice(None, faults)


@once
def listed() -> tuple[cl.Device, ...]:
    """In the order of their indices: discrete GPUs, integrated ones, then the rest."""
    return _devices(with_pocl=True)


@once
def makers_gpus() -> tuple[cl.Device, ...]:
    """Those that work, found without starting PoCL and its thread for each core."""
    return tuple(
        device for device in _devices(with_pocl=False) if kind_of(device) == "gpu" and not fault_of(device)
    )


def _devices(with_pocl: bool) -> tuple[cl.Device, ...]:
    found: list[cl.Device] = []
    with (
        host.environment_defaults(**driver_environment()),
        workers.pinned_as_they_start() if host.is_owned() else nullcontext(),
        suppress(cl.Error),  # The loader reports "none" as an error.
    ):
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                if with_pocl or platform.name != POCL_PLATFORM:
                    found += platform.get_devices()
    return tuple(sorted(found, key=lambda device: (kind_of(device) != "gpu", _shares_memory(device))))


def driver_environment() -> dict[str, str]:
    """PoCL aborts on a damaged file in its cache, so it gets an empty one, and gradw keeps the binaries."""
    variables: dict[str, str] = {}
    with suppress(OSError):  # `fault_of` reports it.
        variables |= cache.nvidia_environment()
        variables["POCL_CACHE_DIR"] = str(cache.workspace())
    return variables


def kind_of(device: cl.Device) -> Kind:
    return "gpu" if device.type & cl.device_type.GPU else "cpu"


def fault_of(device: cl.Device, *, afresh: bool = False) -> Fault | None:
    """Why the device cannot run kernels. `afresh` ignores what earlier runs found."""
    name, kind = device.name.strip(), kind_of(device)
    if not device.available or not device.compiler_available:
        return Fault(kind, f"{name} is unavailable or has no compiler", "reinstall its OpenCL driver")
    if device.platform.name != POCL_PLATFORM:
        return None
    try:
        cache.require_room(cache.workspace())
    except OSError as error:
        return Fault(
            kind, f"PoCL cannot write the kernels of {name} ({error})", "set TMPDIR to a folder with room"
        )
    # A failure that depends only on the key is remembered too, so that no run pays for the check twice.
    key = ("probe", compiler_key(device), stand_in_processor(device), _linker())
    with nullcontext() if afresh else cache.load_or_make(*key) as remembered:
        output = (
            probing.complaint(device, driver_environment()) if remembered is None else remembered.decode()
        )
        fault = output and _known_fault(name, output)
        if remembered is None and (fault or not output):
            cache.store(output.encode(), *key)
    if not output:
        return None
    return fault or Fault(kind, f"{name} cannot run a kernel ({output.splitlines()[-1]})", INSTALL_POCL)


def _known_fault(name: str, output: str) -> Fault | None:
    """Recognises what PoCL prints as it fails."""
    if "linking of kernel" in output or "linker command failed" in output:
        return Fault(
            "cpu", f"PoCL has no working linker for {name}", "put ld on PATH (apt-get install binutils)"
        )
    if "unknown target CPU" in output or "not a recognized processor" in output:
        return Fault("cpu", f"this PoCL is too old for the processor of {name}", INSTALL_POCL)
    return None


def absence(kind: Kind) -> Fault:
    """Why no device of this kind is listed."""
    if kind == "cpu":
        return Fault(kind, "no OpenCL driver offers the CPU", INSTALL_POCL)
    with suppress(OSError):
        ctypes.CDLL(NVIDIA_LIBRARY)
        if _nvidia_is_registered():
            return Fault(
                kind, "NVIDIA's OpenCL driver finds no GPU", "check nvidia-smi and CUDA_VISIBLE_DEVICES"
            )
        return Fault(
            kind,
            "NVIDIA's OpenCL library is installed, but no ICD file names it",
            f"mkdir -p /etc/OpenCL/vendors && echo {NVIDIA_LIBRARY} > /etc/OpenCL/vendors/nvidia.icd",
        )
    if Path("/dev/nvidiactl").exists():
        return Fault(
            kind,
            f"there is an NVIDIA GPU, but no {NVIDIA_LIBRARY}",
            "install the driver's OpenCL package, or start the container with"
            " NVIDIA_DRIVER_CAPABILITIES=compute",
        )
    return NO_GPU


def _nvidia_is_registered() -> bool:
    vendors = Path(os.environ.get("OCL_ICD_VENDORS") or "/etc/OpenCL/vendors")
    named = [os.environ.get("OCL_ICD_FILENAMES", "").encode(), *map(Path.read_bytes, vendors.glob("*.icd"))]
    return any(b"nvidia" in name for name in named)


def _shares_memory(device: cl.Device) -> bool:
    with suppress(cl.Error):  # Deprecated after OpenCL 1.2.
        return bool(device.host_unified_memory)
    return False


def _linker() -> str:
    linker = shutil.which("ld")
    return f"{linker} {Path(linker).stat().st_mtime_ns}" if linker else ""
