"""Hugging Face caches on disk, and a hub on loopback."""

import asyncio
import hashlib
import re
import shutil
import sys
from functools import partial
from pathlib import Path

from aiohttp import web

COMMIT = "c0ffee" * 6 + "abcd"


def put_in_cache(cache, repository, files, commit=COMMIT):
    """`files` maps each name in the repository to a real file. Returns the repository's folder."""
    root = cache / f"models--{repository.replace('/', '--')}"
    for name, source in files.items():
        blob = root / "blobs" / hashlib.sha256(name.encode()).hexdigest()
        link = root / "snapshots" / commit / name
        for path, target in ((blob, source), (link, blob)):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(target)
    (root / "refs").mkdir(exist_ok=True)
    (root / "refs" / "main").write_text(commit)
    return root


def move_to_shared_store(root):
    """Lays out a repository's blobs as Hugging Face's client does after a Xet download. Returns the store's folder."""
    store = root.parent / "blobs"
    for blob in list((root / "blobs").iterdir()):
        digest = hashlib.sha256(blob.read_bytes()).hexdigest()
        shared = store / digest[:2] / digest
        shared.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(blob, shared)
        blob.unlink()
        blob.symlink_to(f"../../blobs/{digest[:2]}/{digest}")
    return store


def client_env(upstream, home):
    """Returns the variables that send Hugging Face's client to this upstream, and nowhere else."""
    return {
        "HF_ENDPOINT": upstream.url.removesuffix("/v1"),
        "HF_HOME": str(home),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_OFFLINE": "0",
        "HF_TOKEN": "",
        "NO_PROXY": "127.0.0.1",
    }


class Hub:
    """A behaviour for `Upstream`: one repository, of `files` by name."""

    def __init__(self, repository, files):
        self.repository = repository
        self.files = files
        self.commit = COMMIT
        self.claimed_size = None
        self.stall_after = None
        self.corrupts = False
        self.sent_bytes = 0
        self.sent_names = []
        self.statuses = []  # for the next requests, in turn; None lets one through
        self.on_send = lambda name: None  # called as the bytes of a file are about to be sent
        self._earlier = {}  # the files of each earlier commit

    def publish(self, commit, files):
        """Moves `main` to a new commit that changes these files. The earlier commit can still be fetched."""
        self._earlier[self.commit] = self.files
        self.files = self.files | files
        self.commit = commit

    async def __call__(self, request, seen):
        status = self.statuses.pop(0) if self.statuses and self.repository in request.path else None
        if status:
            return web.Response(status=status, headers={"Retry-After": "0"})
        if request.path.startswith(f"/api/models/{self.repository}/tree/"):
            return web.json_response([self._entry(name, data) for name, data in self.files.items()])
        found = re.fullmatch(rf"/{self.repository}/resolve/(\w+)/(.+)", request.path)
        if not found or found[2] not in self.files:
            return web.Response(status=404, headers={"X-Error-Code": "RepoNotFound"})
        revision, name = found.groups()
        commit = revision if revision in self._earlier else self.commit
        data = self._earlier.get(commit, self.files)[name]
        headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
        if request.method == "HEAD":
            return web.Response(headers=headers | {"Content-Length": str(self.claimed_size or len(data))})
        rest = (data[::-1] if self.corrupts else data)[request.http_range]
        response = web.StreamResponse(status=206, headers=headers | {"Content-Length": str(len(rest))})
        await response.prepare(request)
        self.sent_names.append(name)
        self.on_send(name)
        self.sent_bytes += len(rest[: self.stall_after])
        await response.write(rest[: self.stall_after])
        if self.stall_after:
            await asyncio.Event().wait()
        return response

    def _entry(self, name, data):
        return {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}


if __name__ == "__main__":  # hub.py PORT REPOSITORY NAME FILE
    port, repository, name, file = sys.argv[1:]
    hub = Hub(repository, {name: Path(file).read_bytes()})
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", partial(hub.__call__, seen=None))
    web.run_app(app, host="127.0.0.1", port=int(port))
