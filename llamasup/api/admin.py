"""The admin API, which the commands and the dashboard use."""

import time
from collections.abc import Awaitable, Callable
from math import inf

import msgspec
from aiohttp import web

from llamasup.api.body_reader import Intake
from llamasup.api.replies import json_reply
from llamasup.backends.peer import HEARTBEAT_PATH
from llamasup.config.units import parse_duration
from llamasup.dispatch.dispatcher import Dispatcher
from llamasup.errors import Code, Problem, Refusal, errors_in
from llamasup.fleet import admin as steering
from llamasup.reports import probe as probing
from llamasup.reports.status import Json, heartbeat, pause_status

Reload = Callable[[], Awaitable[list[Problem]]]
Status = Callable[[], Awaitable[Json]]


class _Fields(msgspec.Struct, forbid_unknown_fields=True):
    pass


class _Load(_Fields):
    model: str


class _Unload(_Fields):
    model: str | None = None


class _Pause(_Fields):
    duration: str | None = None


class _Divert(_Fields):
    pool: str
    to: str | None


class _Maintenance(_Fields):
    target: str
    on: bool = True


class Admin:
    def __init__(self, dispatcher: Dispatcher, intake: Intake, status: Status, reload: Reload) -> None:
        self._dispatcher, self._fleet, self._intake = dispatcher, dispatcher.fleet, intake
        self._read_status, self._do_reload = status, reload

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/admin/status", self._status),
            web.get(HEARTBEAT_PATH, self._heartbeat),
            web.post("/admin/reload", self._reload),
            web.post("/admin/load", self._load),
            web.post("/admin/unload", self._unload),
            web.post("/admin/pause", self._pause),
            web.post("/admin/resume", self._resume),
            web.post("/admin/divert", self._divert),
            web.post("/admin/maintenance", self._maintenance),
            web.get("/admin/probe", self._survey),
            web.post("/admin/probe", self._probe),
        ]

    async def _status(self, request: web.Request) -> web.Response:
        return json_reply(await self._read_status())

    async def _heartbeat(self, request: web.Request) -> web.Response:
        return json_reply(heartbeat(self._fleet), 503 if self._dispatcher.is_stopping else 200)

    async def _reload(self, request: web.Request) -> web.Response:
        problems = await self._do_reload()
        applied = not errors_in(problems)
        return json_reply({"applied": applied, "problems": [p.as_json() for p in problems]}, 200 if applied else 422)

    async def _load(self, request: web.Request) -> web.Response:
        server, model = steering.own_target(self._fleet, (await self._intake.fields(request, _Load)).model)
        await server.load(model)
        return json_reply({"loaded": f"{server.controller.name}/{model}"})

    async def _unload(self, request: web.Request) -> web.Response:
        name = (await self._intake.fields(request, _Unload)).model
        return json_reply({"unloaded": await steering.unload(self._fleet, name)})

    async def _pause(self, request: web.Request) -> web.Response:
        duration = (await self._intake.fields(request, _Pause)).duration
        try:
            until = inf if duration is None else time.time() + parse_duration(duration)
        except ValueError as error:
            raise Refusal(Code.BAD_REQUEST, f"duration: {error}.") from None
        await self._fleet.change_overrides(paused_until=until)
        await self._fleet.pauser.wait_until_frozen()
        return json_reply(pause_status(self._fleet))

    async def _resume(self, request: web.Request) -> web.Response:
        await self._fleet.change_overrides(paused_until=0)
        return json_reply(pause_status(self._fleet))

    async def _divert(self, request: web.Request) -> web.Response:
        fields = await self._intake.fields(request, _Divert)
        await steering.divert(self._fleet, fields.pool, fields.to)
        return json_reply({"diverts": self._fleet.overrides.diverts})

    async def _maintenance(self, request: web.Request) -> web.Response:
        fields = await self._intake.fields(request, _Maintenance)
        await steering.set_maintenance(self._fleet, fields.target, is_on=fields.on)
        return json_reply({"maintenance": sorted(self._fleet.overrides.maintenance)})

    async def _survey(self, request: web.Request) -> web.Response:
        return json_reply(probing.survey(self._dispatcher, request.query.get("name")))

    async def _probe(self, request: web.Request) -> web.Response:
        return json_reply(await probing.ask(self._dispatcher, await self._intake.fields(request, probing.Question)))
