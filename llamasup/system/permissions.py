"""Asks what the permissions of files and folders allow this process to do."""

import os
from pathlib import Path


def is_denied(path: Path) -> bool:
    """Tells whether permissions keep this process from reading `path`.

    A missing path is not denied, unless a closed folder above it hides that it is missing.
    """
    try:
        path.stat()
    except (OSError, ValueError) as error:  # a path with a NUL in it gives a ValueError
        return isinstance(error, PermissionError)
    return not os.access(path, os.R_OK | os.X_OK if path.is_dir() else os.R_OK)


def can_write_in(folder: Path) -> bool:
    """Tells whether this process can make files in `folder`, or can make the folder if it is missing."""
    return os.access(nearest_existing(folder), os.W_OK | os.X_OK)


def nearest_existing(folder: Path) -> Path:
    """Returns `folder` if this process can see it, and otherwise the nearest folder above it that it can see."""
    return next(each for each in (folder, *folder.absolute().parents) if os.access(each, os.F_OK))
