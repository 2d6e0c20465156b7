"""Finds out what this machine's processor can do."""

import re

from llamasup.system.memory import procfs

_FLAGS = re.compile(r"^(?:flags|Features)\s*:(.*)$", re.MULTILINE)


def cpu_flags() -> frozenset[str]:
    """Returns the kernel's names for the processor's features, or an empty set if they cannot be read."""
    try:
        found = _FLAGS.search((procfs() / "cpuinfo").read_text(errors="replace"))
    except OSError:
        return frozenset()
    return frozenset(found[1].split() if found else ())
