"""Notices a build of llama.cpp that leaves the processor's vector instructions unused."""

import re
from collections.abc import Collection

from llamasup.errors import LlamasupError
from llamasup.llama.build import Build
from llamasup.system.cpu import cpu_flags

# The kernel's name for each set of instructions, and the one in llama.cpp's `system_info` line.
_VECTOR_SETS = {"avx": "AVX", "avx2": "AVX2", "avx512f": "AVX512", "asimddp": "DOTPROD"}


def unused_vector_sets(system_info: str, flags: Collection[str]) -> list[str]:
    """Returns the sets of vector instructions that the processor has and the build lacks.

    If `system_info` names no feature at all, nothing is known about the build, and the list is empty.
    """
    used = set(re.findall(r"(\w+) = 1\b", system_info.partition("|")[2]))
    return [name for flag, name in _VECTOR_SETS.items() if used and flag in flags and name not in used]


def vector_warning(build: Build) -> str | None:
    """Returns a warning if the build is slower on this processor than it could be. It blocks the first time."""
    try:
        unused = unused_vector_sets(build.system_info, cpu_flags())
    except LlamasupError:
        return None
    if not unused:
        return None
    cost = "more slowly than it could" if unused == ["AVX512"] else "at about half speed"
    fix = "Use one of llama.cpp's own releases, or build it on this machine."
    return f"{build.binary} does not use this CPU's {', '.join(unused)}, so what runs from RAM runs {cost}. {fix}"
