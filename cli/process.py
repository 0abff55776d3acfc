"""The `gradw` process: settings that a program which only imports gradw must be spared."""

import atexit
import gc
import io
import os
import sys
from contextlib import suppress

from gradw.engine import signals
from gradw.kernels.runtime import host

IMPORTED_OBJECTS = 200_000
"""More than all the imports make. Searching them for cycles takes a tenth of a small step's time."""


def run() -> None:
    signals.end_quietly_on_ctrl_c()
    gc.set_threshold(IMPORTED_OBJECTS)
    host.own()
    _spare_capped_memory()
    _prepare_streams()
    exit_code = 1

    def leave() -> None:
        """Skips the teardown of Python and of the drivers, where a crash would replace the exit code."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        # MPICH reports to its launcher in the teardown. Without that, the launcher kills the other ranks.
        if "mpi4py.MPI" not in sys.modules:
            os._exit(exit_code)

    atexit.register(leave)  # Registered first, so it runs last.

    from gradw.cli.main import OWNS_PROCESS, main  # Only now, so that the settings above cover the imports.

    try:
        main(prog_name="gradw", obj=OWNS_PROCESS)
    except SystemExit as ended:
        exit_code = int(ended.code or 0)
        raise


def _spare_capped_memory() -> None:
    """NumPy's BLAS reserves 40 MiB for each core as it is imported, which counts against a `ulimit`."""
    if sys.platform == "linux":
        import resource  # Windows has none, and must get as far as its refusal.

        limits = {resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_DATA, resource.RLIMIT_AS)}
        if limits != {resource.RLIM_INFINITY}:
            os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def _prepare_streams() -> None:
    """Makes printing safe in any encoding, and with any stream closed."""
    # A checkpoint opened under a closed stream's number would receive whatever a library prints there.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        stream = getattr(sys, name) or io.TextIOWrapper(io.FileIO(descriptor, "w", closefd=False))
        stream.reconfigure(errors="backslashreplace")
        setattr(sys, name, stream)
