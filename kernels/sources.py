"""From a `Source` to the text of its program."""

import re
from functools import cache
from pathlib import Path

from gradw.kernels.plan import Source

PACKAGE = Path(__file__).parent
INCLUDE = re.compile(r'^#include "(.+)"$', re.MULTILINE)


def source_text(source: Source, overrides: Path | None = None) -> str:
    """The whole program as one text, so that a change in any header reaches the caches' keys.

    Includes name paths in this package, and each is taken once. A file in `overrides` replaces its namesake.
    """
    defines = "".join(f"#define {name} {value}\n" for name, value in source.defines)
    return defines + "".join(source.typedefs) + _with_includes(source.file, overrides)


@cache
def _with_includes(first: str, overrides: Path | None) -> str:
    included: set[str] = set()

    def expanded(file: str) -> str:
        if file in included:
            return ""
        included.add(file)
        folder = overrides if overrides and (overrides / file).exists() else PACKAGE
        return INCLUDE.sub(lambda match: expanded(match[1]), (folder / file).read_text(encoding="utf-8"))

    return expanded(first)
