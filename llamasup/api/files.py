"""Serves OpenAI's Files API. Uploads and downloads are streamed in pieces, and never held whole in memory."""

import asyncio
from collections.abc import AsyncIterator, Callable
from email.message import Message

from aiohttp import BodyPartReader, web
from aiohttp.http import HttpProcessingError

from llamasup.api.access import rights_of
from llamasup.api.body_reader import SLOWEST_BYTES_PER_SECOND
from llamasup.api.replies import json_reply, printable
from llamasup.batch.files import MAX_FILES, Files, Upload
from llamasup.batch.objects import KEPT_SECONDS, File
from llamasup.batch.runner import Runner
from llamasup.batch.views import file_object
from llamasup.config.units import KIB, show_duration
from llamasup.errors import Code, Refusal
from llamasup.protocol.json import Json

SHORTEST_KEEP_SECONDS = 3600
PIECE_BYTES = 256 * KIB
MAX_FIELD_BYTES = 255
MAX_PARTS = 16
FORM_BYTES = 4 * KIB  # roughly the most bytes that multipart encoding adds to the uploaded file

_HOW = "Send a multipart form with `purpose=batch` and one `file`"
_JSONL = {"Content-Type": "application/jsonl", "X-Content-Type-Options": "nosniff", "Content-Disposition": "attachment"}


class FileRoutes:
    def __init__(self, runner: Runner, client_timeout: Callable[[], float]) -> None:
        self._files = runner.files
        self._ledger = runner.ledger
        self._client_timeout = client_timeout

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/files", self._upload),
            web.get("/v1/files", self._list),
            web.get("/v1/files/{id}", self._retrieve),
            web.get("/v1/files/{id}/content", self._content, allow_head=False),
            web.delete("/v1/files/{id}", self._delete),
        ]

    async def _upload(self, request: web.Request) -> web.Response:
        if request.content_type != "multipart/form-data":
            raise Refusal(Code.BAD_REQUEST, f"{_HOW}.")
        at_least = max(0, (request.content_length or 0) - FORM_BYTES)
        self._files.check_room(at_least, at_least)
        async with self._files.receiving() as upload:
            fields = await _Form(self._files, upload, self._client_timeout()).read(request)
            if "file" not in fields or fields.get("purpose") != "batch":
                raise Refusal(Code.BAD_REQUEST, f"{_HOW}. Files are kept for batches only.")
            if fields.get("expires_after[anchor]", "created_at") != "created_at":
                raise Refusal(Code.BAD_REQUEST, "expires_after[anchor] must be created_at.")
            name = "expires_after[seconds]"
            seconds = whole_number(name, fields.get(name, str(KEPT_SECONDS)), SHORTEST_KEEP_SECONDS, KEPT_SECONDS)
            file = await self._files.keep(upload, fields["file"], seconds, rights_of(request).name)
            return json_reply(file_object(file))

    async def _list(self, request: web.Request) -> web.Response:
        after, limit = page_wanted(request, MAX_FILES, MAX_FILES)
        order = request.query.get("order", "desc")
        if order not in ("asc", "desc"):
            raise Refusal(Code.BAD_REQUEST, "order must be asc or desc.")
        purpose = printable(request.query.get("purpose", "")) or None
        files = await self._files.page(purpose, after, limit + 1, rights_of(request), newest_first=order == "desc")
        return page_reply(list(map(file_object, files)), limit)

    async def _retrieve(self, request: web.Request) -> web.Response:
        return json_reply(file_object(await self._files.get(id_in(request), rights_of(request))))

    async def _delete(self, request: web.Request) -> web.Response:
        await self._files.delete(id_in(request), rights_of(request))
        return json_reply({"id": id_in(request), "object": "file", "deleted": True})

    async def _content(self, request: web.Request) -> web.StreamResponse:
        file = await self._files.get(id_in(request), rights_of(request))
        if file.batch_id:
            return await send_jsonl(request, self._ledger.records(file.batch_id, errors=file.holds_errors), file.bytes)
        return await send_jsonl(request, self._pieces(file), file.bytes)

    async def _pieces(self, file: File) -> AsyncIterator[bytes]:
        for offset in range(0, file.bytes, PIECE_BYTES):
            yield await self._files.read(file, offset, PIECE_BYTES)


class _Form:
    """Reads the multipart form of one upload. It times out if the client stops sending or sends too slowly."""

    def __init__(self, files: Files, upload: Upload, timeout: float) -> None:
        self._files = files
        self._upload = upload
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._started = self._loop.time()
        self._deadline = asyncio.timeout(timeout)

    async def read(self, request: web.Request) -> dict[str, str]:
        """Stores the file, and returns the form's fields, with the file's name as the value of `file`."""
        try:
            async with self._deadline:
                return await self._read_parts(request)
        except TimeoutError:
            text = f"The file came too slowly (client_timeout is {show_duration(self._timeout)})."
            raise Refusal(Code.REQUEST_TIMEOUT, text) from None
        except (ValueError, TypeError, AssertionError, RuntimeError, HttpProcessingError, web.RequestPayloadError):
            raise Refusal(Code.BAD_REQUEST, f"The form is malformed or cut short. {_HOW}.") from None

    async def _read_parts(self, request: web.Request) -> dict[str, str]:
        fields: dict[str, str] = {}
        async for part in await request.multipart():
            if not isinstance(part, BodyPartReader):
                raise Refusal(Code.BAD_REQUEST, f"{_HOW}, with no form inside it.")
            name, file_name = _names_of(part)
            if not name or name in fields or len(fields) >= MAX_PARTS:
                raise Refusal(Code.BAD_REQUEST, f"{_HOW}, and each field once.")
            if name == "file":
                await self._read_file(part)
                fields[name] = printable(file_name or "upload")[:MAX_FIELD_BYTES]
            else:
                fields[name] = await _read_field(part, name)
        return fields

    async def _read_file(self, part: BodyPartReader) -> None:
        while not part.at_eof():
            piece = await part.read_chunk(PIECE_BYTES)
            self._deadline.reschedule(None)  # a slow disk is not the client's fault
            await self._files.append(self._upload, piece)
            earned_until = self._started + self._upload.bytes / SLOWEST_BYTES_PER_SECOND
            self._deadline.reschedule(min(earned_until, self._loop.time()) + self._timeout)


def _names_of(part: BodyPartReader) -> tuple[str, str]:
    """Returns the name of the part's field, and the name of its file. Either is "" if the part has none."""
    if part.name:
        return part.name, part.filename or ""
    # aiohttp drops the whole Content-Disposition if a quoted value has more than one semicolon.
    headers = Message()
    headers["Content-Disposition"] = printable(part.headers.get("Content-Disposition", ""))
    return str(headers.get_param("name", "", header="Content-Disposition")), headers.get_filename("")


async def _read_field(part: BodyPartReader, name: str) -> str:
    value = b""
    while not part.at_eof():
        value += await part.read_chunk()
        if len(value) > MAX_FIELD_BYTES:
            raise Refusal(Code.BAD_REQUEST, f"The field '{name[:80]}' is too long. {_HOW}.")
    return value.decode(errors="replace")


async def send_jsonl(request: web.Request, pieces: AsyncIterator[bytes], size: int | None) -> web.StreamResponse:
    response = web.StreamResponse(headers=_JSONL)
    response.content_length = size
    sent = 0
    async for piece in pieces:
        # The headers are sent only after the first piece is read, so that a failed read can still get an error status.
        await response.prepare(request)
        await response.write(piece)
        sent += len(piece)
    if size is not None and sent != size:
        raise Refusal(Code.NOT_FOUND, "The file was deleted while it was being read.")
    return response


def id_in(request: web.Request) -> str:
    return printable(request.match_info["id"])


def page_wanted(request: web.Request, default: int, most: int) -> tuple[str | None, int]:
    """Returns the query's `after` and `limit`. A missing limit is `default`, and one above `most` is refused."""
    limit = whole_number("limit", request.query.get("limit", str(default)), 1, most)
    return printable(request.query.get("after", "")) or None, limit


def page_reply(items: list[Json], limit: int) -> web.Response:
    """Returns a response with the first `limit` of `items`, as one page of a list in OpenAI's format.

    The caller should fetch `limit + 1` items. The extra item is not sent, and only shows that another page follows.
    """
    data = items[:limit]
    ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
    return json_reply({"object": "list", "data": data, **ends, "has_more": len(items) > limit})


def whole_number(name: str, text: str, least: int, most: int) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 10 and least <= int(text) <= most):
        raise Refusal(Code.BAD_REQUEST, f"{name} must be a whole number from {least} to {most}.")
    return int(text)
