"""Fetches one of llama.cpp's own releases from GitHub. A release picks its code for the CPU at run time."""

import hashlib
import os
import platform
import re
import shutil
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO

import httpx
import msgspec

from llamasup.errors import LlamasupError

RELEASES_URL = "https://api.github.com/repos/ggml-org/llama.cpp/releases"
URL_VARIABLE = "LLAMASUP_RELEASES_URL"  # for a mirror
SILENCE_SECONDS = 30
LOOKED_AT = 10  # the number of recent releases to search, since the newest may not have all its files yet

# What each variant adds to an archive's name.
VARIANTS = {"cpu": "", "vulkan": "vulkan-", "cuda": r"cuda-[\d.]+-"}
_MACHINES = {"x86_64": "x64", "aarch64": "arm64"}
_TAG = r"b\d{1,9}"
_FOLDER = re.compile(rf"llama\.cpp-({_TAG})-({'|'.join(VARIANTS)})")


class Asset(msgspec.Struct, frozen=True):
    name: str
    size: int
    browser_download_url: str
    digest: str | None = None


class _Release(msgspec.Struct):
    tag_name: str
    assets: list[Asset] = []


@dataclass(frozen=True)
class Download:
    """Names the archives of one variant of one release."""

    tag: str
    variant: str
    archives: tuple[Asset, ...]

    def binary_in(self, folder: Path) -> Path:
        return folder / f"llama.cpp-{self.tag}-{self.variant}" / "bin" / "llama-server"


def release_at(binary: Path, folder: Path) -> tuple[str, str] | None:
    """Returns the tag and the variant of the release that `binary` belongs to.

    It returns None unless `binary` is at the path where `unpack_release` puts a release in `folder`.
    """
    found = _FOLDER.fullmatch(binary.parent.parent.name)
    if not found or Download(found[1], found[2], ()).binary_in(folder) != binary:
        return None
    return found[1], found[2]


def find_release(variant: str, tag: str | None = None) -> Download:
    """Returns the archives of `variant` for this machine, from the release `tag` or else the newest that has them.

    Without `tag`, only the latest `LOOKED_AT` releases are searched. It raises a LlamasupError if no release has the
    archives, or if the releases cannot be read.
    """
    url = os.environ.get(URL_VARIABLE, RELEASES_URL).rstrip("/")
    try:
        if tag:
            releases = [msgspec.json.decode(_get(f"{url}/tags/{tag}"), type=_Release)]
        else:
            releases = msgspec.json.decode(_get(f"{url}?per_page={LOOKED_AT}"), type=list[_Release])
    except (httpx.HTTPError, httpx.InvalidURL, msgspec.DecodeError) as error:
        raise LlamasupError(f"cannot read llama.cpp's releases at {url}: {_first_line(error)}") from None
    for release in releases:
        if not re.fullmatch(_TAG, release.tag_name):
            continue
        archives = _archives_of(release, variant)
        if archives:
            return Download(release.tag_name, variant, archives)
    raise LlamasupError(f"llama.cpp has no {variant} release {tag or 'of late'} for {platform.machine()}")


def unpack_release(download: Download, folder: Path) -> Path:
    """Downloads and unpacks a release unless it is already there, and returns the path of llama-server.

    An archive is unpacked only if it matches its published digest.
    """
    binary = download.binary_in(folder)
    if binary.exists():
        return binary
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".fetching-", dir=folder) as scratch:
        programs = Path(scratch, "release", "bin")
        programs.mkdir(parents=True)
        for asset in download.archives:
            with tempfile.TemporaryFile(dir=scratch) as archive:
                _download(asset, archive)
                _unpack(asset, archive, programs)
        if not (programs / binary.name).exists():
            raise LlamasupError(f"{download.archives[0].name} holds no {binary.name}")
        if not binary.exists():  # another process may have fetched it meanwhile, and be running it
            shutil.rmtree(binary.parents[1], ignore_errors=True)
            programs.parent.rename(binary.parents[1])
    return binary


def _get(url: str) -> bytes:
    return httpx.get(url, timeout=SILENCE_SECONDS, follow_redirects=True).raise_for_status().content


def _archives_of(release: _Release, variant: str) -> tuple[Asset, ...]:
    """Returns the archives that this machine needs for a variant, or an empty tuple if any is missing.

    If there are several CUDA builds, it takes the oldest, which runs on the most drivers and cards. The archive of that
    build's CUDA libraries is included.
    """
    machine = _MACHINES.get(platform.machine(), re.escape(platform.machine()))
    pattern = rf"llama-{release.tag_name}-bin-ubuntu-{VARIANTS[variant]}{machine}\.tar\.gz"
    by_name = {asset.name: asset for asset in release.assets}
    name = min((name for name in by_name if re.fullmatch(pattern, name)), key=_numbers_in, default="")
    wanted = [name, f"cudart-{name}"] if variant == "cuda" else [name]
    return tuple(by_name[name] for name in wanted) if by_name.keys() >= set(wanted) else ()


def _numbers_in(name: str) -> list[int]:
    """Returns the numbers in an archive's name, by which version 12.4 sorts before 12.10."""
    return [int(digits) for digits in re.findall(r"\d+", name)]


def _download(asset: Asset, file: IO[bytes]) -> None:
    if not (asset.digest or "").startswith("sha256:"):
        raise LlamasupError(f"no SHA-256 is published for {asset.name}, so it cannot be checked")
    digest = hashlib.sha256()
    try:
        with httpx.stream("GET", asset.browser_download_url, timeout=SILENCE_SECONDS, follow_redirects=True) as reply:
            for chunk in reply.raise_for_status().iter_bytes():
                digest.update(chunk)
                file.write(chunk)
                if file.tell() > asset.size:
                    break
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise LlamasupError(f"cannot download {asset.name}: {_first_line(error)}") from None
    if f"sha256:{digest.hexdigest()}" != asset.digest:
        raise LlamasupError(f"{asset.name} does not match its published SHA-256, and was thrown away")


def _unpack(asset: Asset, file: IO[bytes], folder: Path) -> None:
    """Unpacks an archive into one flat folder.

    Only the last part of each member's path is used, so no file can be written outside `folder`.
    """
    file.seek(0)
    try:
        with tarfile.open(fileobj=file) as archive:
            for member in archive:
                path = folder / PurePosixPath(member.name).name
                if member.isdir() or os.path.lexists(path):
                    continue
                if member.issym():
                    path.symlink_to(PurePosixPath(member.linkname).name)
                    continue
                source = archive.extractfile(member)
                if source:
                    with path.open("xb") as copy:
                        shutil.copyfileobj(source, copy)
                    path.chmod(0o755 if member.mode & 0o100 else 0o644)
    except (tarfile.TarError, EOFError) as error:
        raise LlamasupError(f"cannot unpack {asset.name}: {error}") from None


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
