"""Serves the routes for admin actions, which the command line and the dashboard use."""

import time
from collections.abc import Awaitable, Callable, Collection
from math import inf
from typing import Annotated

import msgspec
from aiohttp import web

from llamasup.api.access import rights_of
from llamasup.api.body_reader import BodyReader
from llamasup.api.replies import json_reply
from llamasup.config.units import parse_duration
from llamasup.dispatch.dispatcher import Dispatcher
from llamasup.errors import Code, Problem, Refusal, errors_in
from llamasup.fleet import admin, loads
from llamasup.fleet.fleet import Fleet

Reload = Callable[[Collection[str]], Awaitable[list[Problem]]]


class _Fields(msgspec.Struct, forbid_unknown_fields=True):
    pass


class _Load(_Fields):
    model: str
    wait: bool = True


class _Unload(_Fields):
    model: str | None = None
    wait: bool = True


class _Pause(_Fields):
    duration: str | None = None


class _Lend(_Fields):
    duration: str | None = None
    # The name of the command that borrows the GPU. It is only for display.
    command: Annotated[str, msgspec.Meta(min_length=1, max_length=200)] | None = None


class _Renew(_Fields):
    borrower: str


class _Reclaim(_Fields):
    borrower: str | None = None


class _Cancel(_Fields):
    id: str


class _Wake(_Fields):
    host: str


class _Divert(_Fields):
    pool: str
    to: str | None


class _Maintenance(_Fields):
    target: str
    on: bool = True


class AdminRoutes:
    def __init__(self, fleet: Fleet, dispatcher: Dispatcher, bodies: BodyReader, reload: Reload) -> None:
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._bodies = bodies
        self._do_reload = reload

    def client_routes(self) -> list[web.RouteDef]:
        return [web.post("/admin/cancel", self._cancel), web.get("/admin/rights", self._rights)]

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/admin/reload", self._reload),
            web.post("/admin/load", self._load),
            web.post("/admin/unload", self._unload),
            web.post("/admin/pause", self._pause),
            web.post("/admin/resume", self._resume),
            web.post("/admin/lend", self._lend),
            web.post("/admin/renew", self._renew),
            web.post("/admin/reclaim", self._reclaim),
            web.post("/admin/wake", self._wake),
            web.post("/admin/divert", self._divert),
            web.post("/admin/maintenance", self._maintenance),
        ]

    async def _reload(self, request: web.Request) -> web.Response:
        problems = await self._do_reload(request.query.getall("emptied", []))
        applied = not errors_in(problems)
        answer = {"applied": applied, "problems": [problem.as_json() for problem in problems]}
        return json_reply(answer, 200 if applied else 422)

    async def _load(self, request: web.Request) -> web.Response:
        fields = await self._bodies.fields(request, _Load)
        if not fields.wait:
            return json_reply({"actions": [await loads.start_load(self._fleet, fields.model)]}, 202)
        target = await loads.load(self._fleet, fields.model)
        return json_reply({"loaded": str(target)})

    async def _unload(self, request: web.Request) -> web.Response:
        fields = await self._bodies.fields(request, _Unload)
        if not fields.wait:
            return json_reply({"actions": await loads.start_unloads(self._fleet, fields.model)}, 202)
        targets = await loads.unload(self._fleet, fields.model)
        return json_reply({"unloaded": list(map(str, targets))})

    async def _rights(self, request: web.Request) -> web.Response:
        rights = rights_of(request)
        return json_reply({"name": rights.name, "admin": rights.is_admin})

    async def _pause(self, request: web.Request) -> web.Response:
        fields = await self._bodies.fields(request, _Pause)
        await admin.pause(self._fleet, _end_of(fields.duration))
        return json_reply(self._fleet.pauser.view())

    async def _resume(self, request: web.Request) -> web.Response:
        await admin.resume(self._fleet)
        return json_reply(self._fleet.pauser.view())

    async def _lend(self, request: web.Request) -> web.Response:
        fields = await self._bodies.fields(request, _Lend)
        if fields.command and fields.duration is not None:
            raise Refusal(Code.BAD_REQUEST, "Give a duration or a command, and not both.")
        return json_reply(await self._fleet.host.lender.lend(_end_of(fields.duration), fields.command))

    async def _renew(self, request: web.Request) -> web.Response:
        fields = await self._bodies.fields(request, _Renew)
        self._fleet.host.lender.renew(fields.borrower)
        return json_reply(self._fleet.host.lender.view())

    async def _reclaim(self, request: web.Request) -> web.Response:
        fields = await self._bodies.fields(request, _Reclaim)
        await self._fleet.host.lender.reclaim(fields.borrower)
        return json_reply(self._fleet.host.lender.view())

    async def _cancel(self, request: web.Request) -> web.Response:
        fields = await self._bodies.fields(request, _Cancel)
        rights = rights_of(request)
        if not (rights.is_admin and self._fleet.actions.call_off(fields.id)):
            self._dispatcher.cancel(fields.id, rights)
        return json_reply({"cancelled": fields.id})

    async def _wake(self, request: web.Request) -> web.Response:
        fields = await self._bodies.fields(request, _Wake)
        return json_reply({"host": fields.host, "sent": await self._fleet.waker.wake(fields.host)})

    async def _divert(self, request: web.Request) -> web.Response:
        fields = await self._bodies.fields(request, _Divert)
        await admin.divert(self._fleet, fields.pool, fields.to)
        return json_reply({"diverts": self._fleet.overrides.diverts})

    async def _maintenance(self, request: web.Request) -> web.Response:
        fields = await self._bodies.fields(request, _Maintenance)
        await admin.set_maintenance(self._fleet, fields.target, is_on=fields.on)
        answer: dict[str, object] = {"maintenance": sorted(self._fleet.overrides.maintenance)}
        elsewhere = None if fields.on else admin.maintenance_elsewhere(self._fleet, fields.target)
        if elsewhere:
            answer["elsewhere"] = elsewhere
        return json_reply(answer)


def _end_of(duration: str | None) -> float:
    """Returns the Unix time that is `duration` from now, or infinity if `duration` is None."""
    try:
        return inf if duration is None else time.time() + parse_duration(duration)
    except ValueError as error:
        raise Refusal(Code.BAD_REQUEST, f"duration: {error}.") from None
