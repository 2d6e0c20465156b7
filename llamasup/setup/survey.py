"""Finds the GGUF files that are already on this machine."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from llamasup.llama import hub
from llamasup.system.permissions import is_denied


@dataclass(frozen=True)
class Found:
    files: tuple[Path, ...]  # the model's shards
    reference: hub.Reference | None = None  # None unless the model is in a Hugging Face cache

    @property
    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    @property
    def stem(self) -> str:
        return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", self.files[0].name)

    @property
    def source(self) -> dict[str, str]:
        """Returns the options by which a preset names this model."""
        if not self.reference:
            return {"model": str(self.files[0])}
        if self.reference.file:
            return {"hf": self.reference.repository, "hf-file": self.reference.file}
        return {"hf": str(self.reference)}


def repositories_in(cache: Path) -> list[str]:
    """Returns the names of a cache's repositories. A cache that this user may not read counts as empty."""
    folders = [] if is_denied(cache) else sorted(cache.glob("models--*--*"))
    return [folder.name.removeprefix("models--").replace("--", "/", 1) for folder in folders]


def in_cache(cache: Path) -> Iterator[Found]:
    for repository in repositories_in(cache):
        seen = set()
        for snapshot in hub.snapshots(cache, repository):
            for shards in _whole_models(snapshot.names):
                if shards[0] not in seen:
                    seen.add(shards[0])
                    by_tag = hub.Reference(repository, hub.tag_of(shards[0]))
                    is_clear = by_tag.choose(snapshot.names) == shards
                    reference = by_tag if is_clear else hub.Reference(repository, by_tag.tag, shards[0])
                    yield Found(tuple(snapshot.folder / shard for shard in shards), reference)


def in_folder(folder: Path, depth: int) -> Iterator[Found]:
    """Returns the models in `folder`, down to `depth` levels. What lies behind a closed folder is passed over."""
    patterns = [] if is_denied(folder) else ["*/" * level + "*.gguf" for level in range(depth)]
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    files = filter(os.path.isfile, paths)  # Path.is_file raises for a link into a closed folder
    names = {path.relative_to(folder).as_posix() for path in files}
    return (Found(tuple(folder / shard for shard in shards)) for shards in _whole_models(names))


def on_this_machine(home: Path, hub_cache: Path) -> list[Found]:
    """Returns the models in the cache and the usual folders, each once, however many links lead to it."""
    loose = (found for folder in ("models", ".cache/llama.cpp") for found in in_folder(home / folder, depth=3))
    by_file: dict[Path, Found] = {}
    for found in (*in_cache(hub_cache), *loose):
        by_file.setdefault(found.files[0].resolve(), found)
    return list(by_file.values())


def section(name: str, options: dict[str, str], remark: str = "", *, is_off: bool = False) -> str:
    """Returns the text of a preset section, commented out if `is_off` is set.

    `remark` becomes a comment above the section. If the name or a value has a character that the format cannot hold,
    the result is only a comment that says so.
    """
    if not all(text.isprintable() and not re.search(r"[;#]", text) for text in (name, *options.values())):
        return f"; Left out, since a preset cannot hold a name with ';', '#' or a control character: {options!a}\n"
    lines = [f"[{name}]", *(f"{key} = {value}" for key, value in options.items())]
    if is_off:
        lines = [f"; {line}" for line in lines]
    if remark:
        lines.insert(0, f"; {remark}")
    return "".join(f"{line}\n" for line in lines)


def _whole_models(names: Iterable[str]) -> Iterator[list[str]]:
    """Yields the list of shards of each complete model. An interrupted download leaves a model with shards missing."""
    known = set(names)
    for name in hub.weights_among(known):
        shards = hub.shards_of(name)
        if shards[0] == name and known.issuperset(shards):
            yield shards
