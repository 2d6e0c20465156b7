"""Lists the quants of a model, and makes placeholder files from which llama.cpp can estimate their memory use.

The placeholders hold only the headers, so a quant can be chosen before its weights are downloaded.
"""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from llamasup.errors import LlamasupError
from llamasup.llama import download, hub
from llamasup.llama.gguf_header import MAGIC
from llamasup.llama.options import Values
from llamasup.system.permissions import is_denied

_BITS = re.compile(r"(?:Q|FP?)(\d{1,2})")
_HUB_FILE = re.compile(
    r"(?:(?:https?://)?(?:huggingface\.co|hf\.co)/)?(?P<repository>\w[\w.-]*/\w[\w.-]*)[/:](?P<file>.+\.gguf)(?:\?.*)?"
)
_IS_CLOSED = (
    "cannot be read by the user that llamasup runs as. In the system service, file permissions apply to root too."
    " Let that user read the file and enter the folders above it, or move the file."
)


@dataclass(frozen=True)
class Quant:
    name: str
    size_bytes: int  # including its multimodal projector
    options: Values  # the preset options that select this quant
    reference: hub.Reference | None = None  # None for a local file
    files: Mapping[str, int] = field(default_factory=dict, compare=False)  # the size of each file on the hub, by name

    @property
    def bits(self) -> int:
        """Returns the bits per weight that its name gives, such as 4 for Q4_K_M, or 16 if the name has none."""
        found = _BITS.search(self.name)
        return int(found[1]) if found else 16

    def stand_in(self, folder: Path) -> Values:
        """Creates placeholders for this quant's files in `folder`, and returns the preset options that point to them.

        Each is a sparse file of the real size, with at most the real header in it. A local quant needs no placeholders,
        so its own options are returned.
        """
        if not self.reference:
            return self.options
        shards = self.reference.choose(self.files)
        for name, size in self.files.items():
            path = _place_in(folder, name)
            if not path.exists():
                path.parent.mkdir(exist_ok=True)
                if name in shards:
                    download.fetch_header(self.reference.repository, name, path)
                else:
                    # This is the projector. Without GGUF's magic bytes it would make the trial preset unavailable.
                    path.write_bytes(MAGIC)
                with path.open("ab") as file:
                    file.truncate(size)
        options = {"model": str(_place_in(folder, shards[0]))}
        for projector in self.files.keys() - shards:
            options["mmproj"] = str(_place_in(folder, projector))
        return options


def quants_of(source: str) -> list[Quant]:
    """Returns the quants that `org/repo`, `org/repo:TAG` or a file's path may mean, the smallest first."""
    path = Path(source).expanduser()
    reference = hub.parse_reference(source.removeprefix("https://huggingface.co/").strip("/"), wants_mmproj=True)
    hub_file = _HUB_FILE.fullmatch(source)
    is_closed = is_denied(path)  # in a closed working folder this holds for `org/repo` too, which must still work
    if hub_file and (is_closed or not path.exists()):
        instead = _source_for(hub_file["repository"], PurePosixPath(hub_file["file"]))
        trouble = _IS_CLOSED if is_closed else "is not a file here."
        raise LlamasupError(f"'{source[:200]}' {trouble} For a model on Hugging Face, write {instead[:200]}")
    is_a_file = not is_closed and path.is_file()
    if is_a_file or source.endswith(".gguf") or source.startswith(("/", ".", "~")):
        return [_local(path.absolute())]
    if not reference:
        trouble = _IS_CLOSED if is_closed else "is neither a file nor a repository. Write org/repo or org/repo:QUANT."
        raise LlamasupError(f"'{source[:200]}' {trouble}")
    sizes = download.list_files(reference.repository)
    firsts = dict.fromkeys(hub.shards_of(name)[0] for name in hub.weights_among(sizes))
    whole = [first for first in firsts if all(shard in sizes for shard in hub.shards_of(first))]
    quants = [_remote(reference.repository, first, sizes) for first in whole]
    if not quants:
        raise LlamasupError(f"{reference.repository} has no GGUF model. Look for a repository that ends in -GGUF.")
    if reference.tag:
        names = ", ".join(quant.name for quant in quants)
        by_tag = [quant for quant in quants if next(iter(quant.files)) in reference.choose(sizes)]
        quants = by_tag or [quant for quant in quants if quant.name.upper() == reference.tag.upper()]
        if not quants:
            raise LlamasupError(f"{reference.repository} has no {reference.tag}. It has {names}.")
    return sorted(quants, key=lambda quant: quant.size_bytes)


def _source_for(repository: str, file: PurePosixPath) -> str:
    """Returns the `org/repo:QUANT` that selects `file` in `repository`.

    The quant is read from the file's name, or else from its folder's name. If neither has one, the result is
    `org/repo`.
    """
    for tag in (hub.tag_of(file.name), hub.tag_of(file.parent.name)):
        if _BITS.search(tag):
            return f"{repository}:{tag}"
    return repository


def _place_in(folder: Path, name: str) -> Path:
    """Returns the path under `folder` for the placeholder of the file that a repository calls `name`.

    Files in different folders of a repository may have the same name, so each remote folder gets a subfolder of its
    own. The subfolder is named by a hash, so that no path from the hub can lead out of `folder`.
    """
    remote = PurePosixPath(name)
    return folder / hashlib.sha256(str(remote.parent).encode()).hexdigest()[:16] / remote.name


def _local(path: Path) -> Quant:
    shards = [Path(name) for name in hub.shards_of(str(path))]
    for shard in shards:
        if is_denied(shard):
            raise LlamasupError(f"{shard} {_IS_CLOSED}")
        if not shard.is_file():
            raise LlamasupError(f"{shard} is not a file.")
    tag = hub.tag_of(path.name)
    name = tag if _BITS.search(tag) else path.name
    return Quant(name, sum(shard.stat().st_size for shard in shards), {"model": str(shards[0])})


def _remote(repository: str, first: str, sizes: Mapping[str, int]) -> Quant:
    tag = hub.tag_of(first)
    reference = hub.Reference(repository, tag, wants_mmproj=True)
    options = {"hf": str(reference)}
    folder_tag = hub.tag_of(PurePosixPath(first).parent.name)
    is_named_by_folder = _BITS.search(folder_tag) and not _BITS.search(tag)
    if is_named_by_folder or reference.choose(sizes)[:1] != [first]:  # the tag may mean another file
        reference = hub.Reference(repository, file=first, wants_mmproj=True)
        options = {"hf": repository, "hf-file": first}
        tag = folder_tag if is_named_by_folder else first.removesuffix(".gguf")
    files = {name: sizes[name] for name in reference.choose_all(sizes)}
    return Quant(tag, sum(files.values()), options, reference, files)
