"""The faults that the soak draws from outside the daemons: a provider's errors, and troubles of the host."""

import random
import resource
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
from aiohttp import web

from tests.rig.daemon import Daemon
from tests.rig.parts import TINY
from tests.rig.small_disk import SmallDisk
from tests.rig.upstream import Seen, Upstream, begin_stream, chunk

PROVIDER_FAULTS = ("402", "403", "404", "429", "500", "503", "an error under 200", "an error event", "a late error")
FAULTY_SHARE = 0.3
_ERROR = b'{"error": {"message": "trouble", "code": "providers_own"}}'
_DONE = b"data: [DONE]\n\n"


class Provider(Upstream):
    """Stands in for a cloud provider, which gets a share of its answers wrong until `is_faulty` is cleared."""

    def __init__(self, seed: int, counts: Counter[str]) -> None:
        super().__init__(self._behave)
        self.is_faulty = True
        self._dice = random.Random(seed)
        self._counts = counts

    async def _behave(self, request: web.Request, seen: Seen) -> web.StreamResponse:
        self.seen.clear()  # which would keep every large body
        body = seen.body
        if not self.is_faulty or self._dice.random() > FAULTY_SHARE:
            usage = b'{"choices": [], "usage": {"completion_tokens": %d}}' % body["max_tokens"]
            if body.get("stream"):
                return await _stream(request, chunk("fine") + _event(usage) + _DONE)
            return web.json_response(body=usage)
        fault = self._dice.choice(PROVIDER_FAULTS if body.get("stream") else PROVIDER_FAULTS[:-2])
        self._counts[f"provider: {fault}"] += 1
        if fault == "an error event":
            return await _stream(request, _event(_ERROR) + _DONE)
        if fault == "a late error":
            return await _stream(request, chunk("half") + _event(_ERROR) + _DONE)
        return web.json_response(body=_ERROR, status=int(fault) if fault.isdecimal() else 200)


def _event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


async def _stream(request: web.Request, events: bytes) -> web.StreamResponse:
    response = await begin_stream(request)
    await response.write(events)
    return response


@contextmanager
def full_disk(disk: SmallDisk) -> Iterator[None]:
    disk.fill()
    try:
        yield
    finally:
        disk.make_room()


@contextmanager
def loan(daemon: Daemon) -> Iterator[None]:
    """Lends the GPU. The loan has a time, since its daemon may be down when it should be reclaimed."""
    with suppress(httpx.TransportError):
        daemon.admin("lend", duration="15s")
    yield
    with suppress(httpx.TransportError):
        daemon.admin("reclaim")


@contextmanager
def no_descriptors(daemon: Daemon) -> Iterator[None]:
    """Lets the daemon open nothing new. If it is restarted meanwhile, the new one is left alone."""
    process = None
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(daemon.process.pid)
        limits = process.rlimit(resource.RLIMIT_NOFILE)
        process.rlimit(resource.RLIMIT_NOFILE, (3, hard))
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            if process and process.is_running():
                process.rlimit(resource.RLIMIT_NOFILE, limits)


@contextmanager
def changed_weights(weights: Path, size: int | None) -> Iterator[None]:
    """Cuts the file to this size, or with no size deletes it. Afterwards a new copy takes its place."""
    draft = weights.with_suffix(".draft")
    if size is None:
        weights.unlink()
    else:
        draft.write_bytes(TINY.read_bytes()[:size])
        draft.replace(weights)
    try:
        yield
    finally:
        shutil.copy(TINY, draft)
        draft.replace(weights)
