"""Serves the routes that manage models and keys, by running the matching `llamasup` command as a subprocess.

A subprocess keeps model downloads out of the daemon. A daemon that runs as a system service cannot write its config, so
there a route that would change a file tells the admin to run the command on the host.
"""

import asyncio
import signal
import subprocess
import sys
from contextlib import suppress

import msgspec
from aiohttp import web

from llamasup.api.access import Access
from llamasup.api.body_reader import BodyReader
from llamasup.api.replies import json_reply
from llamasup.errors import Code, Refusal
from llamasup.fleet.fleet import Fleet
from llamasup.protocol.json import Json
from llamasup.reports.keys import key_views


class _Add(msgspec.Struct, forbid_unknown_fields=True):
    source: str
    name: str | None = None
    server: str | None = None
    dry_run: bool = False


class _Remove(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    weights: bool = False


class _Key(msgspec.Struct, forbid_unknown_fields=True):
    name: str


class FileChangeRoutes:
    def __init__(self, fleet: Fleet, access: Access, bodies: BodyReader) -> None:
        self._fleet = fleet
        self._access = access
        self._bodies = bodies
        self._running = asyncio.Lock()

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/admin/models", self._models, allow_head=False),
            web.post("/admin/add", self._add),
            web.post("/admin/remove", self._remove),
            web.get("/admin/keys", self._keys),
            web.post("/admin/keys/{verb:add|remove}", self._change_key),
        ]

    async def _models(self, request: web.Request) -> web.Response:
        return await self._run(request, ["models"], [])

    async def _add(self, request: web.Request) -> web.Response:
        fields = await self._bodies.fields(request, _Add)
        options = [f"--{name}={value}" for name, value in (("name", fields.name), ("server", fields.server)) if value]
        return await self._run(request, ["add", *options, *(["--dry-run"] if fields.dry_run else [])], [fields.source])

    async def _remove(self, request: web.Request) -> web.Response:
        fields = await self._bodies.fields(request, _Remove)
        return await self._run(request, ["remove", *(["--weights", "--yes"] if fields.weights else [])], [fields.name])

    async def _keys(self, request: web.Request) -> web.Response:
        return json_reply({"keys": key_views(self._fleet.settings)})

    async def _change_key(self, request: web.Request) -> web.Response:
        fields = await self._bodies.fields(request, _Key)
        verb = request.match_info["verb"]
        is_agreed = verb == "add" and request.query.get("yes") == "true"
        return await self._run(request, ["key", verb, *(["--yes"] if is_agreed else [])], [fields.name])

    async def _run(self, request: web.Request, words: list[str], arguments: list[str]) -> web.Response:
        self._access.check_is_trusted(request)
        if any("\0" in word for word in (*words, *arguments)):
            raise Refusal(Code.BAD_REQUEST, "A name cannot hold a null character.")
        if self._running.locked():
            raise Refusal(Code.QUEUE_FULL, "Another command on models or keys is running. Try again when it has ended.")
        settings = self._fleet.settings
        options = ["--json", f"--config={settings.document.path}", "--url="]
        if words[0] != "key":
            options.append(f"--host={settings.host}")
        async with self._running:
            status, output = await _output_of([sys.executable, "-m", "llamasup", *words, *options, "--", *arguments])
        with suppress(msgspec.DecodeError):
            answer = msgspec.json.decode(output, type=Json)
            if status:
                raise Refusal(Code.BAD_REQUEST, str(answer.get("error")))
            return json_reply(answer)
        raise Refusal(Code.INTERNAL_ERROR, f"`llamasup {words[0]}` ended with status {status}. Run it on the host.")


async def _output_of(command: list[str]) -> tuple[int, bytes]:
    """Runs a command, and returns its exit status and its standard output.

    If this task is cancelled, as when the client disconnects, the command gets SIGINT and undoes its partial changes.
    """
    process = await asyncio.create_subprocess_exec(
        *command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    try:
        output, _ = await process.communicate()
        return await process.wait(), output
    finally:
        with suppress(ProcessLookupError):
            process.send_signal(signal.SIGINT)
        await process.wait()  # otherwise its rollback could overwrite the next command's change
