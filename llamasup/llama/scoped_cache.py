"""Keeps a server's own Hugging Face cache, which has links to exactly the files that its presets name.

The folder may also hold links that the user made by hand. So a manifest records what llamasup made, and nothing else is
touched.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from llamasup.errors import LlamasupError
from llamasup.llama import hub
from llamasup.system.files import write_atomically
from llamasup.system.permissions import is_denied
from llamasup.system.versioned import read_typed

MANIFEST = ".llamasup-links.json"
MANIFEST_VERSION = 1


class _Manifest(msgspec.Struct):
    made: dict[str, str] = {}


@dataclass(frozen=True)
class ScopedCache:
    folder: Path

    def place_for(self, source: Path, hub_cache: Path) -> Path:
        """Returns the path at which llama.cpp should open `source`, a file in `hub_cache`.

        Normally that is the path of a link in this cache. If a file or a link that the user made is in the way of that
        link, or this user may not read the cache or that place in it, `source` itself is returned.
        """
        place = self.folder / source.relative_to(hub_cache)
        if is_denied(self.folder) or is_denied(place):
            return source
        if place.exists() and place.samefile(source):
            return place
        is_taken = os.path.lexists(place) and str(place.relative_to(self.folder)) not in self._manifest()
        return source if is_taken or self._is_behind_a_link(place) else place

    def update(self, links: Mapping[Path, Path], in_use: frozenset[Path] = frozenset()) -> None:
        """Creates `links`, and removes the links that we made earlier which are in neither `links` nor `in_use`.

        `links` maps the path of each link to the file that it points to. If one of our links points to another file
        than `links` says, the hub cache has moved. That link is then replaced, even if it is in use.
        """
        try:
            self._update(links, in_use)
        except OSError as error:
            raise LlamasupError(f"cannot keep links in {self.folder}: {error.strerror}. Set hf_cache.") from None

    def snapshots_made_by_hand(self, repository: str) -> list[hub.Snapshot]:
        """Returns this cache's snapshots of a repository, with only the files that someone else put here.

        Our own links are no source of weights, since they go once the hub cache lacks their files.
        """
        manifest = self._manifest()

        def is_ours(place: Path) -> bool:
            text = manifest.get(str(place.relative_to(self.folder)))
            return text is not None and _is_unchanged(place, text)

        return [
            replace(snapshot, names=frozenset(name for name in snapshot.names if not is_ours(snapshot.folder / name)))
            for snapshot in hub.snapshots(self.folder, repository)
        ]

    def strays(self, wanted: frozenset[Path]) -> list[Path]:
        """Returns the GGUF files that someone else put here, except those in `wanted`."""
        if is_denied(self.folder):
            return []
        ours = {self.folder / name for name in self._manifest()}
        files = (path for root in self.folder.glob("*") for path in (root, *root.glob("snapshots/*/**/*.gguf")))
        return sorted(path for path in files if path.suffix == ".gguf" and path not in wanted and path not in ours)

    def _update(self, links: Mapping[Path, Path], in_use: frozenset[Path]) -> None:
        if (self.folder / MANIFEST).exists():
            # A manifest must not be overwritten unread. This raises if it is unreadable or from a newer release, and
            # renames it if it is damaged.
            read_typed(self.folder / MANIFEST, MANIFEST_VERSION, _Manifest)
        recorded = self._manifest()
        ours = {self.folder / name: text for name, text in recorded.items() if _is_unchanged(self.folder / name, text)}
        wanted = {place: str(source) for place, source in links.items()} | dict(self._refs(links))
        for place, text in list(ours.items()):
            is_stale = wanted[place] != text if place in wanted else place not in in_use
            if is_stale and not self._is_behind_a_link(place):
                place.unlink()
                del ours[place]
                self._prune(place.parent)
        new = {p: text for p, text in wanted.items() if not os.path.lexists(p) and not self._is_behind_a_link(p)}
        manifest = {str(place.relative_to(self.folder)): text for place, text in (ours | new).items()}
        # The manifest is written first, so that after a crash no link of ours looks as if the user made it.
        if manifest != recorded:
            write_atomically(self.folder / MANIFEST, json.dumps({"version": MANIFEST_VERSION, "made": manifest}))
        for place, text in new.items():
            place.parent.mkdir(parents=True, exist_ok=True)
            if place.parent.name == "refs":
                place.write_text(text)
            else:
                place.symlink_to(text)

    def _refs(self, links: Mapping[Path, Path]) -> Iterator[tuple[Path, str]]:
        """Yields the `refs/main` file of each link's repository, with its commit.

        With these files, the folder also works as HF_HUB_CACHE for a llama-server that is run by hand.
        """
        for place in links:
            repository, _, commit, *_ = place.relative_to(self.folder).parts
            yield self.folder / repository / "refs" / "main", commit

    def _manifest(self) -> dict[str, str]:
        """Returns what llamasup has made in this folder, by relative path.

        The value for a link is the path that it points to, and the value for a ref is its commit. The result is empty
        if the manifest is missing or unusable.
        """
        try:
            return msgspec.json.decode((self.folder / MANIFEST).read_bytes(), type=_Manifest).made
        except (FileNotFoundError, NotADirectoryError, PermissionError, ValueError, msgspec.DecodeError):
            return {}

    def _is_behind_a_link(self, place: Path) -> bool:
        """Tells whether any folder between the cache's root and `place` is a symbolic link.

        If the user has linked a whole repository, writing below that link would write into the real hub cache.
        """
        return any((self.folder / parent).is_symlink() for parent in place.relative_to(self.folder).parents[:-1])

    def _prune(self, folder: Path) -> None:
        """Removes `folder` and then each parent below the cache's root, until it meets one that is not empty."""
        with suppress(OSError):
            while folder != self.folder:
                folder.rmdir()
                folder = folder.parent


def _is_unchanged(place: Path, text: str) -> bool:
    """Tells whether `place` is still as we made it: a link that points to `text`, or a ref that holds `text`."""
    if place.is_symlink():
        return str(place.readlink()) == text
    return place.parent.name == "refs" and place.is_file() and place.read_text(errors="replace") == text
