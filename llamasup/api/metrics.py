"""`GET /metrics`."""

from aiohttp import web

from llamasup.api.admin import Status
from llamasup.dispatch.dispatcher import Dispatcher
from llamasup.reports.tally import Tally

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Metrics:
    def __init__(self, dispatcher: Dispatcher, status: Status) -> None:
        self._dispatcher, self._read_status = dispatcher, status
        self._tally = Tally(dispatcher.fleet)

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/metrics", self._scrape)]

    async def _scrape(self, request: web.Request) -> web.Response:
        from llamasup.reports.metrics import Scrape  # a daemon that nobody scrapes never loads prometheus_client

        scrape = Scrape(self._dispatcher, self._tally, await self._read_status())
        return web.Response(body=scrape.as_text(), headers={"Content-Type": CONTENT_TYPE})
