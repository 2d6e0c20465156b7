"""Finds the cached files that a download has fetched for a preset, and that the preset does not use yet.

The download may still be running, or may have been interrupted. Either way it would have to fetch a deleted file again.
"""

from collections.abc import Iterator
from pathlib import Path

from llamasup.library.cached import CachedFile
from llamasup.llama import hub
from llamasup.llama.weights import Weights


def files_arriving_for(weights: Weights, cached: list[CachedFile], hub_cache: Path) -> Iterator[CachedFile]:
    """Yields the files that may belong to an unfinished download of a preset's weights, draft or newer revision."""
    for reference in weights.references:
        for file in cached:
            if file.repository != reference.repository or not reference.may_need(file.name):
                continue
            is_part_of_draft = reference in weights.without_draft and reference.is_wanted_draft(file.name)
            if reference in weights.absent or is_part_of_draft or _is_of_an_unfinished_update(file, hub_cache):
                yield file


def _is_of_an_unfinished_update(file: CachedFile, hub_cache: Path) -> bool:
    """Tells whether a file belongs to a newer revision that has not all arrived yet.

    An update moves `refs/main` only after its last file, so its files are newer than that ref. But if another quant's
    download has already moved the ref, the only sign is a missing shard.
    """
    root = hub_cache / hub.repository_folder(file.repository)
    main = root / "refs" / "main"
    try:
        commit = main.read_text(errors="replace").strip()
        is_newer = file.link.lstat().st_mtime_ns > main.stat().st_mtime_ns
    except OSError:
        return False
    main_snapshot = root / "snapshots" / commit
    if file.link.is_relative_to(main_snapshot):
        return not all((main_snapshot / shard).exists() for shard in hub.shards_of(file.name))
    return is_newer
