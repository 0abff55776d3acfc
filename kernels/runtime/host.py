"""What gradw may do to the process that it runs in. A library leaves it alone; the command owns it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

_is_owned = False
_kept: list[object] = []


def own() -> None:
    """Lets gradw pin the threads that drivers start, and keep PoCL from a cache that may be damaged."""
    global _is_owned
    _is_owned = True
    os.environ.pop("POCL_CACHE_DIR", None)
    # To sort the platforms, the loader would start every driver, PoCL and its threads too.
    os.environ.setdefault("OCL_ICD_PLATFORM_SORT", "none")


def is_owned() -> bool:
    return _is_owned


def keep_until_exit(holder: object) -> None:
    """A driver frees its buffers and programs one by one, where the end of the process frees all at once."""
    if _is_owned:
        _kept.append(holder)


@contextmanager
def environment_defaults(**variables: str) -> Iterator[None]:
    """For libraries that read their settings once, as they start. A variable that is already set stays."""
    added = variables.keys() - os.environ.keys()
    os.environ.update({name: variables[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
