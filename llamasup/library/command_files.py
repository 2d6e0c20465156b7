"""Finds the weights files that a `command` server's command or environment names.

When in doubt, a file counts as named, because a file that nothing names may be deleted.
"""

import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from llamasup.config.locations import beside
from llamasup.library.cached import CachedFile
from llamasup.llama import hub
from llamasup.programs.program import Program


def files_named_by(program: Program, cached: list[CachedFile]) -> set[Path]:
    """Returns the real paths of the files that a program's command or environment names.

    Naming one shard of a model counts as naming all its shards, and naming a repository as naming all its cached files.
    """
    words = [*program.server.command, *program.server.env.values()]
    pieces = {piece for word in words for piece in _pieces_of(word)}
    repositories = {piece.lower() for piece in pieces}
    paths = {beside(program.folder, shard) for piece in pieces for shard in hub.shards_of(piece)}
    paths.update(file.link for file in cached if file.repository.lower() in repositories)
    paths.update(file.link for file in _named_by_folder(" ".join(words), cached))
    return {path.resolve() for path in paths}


def _pieces_of(word: str) -> Iterator[str]:
    """Yields each part of a word that may be a path or a repository.

    The word may be a whole line for a shell, an option with `=`, a list, or a container's mount such as `FROM:TO:ro`.
    """
    parts = word.split()
    with suppress(ValueError):  # a quote is left open, so no shell reads this word
        parts = shlex.split(word)
    for part in (word, *parts):
        yield part
        yield part.rpartition("=")[2]
        yield from re.split(r"[=:,;]", part)


def _named_by_folder(text: str, cached: list[CachedFile]) -> Iterator[CachedFile]:
    """Yields the cached files that `text` refers to through their repository's folder, such as `models--org--repo`.

    Only the folder's name is matched, since a container may see the cache under another path. If `text` also names some
    of the repository's files, only those and their shards are yielded. Otherwise all of its files are.
    """
    for repository in {file.repository for file in cached}:
        if not re.search(rf"{re.escape(hub.repository_folder(repository))}(?![\w.-])", text):
            continue
        files = [file for file in cached if file.repository == repository]
        named = [file for file in files if file.link.name in text or file.blob.name in text]
        shards = {shard for file in named for shard in hub.shards_of(file.name)}
        yield from (file for file in files if file.name in shards or not named)
