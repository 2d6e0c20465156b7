"""Lists the GGUF files in a Hugging Face cache, and where their bytes are."""

import os
from pathlib import Path
from typing import NamedTuple

from llamasup.llama import hub
from llamasup.setup.survey import repositories_in


class CachedFile(NamedTuple):
    repository: str
    name: str
    link: Path  # the file's path in a snapshot folder
    blob: Path  # the link's target if that is in the repository's blobs, or else `link`; it may be a link itself
    size_bytes: int


def cached_files(hub_cache: Path) -> list[CachedFile]:
    """Returns the GGUF files of every revision in a cache, or raises LlamasupError if it cannot be read."""
    hub.check_readable(hub_cache)
    files = []
    for repository in repositories_in(hub_cache):
        blobs = hub_cache / hub.repository_folder(repository) / "blobs"
        for snapshot in hub.snapshots(hub_cache, repository):
            for name in sorted(snapshot.names):
                link = snapshot.folder / name
                leads_to = Path(os.path.normpath(link.parent / link.readlink())) if link.is_symlink() else link
                blob = leads_to if leads_to.parent == blobs else link
                files.append(CachedFile(repository, name, link, blob, link.stat().st_size))
    return files
