"""Compiles and links one kernel on a PoCL device, in a process that PoCL is free to abort.

It is a script that calls OpenCL directly, because importing pyopencl would add a third to its time.
Its arguments are a library that provides OpenCL, the indices of the platform and the device, and what
`name_processor` takes.
It prints `PASSED`, and then the binary of any program whose text soon comes on its input.
"""

import os
import select
import sys
from ctypes import CDLL, byref, c_char_p, c_size_t, c_uint64, c_void_p, create_string_buffer, memmove, pointer

KERNEL = "__kernel void answer(__global int *out) { *out = 42; }"
OPTIONS = "-w -cl-std=CL1.2"
WITHOUT_BUILT_INS = "-D_OPENCL_H_"
"""Skips clang's header of built-in functions, which takes a third of the time. Not every PoCL allows it."""
PASSED = b"+"
IDLE_SECONDS = 5
CL_DEVICE_TYPE_ALL, CL_PROGRAM_BUILD_LOG = 0xFFFFFFFF, 0x1183
CL_PROGRAM_BINARY_SIZES, CL_PROGRAM_BINARIES = 0x1165, 0x1166
WHEEL_PROCESSOR_OFFSET = 640
"""Of `llvm_cpu`, in a device of PoCL's wheel."""


def name_processor(device: int, stand_in: str) -> None:
    """The wheel's LLVM calls a processor that it does not know, such as Zen 5, "generic", and refuses that.

    PoCL 3.0 has no setting for it, so this writes over the name. `stand_in` is empty for any other PoCL.
    """
    if stand_in and (name := c_char_p.from_address(device + WHEEL_PROCESSOR_OFFSET)).value == b"generic":
        memmove(name, create_string_buffer(stand_in.encode(), len("generic")), len("generic"))


class Compiler:
    def __init__(self, library: str, platform: int, index: int, stand_in: str) -> None:
        self._cl = cl = CDLL(library)
        cl.clCreateContext.restype = cl.clCreateProgramWithSource.restype = c_void_p
        platforms, devices = (c_void_p * (platform + 1))(), (c_void_p * (index + 1))()
        cl.clGetPlatformIDs(len(platforms), platforms, None)
        cl.clGetDeviceIDs(c_void_p(platforms[-1]), c_uint64(CL_DEVICE_TYPE_ALL), len(devices), devices, None)
        if devices[-1]:
            name_processor(devices[-1], stand_in)
        self._device = c_void_p(devices[-1])
        self._context = c_void_p(cl.clCreateContext(None, 1, byref(self._device), None, None, None))

    def binary(self, text: bytes, *options: str) -> bytes:
        """Built with the first of the options that work. Ends the process if none do."""
        cl = self._cl
        for each in options:
            program = c_void_p(
                cl.clCreateProgramWithSource(self._context, 1, byref(c_char_p(text)), None, None)
            )
            if cl.clBuildProgram(program, 0, None, each.encode(), None, None) == 0:
                return self._linked(program)
        log = create_string_buffer(1 << 14)
        cl.clGetProgramBuildInfo(program, self._device, CL_PROGRAM_BUILD_LOG, c_size_t(len(log)), log, None)
        sys.exit(log.value.decode(errors="replace") or "the build failed")

    def _linked(self, program: c_void_p) -> bytes:
        """Asking for the binary's size makes PoCL generate the code and link it."""
        ask, size = self._cl.clGetProgramInfo, c_size_t()
        failed = ask(program, CL_PROGRAM_BINARY_SIZES, c_size_t(8), byref(size), None) or not size.value
        binary = create_string_buffer(size.value)
        if failed or ask(program, CL_PROGRAM_BINARIES, c_size_t(8), byref(pointer(binary)), None):
            sys.exit("PoCL gave no binary")
        return binary.raw


def main(library: str, platform: str, index: str, stand_in: str) -> None:
    with os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # Whatever PoCL prints must not get into a binary.
        compiler = Compiler(library, int(platform), int(index), stand_in)
        compiler.binary(KERNEL.encode(), WITHOUT_BUILT_INS, "")
        answers.write(PASSED)
        answers.flush()
        if select.select([sys.stdin], [], [], IDLE_SECONDS)[0] and (text := sys.stdin.buffer.read()):
            answers.write(compiler.binary(text, OPTIONS))


if __name__ == "__main__":
    main(*sys.argv[1:])
