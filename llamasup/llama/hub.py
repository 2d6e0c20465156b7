"""Works out which files `org/repo:TAG` means, and where a Hugging Face cache keeps them."""

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from llamasup.errors import LlamasupError
from llamasup.system.permissions import is_denied

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")
_NOT_WEIGHTS = re.compile(r"mmproj|imatrix|^(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)
# For each `spec-type` whose draft lies in the model's own repository, how the file's name starts.
DRAFT_PREFIXES = {
    "draft-mtp": "mtp-",
    "draft-dspark": "dspark-",
    "draft-dflash": "dflash-",
    "draft-dflash2": "dflash-",
    "draft-lilicorr": "dflash-",
    "draft-eagle3": "eagle3-",
}
_DEFAULT_TAGS = ("Q4_K_M", "Q8_0", "Q4_0")


@dataclass(frozen=True)
class Reference:
    """Names a model in a Hugging Face repository, as a preset's `hf` option does."""

    repository: str
    tag: str = ""
    file: str = ""  # `hf-file`, which wins over the tag
    wants_mmproj: bool = False
    draft_prefixes: tuple[str, ...] = ()  # the kinds of draft that are wanted, the best first
    is_draft: bool = False  # whether the preset names this repository for its draft, which is then chosen first

    def __str__(self) -> str:
        return ":".join(filter(None, (self.repository, self.file or self.tag)))

    def choose(self, names: Collection[str]) -> list[str]:
        """Chooses the weights among the file names in `names`, and returns the names of all their shards, in order.

        The list is empty if no file matches. It may name shards that are not in `names`, since one matching shard is
        enough. If the reference has no tag, or the tag `latest`, the tags of `_DEFAULT_TAGS` are tried in order. If
        none of those matches, the weights whose name sorts first are chosen.
        """
        if self.file:
            return shards_of(self.file) if self.file in names else []
        draft = self.choose_draft(names, "") if self.is_draft else None
        if draft:
            return shards_of(draft)
        weights = weights_among(names)
        for tag in self._tags:
            matches = _tagged(weights, tag)
            if matches:
                return shards_of(matches[0])
        return []

    def choose_cached(self, snapshots: Sequence["Snapshot"]) -> tuple["Snapshot", list[str]] | None:
        """Returns the snapshot to load the model from, and the names of the model's shards in that snapshot.

        The result is None if no snapshot has every shard of a matching model.

        A snapshot holds only the files that were downloaded at its commit. So the best quant is chosen among the files
        of all snapshots together. Then the first of `snapshots` that has this quant is taken, even if the file has
        another name there.
        """
        best = self.choose({name for snapshot in snapshots for name in snapshot.whole_names})
        for snapshot in snapshots:
            shards = self.choose(snapshot.whole_names)
            if shards and self._is_same_choice(shards[0], best[0]):
                return snapshot, shards
        return None

    def choose_mmproj(self, names: Collection[str], weights: str) -> str | None:
        """Returns the projector in the folder nearest to `weights`, or None if none is found or wanted."""
        if not self.wants_mmproj:
            return None
        projectors = [name for name in sorted(names) if name.endswith(".gguf") and "mmproj" in name.lower()]
        for folder in PurePosixPath(weights).parents:
            beside = [name for name in projectors if PurePosixPath(name).parent == folder]
            if beside:
                return (_tagged(beside, "F16") or beside)[0]
        return None

    def choose_draft(self, names: Collection[str], weights: str) -> str | None:
        """Returns the draft model among `names` that best matches `weights`, or None.

        A draft counts only if it is of a kind in `draft_prefixes`, and lies in the folder of `weights` or above it. The
        criteria are, in this order: the earliest kind, the nearest folder, the same tag, and the nearest number of bits
        per weight.
        """
        tag = self.tag or tag_of(weights)
        for prefix in self.draft_prefixes:
            drafts = [n for n in sorted(names) if n.endswith(".gguf") and PurePosixPath(n).name.startswith(prefix)]
            for folder in PurePosixPath(weights or "any").parents:
                beside = [name for name in drafts if PurePosixPath(name).parent == folder]
                if beside:
                    return min(_tagged(beside, tag) or beside, key=lambda name: abs(_bits(tag_of(name)) - _bits(tag)))
        return None

    def is_wanted_draft(self, name: str) -> bool:
        """Tells whether a file is a draft of one of the kinds that are wanted."""
        return PurePosixPath(name).name.startswith(self.draft_prefixes)

    def choose_all(self, names: Collection[str]) -> list[str]:
        """Returns every file that the reference stands for, or an empty list if the weights are not among `names`."""
        chosen = self.choose(names)
        if not chosen or self.is_draft:
            return chosen
        projector = self.choose_mmproj(names, chosen[0])
        draft = self.choose_draft(names, chosen[0])
        if projector:
            chosen.append(projector)
        if draft:
            chosen += shards_of(draft)
        return chosen

    def may_need(self, name: str) -> bool:
        """Tells whether a file could be among those that the reference stands for, judging by its name alone."""
        return bool(self.choose(shards_of(name)) or self.choose_mmproj([name], name) or self.choose_draft([name], name))

    @property
    def _tags(self) -> tuple[str, ...]:
        """Returns the tags to look for, the best first. The empty tag matches any file."""
        return (self.tag,) if self.tag and self.tag != "latest" else (*_DEFAULT_TAGS, "")

    def _is_same_choice(self, name: str, other: str) -> bool:
        """Tells whether two files have the same quant, and are either both weights or both drafts."""
        return is_weights(name) == is_weights(other) and self._quant_of(name) == self._quant_of(other)

    def _quant_of(self, name: str) -> str:
        return next((tag for tag in self._tags if tag and _tagged([name], tag)), tag_of(name))


@dataclass(frozen=True)
class Snapshot:
    """Lists the GGUF files of one commit of a repository in a cache."""

    cache: Path
    folder: Path
    names: frozenset[str]

    @property
    def whole_names(self) -> frozenset[str]:
        """Returns `names` without the shards of any split file that is not all here."""
        return frozenset(name for name in self.names if self.names.issuperset(shards_of(name)))

    def names_of(self, paths: Collection[Path]) -> list[str]:
        """Returns the names in this snapshot of those `paths` that lie in it, whether or not they are in `names`."""
        return [path.relative_to(self.folder).as_posix() for path in paths if path.is_relative_to(self.folder)]


def parse_reference(text: str, file: str = "", *, wants_mmproj: bool = False) -> Reference | None:
    repository, _, tag = text.partition(":")
    return Reference(repository, tag, file, wants_mmproj) if _REPOSITORY.fullmatch(repository) else None


def repository_folder(repository: str) -> str:
    return "models--" + repository.replace("/", "--")


def is_in_shared_store(real_path: Path, cache: Path) -> bool:
    """Tells whether a file is in `blobs/XX/` at the top of a Hugging Face cache, which all repositories share.

    Hugging Face's library stores the files that it downloads through Xet there. Every repository that has a file with
    the same contents links to that one copy.
    """
    return real_path.parent.parent == cache.resolve() / "blobs"


def check_readable(cache: Path) -> None:
    """Raises LlamasupError if this user may not read `cache`, which is the config's `hub_cache`."""
    if is_denied(cache):
        fix = "In the config, set hub_cache to a folder that it can use, such as ~/.cache/huggingface/hub, and reload."
        raise LlamasupError(f"the user that llamasup runs as cannot read the hub cache {cache}. {fix}")


def snapshots(cache: Path, repository: str) -> list[Snapshot]:
    """Returns the cache's snapshots of a repository: the main branch first, and then the others from newest to oldest.

    Older snapshots are included because a file appears only in the snapshot of the commit at which it was downloaded.
    So a quant that was fetched earlier may be missing from the newest snapshot.
    """
    root = cache / repository_folder(repository)
    try:
        folders = sorted((root / "snapshots").iterdir(), key=lambda folder: -folder.stat().st_mtime)
    except OSError:
        return []
    main = root / "refs" / "main"
    is_readable = not is_denied(main) and main.is_file()
    commit = main.read_text(errors="replace").strip() if is_readable else ""
    folders.sort(key=lambda folder: folder.name != commit)
    return [Snapshot(cache, folder, _gguf_files(folder)) for folder in folders]


def denied_in(cache: Path, reference: Reference) -> list[Path]:
    """Returns the folders and files in a cache that this user may not read, and that could hold `reference`.

    The result is empty if the whole cache is closed, since that is a fault of the config and not of one model.
    """
    if is_denied(cache):
        return []
    root = cache / repository_folder(reference.repository)
    all_snapshots = root / "snapshots"
    if is_denied(all_snapshots):
        return [root if is_denied(root) else all_snapshots]
    paths = []
    for snapshot in all_snapshots.glob("*"):
        paths.append(snapshot)
        for folder, subfolders, names in os.walk(snapshot):
            files = (Path(folder, name) for name in names)
            paths += [Path(folder, name) for name in subfolders]
            paths += [file for file in files if reference.may_need(file.relative_to(snapshot).as_posix())]
    return sorted(filter(is_denied, paths))


def is_weights(name: str) -> bool:
    """Tells whether a file is a GGUF model, and not a projector, an importance matrix or a draft."""
    return name.endswith(".gguf") and not _NOT_WEIGHTS.search(PurePosixPath(name).name)


def weights_among(names: Collection[str]) -> list[str]:
    """Returns the files that are models, sorted by name."""
    return sorted(filter(is_weights, names))


def tag_of(name: str) -> str:
    """Returns the last word of a file's name in upper case, which by custom is its quant, such as Q4_K_M.

    The shard number and `.gguf` do not count as words.
    """
    return re.split(r"[-.]", _stem(name))[-1].upper()


def shards_of(name: str) -> list[str]:
    """Returns the names of all the shards of a split file, or just the name of a whole one."""
    shard = _SHARD.fullmatch(name)
    if not shard:
        return [name]
    return [f"{shard[1]}-{number:05}-of-{shard[3]}.gguf" for number in range(1, int(shard[3]) + 1)]


def _gguf_files(folder: Path) -> frozenset[str]:
    paths = [*folder.glob("*.gguf"), *folder.glob("*/**/*.gguf")]
    files = filter(os.path.isfile, paths)  # Path.is_file raises for a link into a closed folder
    return frozenset(path.relative_to(folder).as_posix() for path in files)


def _bits(tag: str) -> int:
    found = re.search(r"\d+", tag)
    return int(found[0]) if found else 0


def _stem(name: str) -> str:
    shard = _SHARD.fullmatch(name)
    return PurePosixPath(shard[1] if shard else name.removesuffix(".gguf")).name


def _tagged(names: list[str], tag: str) -> list[str]:
    """Returns the files whose names have `tag` as a whole word, the shortest name first.

    This is stricter than llama.cpp, which accepts any substring, and so lets F16 match BF16, and Q4_K match Q4_K_M. If
    `tag` is empty, all of `names` are returned in their given order.
    """
    if not tag:
        return names
    word = re.compile(rf"(^|[-.]|(?<![A-Z]\d)_){re.escape(tag)}($|[-.])", re.IGNORECASE)
    return sorted((name for name in names if word.search(_stem(name))), key=lambda name: len(_stem(name)))
