"""Serves OpenAI's Batch API, and an extra route that returns the results that a batch has so far."""

from typing import Annotated, Literal

from aiohttp import web
from msgspec import Meta, Struct

from llamasup.api.access import rights_of
from llamasup.api.body_reader import BodyReader
from llamasup.api.files import SHORTEST_KEEP_SECONDS, id_in, page_reply, page_wanted, send_jsonl
from llamasup.api.replies import json_reply
from llamasup.batch.objects import KEPT_SECONDS, Batch
from llamasup.batch.runner import Runner
from llamasup.batch.views import batch_object
from llamasup.config.endpoints import ENDPOINTS
from llamasup.errors import Code, Refusal
from llamasup.protocol.json import Json

BATCHED_PATHS = tuple(endpoint.path for endpoint in ENDPOINTS if endpoint.may_be_batched)
DEFAULT_PAGE = 20
LARGEST_PAGE = 100

_Key = Annotated[str, Meta(max_length=64)]
_Value = Annotated[str, Meta(max_length=512)]


class _Expiry(Struct):
    seconds: Annotated[int, Meta(ge=SHORTEST_KEEP_SECONDS, le=KEPT_SECONDS)]
    anchor: Literal["created_at"] = "created_at"


class _Create(Struct):
    input_file_id: str
    endpoint: str
    completion_window: str = "24h"
    metadata: Annotated[dict[_Key, _Value], Meta(max_length=16)] | None = None
    output_expires_after: _Expiry | None = None


class BatchRoutes:
    def __init__(self, runner: Runner, bodies: BodyReader) -> None:
        self._runner = runner
        self._ledger = runner.ledger
        self._bodies = bodies

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/batches", self._create),
            web.get("/v1/batches", self._list),
            web.get("/v1/batches/{id}", self._retrieve),
            web.post("/v1/batches/{id}/cancel", self._cancel),
            web.get("/v1/batches/{id}/results", self._results, allow_head=False),
        ]

    async def _create(self, request: web.Request) -> web.Response:
        fields = await self._bodies.fields(request, _Create)
        if fields.endpoint not in BATCHED_PATHS:
            paths = ", ".join(BATCHED_PATHS)
            raise Refusal(Code.BAD_REQUEST, f"endpoint '{fields.endpoint[:80]}' is not one of {paths}.")
        if fields.completion_window != "24h":
            raise Refusal(Code.BAD_REQUEST, "completion_window must be 24h. Paused time does not count toward it.")
        keep_seconds = fields.output_expires_after.seconds if fields.output_expires_after else KEPT_SECONDS
        batch = await self._runner.create(
            fields.input_file_id, fields.endpoint, fields.metadata, keep_seconds, rights_of(request)
        )
        return json_reply(self._view(batch))

    async def _list(self, request: web.Request) -> web.Response:
        after, limit = page_wanted(request, DEFAULT_PAGE, LARGEST_PAGE)
        return page_reply(list(map(self._view, await self._ledger.page(after, limit + 1, rights_of(request)))), limit)

    async def _retrieve(self, request: web.Request) -> web.Response:
        return json_reply(self._view(await self._ledger.get(id_in(request), rights_of(request))))

    async def _cancel(self, request: web.Request) -> web.Response:
        return json_reply(self._view(await self._runner.cancel(id_in(request), rights_of(request))))

    async def _results(self, request: web.Request) -> web.StreamResponse:
        batch = await self._ledger.get(id_in(request), rights_of(request))
        # Refuse if the output file or the error file was deleted. The remaining one would look like all the results.
        for file_id in filter(None, (batch.output_file_id, batch.error_file_id)):
            await self._runner.files.get(file_id, rights_of(request))
        size = batch.output_bytes + batch.error_bytes if batch.status.has_ended else None
        return await send_jsonl(request, self._ledger.records(batch.id), size)

    def _view(self, batch: Batch) -> Json:
        return batch_object(batch, self._runner.progress(batch))
