"""Fetching llama.cpp's own releases, from a loopback stand-in for GitHub."""

import asyncio
import hashlib
import io
import platform
import tarfile

import pytest
from aiohttp import web

from llamasup.errors import LlamasupError
from llamasup.llama.install import BUILD, binary_in
from llamasup.llama.releases import URL_VARIABLE, find_release, unpack_release
from llamasup.setup.binary import releases_for
from tests.rig.parts import conda_llama_server

MACHINE = {"x86_64": "x64", "aarch64": "arm64"}[platform.machine()]


def archive_of(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(f"llama-b1/{name}")
            member.size = len(text)
            member.mode = 0o755
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


WORKING = archive_of({"llama-server": f'#!/bin/sh\nexec "{conda_llama_server()}" "$@"\n'})
BROKEN = archive_of({"llama-server": "#!/bin/sh\necho \"version 'GLIBC_2.38' not found\" >&2\nexit 1\n"})


def name_of(tag, variant=""):
    return f"llama-{tag}-bin-ubuntu-{variant}{MACHINE}.tar.gz"


class GitHub:
    """A behaviour for `Upstream`. `releases` has the archives of each tag by name, the newest tag first."""

    def __init__(self, releases):
        self.releases = releases
        self.corrupts = False
        self.meanwhile = []  # each is called during one download

    async def __call__(self, request, seen):
        if request.path == "/v1":
            return web.json_response([self._release(request, tag) for tag in self.releases])
        _, tag, name = request.path.split("/")
        if self.meanwhile:
            await asyncio.to_thread(self.meanwhile.pop())
        return web.Response(body=self.releases[tag][name] + (b"!" if self.corrupts else b""))

    def _release(self, request, tag):
        assets = [
            {
                "name": name,
                "size": len(data),
                "digest": f"sha256:{hashlib.sha256(data).hexdigest()}",
                "browser_download_url": f"{request.url.origin()}/{tag}/{name}",
            }
            for name, data in self.releases[tag].items()
        ]
        return {"tag_name": tag, "assets": assets}


@pytest.fixture
def publish(upstream, home, monkeypatch):
    def publish(releases):
        github = GitHub(releases)
        url = upstream(github).url
        monkeypatch.setenv(URL_VARIABLE, url)
        home.env |= {URL_VARIABLE: url, "PATH": "/nowhere", "LLAMASUP_SYSFS": str(home.folder / "no-cards")}
        return github

    return publish


def test_init_takes_the_newest_release_that_has_its_archive(home, publish):
    publish({"b3": {name_of("b3", "vulkan-"): BROKEN}, "b2": {name_of("b2"): WORKING}, "b1": {name_of("b1"): BROKEN}})
    home.add_model("models/small.gguf")
    assert "llama.cpp's own cpu release" in home.init()
    assert home.settings()["llama_server"].endswith("/llama.cpp-b2-cpu/bin/llama-server")
    assert home.verdicts() == {"cpu/small": "fits"}


@pytest.mark.parametrize(("trouble", "words"), [("corrupt", "published SHA-256"), ("broken", "GLIBC_2.38")])
def test_a_release_that_is_corrupt_or_does_not_run_is_dropped_for_conda_forges(home, publish, trouble, words):
    github = publish({"b2": {name_of("b2"): BROKEN if trouble == "broken" else WORKING}})
    github.corrupts = trouble == "corrupt"
    prefix = home.folder / ".local/share/llamasup"
    fallback = binary_in(prefix, BUILD, "cpu")
    prefix.mkdir(parents=True)
    fallback.parents[1].symlink_to(conda_llama_server().parents[1])  # as if an earlier run had downloaded it
    assert words in home.init()
    assert home.settings()["llama_server"] == str(fallback)
    assert list(prefix.iterdir()) == [fallback.parents[1]]


def test_a_release_that_another_fetch_has_finished_meanwhile_is_not_replaced(publish, tmp_path):
    github = publish({"b2": {name_of("b2"): WORKING}})
    download = find_release("cpu")
    prefix = tmp_path / "prefix"
    others = []
    github.meanwhile.append(lambda: others.append(unpack_release(download, prefix).stat()))
    binary = unpack_release(download, prefix)
    assert binary.stat().st_ino == others[0].st_ino
    assert list(prefix.iterdir()) == [binary.parents[1]]


def test_cuda_comes_with_its_libraries_in_the_version_that_most_drivers_run(publish, tmp_path):
    names = [name_of("b2", f"cuda-{version}-") for version in ("13.1", "12.8", "12.10")]
    libraries = archive_of({"../../libcudart.so.12": "library"})
    publish({"b2": dict.fromkeys(names, WORKING) | {f"cudart-{name}": libraries for name in names}})
    download = find_release(releases_for({"NVIDIA", "Intel"})[0])
    assert [archive.name for archive in download.archives] == [names[1], f"cudart-{names[1]}"]
    binary = unpack_release(download, tmp_path / "prefix")
    assert sorted(path.name for path in binary.parent.iterdir()) == ["libcudart.so.12", "llama-server"]
    with pytest.raises(LlamasupError, match="no vulkan release"):
        find_release(releases_for({"AMD"})[0])
