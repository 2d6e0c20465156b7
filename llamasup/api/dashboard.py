"""Serves the dashboard at `/`, and the event stream that keeps it up to date.

A *picture* is a snapshot of all the data on the page. Pictures are not queued: each viewer's handler fetches the latest
picture after it has written the previous one. So a slow viewer only skips pictures, and no picture is built while there
is no viewer.
"""

import asyncio
import time
from contextlib import suppress
from functools import cache
from importlib.resources import files
from itertools import chain, islice
from math import inf
from pathlib import PurePath

import msgspec
from aiohttp import web
from msgspec.structs import asdict

from llamasup.api.access import Access
from llamasup.api.reports import ReadStatus
from llamasup.dispatch.dispatcher import Dispatcher
from llamasup.errors import Code, Refusal
from llamasup.fleet.fleet import Fleet
from llamasup.history.trace import Trace
from llamasup.policy.rights import ANYTHING
from llamasup.protocol.views.explain import NameExplanation
from llamasup.protocol.views.history import By
from llamasup.protocol.views.requests import RequestView
from llamasup.reports.explain import Explainer
from llamasup.reports.past import usage_view
from llamasup.reports.requests import request_view
from llamasup.reports.timeline import TIMELINE_KINDS, Timeline
from llamasup.system.logs import Tail

MAX_VIEWERS = 16
REFRESH_SECONDS = 1
SHOWN_ENDED = 30
# How many stored requests are searched for ones that are not batch lines. It exceeds the lines of the largest batch,
# but is limited because the daemon's start waits for the search.
SEARCHED_REQUESTS = 60_000
USAGE_SECONDS = 24 * 3600
USAGE_REFRESH_SECONDS = 5

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_PAGE_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-store", "X-Accel-Buffering": "no"}

Picture = dict[str, bytes]  # one encoded event for each part of the page


class Dashboard:
    def __init__(
        self, fleet: Fleet, dispatcher: Dispatcher, access: Access, read_status: ReadStatus, log_tail: Tail
    ) -> None:
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._access = access
        self._read_status = read_status
        self._log_tail = log_tail
        self._timeline = Timeline()
        self._started = time.time()
        self._known_since = self._started
        self._viewers: set[asyncio.Transport] = set()
        self._picture: Picture = {}
        self._stale_at = -inf
        self._earlier_requests: list[Trace] = []  # requests from before this daemon started, the newest first
        self._usage: dict[str, object] | None = None
        self._usage_stale_at = -inf
        self._drawing = asyncio.Lock()
        self._is_closed = False
        self._fleet.history.event_listeners.append(self._timeline.on_event)

    def routes(self) -> list[web.RouteDef]:
        page = [web.get(path, self._file) for path in ("/", "/page/{name}")]
        return [*page, web.get("/admin/live", self._live, allow_head=False)]

    async def recall(self) -> None:
        """Fills the timeline and the list of requests from the history that was stored before this daemon started."""
        for event in await self._fleet.records.recall(TIMELINE_KINDS):
            self._known_since = min(self._known_since, event.at)
            self._timeline.on_event(event)
        with suppress(Refusal):
            self._earlier_requests = await self._fleet.records.ask(
                lambda database: database.without_batch_lines(SHOWN_ENDED, SEARCHED_REQUESTS)
            )

    def close(self) -> None:
        """Disconnects all viewers, so that they do not delay the daemon's stop. The page reconnects by itself."""
        self._is_closed = True
        for viewer in self._viewers:
            viewer.abort()

    async def _file(self, request: web.Request) -> web.Response:
        name = request.match_info.get("name", "index.html")
        if name not in _page_files():
            raise Refusal(Code.NOT_FOUND, "The dashboard has no such file.")
        kind = _TYPES[PurePath(name).suffix]
        return web.Response(body=_page_files()[name], content_type=kind, charset="utf-8", headers=_PAGE_HEADERS)

    async def _live(self, request: web.Request) -> web.StreamResponse:
        viewer = request.transport
        if self._is_closed or not viewer:
            raise Refusal(Code.SHUTTING_DOWN, "llamasup is stopping.")
        if len(self._viewers) >= MAX_VIEWERS:
            raise Refusal(Code.QUEUE_FULL, f"{MAX_VIEWERS} dashboards are open, which is the limit. Close one.")
        self._viewers.add(viewer)
        try:
            response = web.StreamResponse(headers=_STREAM_HEADERS)
            sent: Picture = {}
            await response.prepare(request)
            while True:
                picture = await self._latest()
                self._access.check(request)  # checked each time, since a reload may have revoked the viewer's key
                await response.write(b"".join(event for part, event in picture.items() if sent.get(part) != event))
                sent = picture
                await asyncio.sleep(self._stale_at - time.monotonic() + 0.01)
        finally:
            self._viewers.remove(viewer)

    async def _latest(self) -> Picture:
        """Returns the current picture, and rebuilds it first if it is stale. All viewers share the same picture."""
        async with self._drawing:
            if time.monotonic() >= self._stale_at:
                parts = {
                    "pools": await self._pools(),
                    "requests": self._requests(),
                    "timeline": self._timeline.lanes(),
                    "usage": await self._latest_usage(),
                    "log": list(self._log_tail.lines),
                    "status": asdict(await self._read_status()) | self._times(),
                }
                self._picture = {part: _event(part, data) for part, data in parts.items()}
                self._stale_at = time.monotonic() + REFRESH_SECONDS
            return self._picture

    def _times(self) -> dict[str, float]:
        return {"now": time.time(), "started": self._started, "known_since": self._known_since}

    async def _latest_usage(self) -> dict[str, object] | None:
        """Returns the last day's usage, or None if no history is available.

        If the database is too slow to answer, this returns the previous result.
        """
        if time.monotonic() >= self._usage_stale_at:
            self._usage_stale_at = time.monotonic() + USAGE_REFRESH_SECONDS
            since = time.time() - USAGE_SECONDS
            try:
                async with asyncio.timeout(REFRESH_SECONDS):
                    clients = await usage_view(self._fleet, By.CLIENT, since, ANYTHING)
                    hours = await self._fleet.records.ask(lambda database: database.hours(since))
                self._usage = {"clients": clients.rows, "hours": hours}
            except Refusal:
                self._usage = None
            except TimeoutError:
                pass
        return self._usage

    async def _pools(self) -> list[NameExplanation]:
        pools = []
        for name in self._fleet.settings.config.pools:
            with suppress(Refusal):  # a reload may have just removed the pool
                pools.append(Explainer(self._fleet, self._dispatcher, name).view(with_events=False))
            await asyncio.sleep(0)  # yield to the event loop, so that many pools do not delay requests
        return pools

    def _requests(self) -> list[RequestView]:
        """Returns the most recently ended requests.

        Running requests, waiting requests and batches are in the picture's `status` part instead.
        """
        traces = chain(reversed(self._fleet.history.finished), self._earlier_requests)
        return [request_view(self._fleet, trace) for trace in islice(traces, SHOWN_ENDED)]


def _event(name: str, data: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), msgspec.json.encode(data))


@cache
def _page_files() -> dict[str, bytes]:
    """Returns the page's files. They are read together, so that an upgrade on disk cannot mix two versions."""
    folder = files("llamasup.api") / "page"
    return {file.name: file.read_bytes() for file in folder.iterdir() if PurePath(file.name).suffix in _TYPES}
