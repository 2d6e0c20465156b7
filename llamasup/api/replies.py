"""Answers of our own."""

from collections.abc import Mapping

import msgspec
from aiohttp import web

from llamasup.backends.relay import ERROR_HEADER
from llamasup.errors import Code, Refusal
from llamasup.protocol.dialects import dialect_of


def json_reply(data: object, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(body=msgspec.json.encode(data), status=status, headers=headers, content_type="application/json")


def printable(text: str) -> str:
    """aiohttp keeps the bytes of a header that is not UTF-8 as surrogates, which nothing else can write."""
    return text.encode(errors="replace").decode()


def refusal_reply(request: web.Request, refusal: Refusal, headers: Mapping[str, str] | None = None) -> web.Response:
    # Both official SDKs obey x-should-retry before they look at the status.
    ours = {ERROR_HEADER: str(refusal.code), "x-should-retry": str(refusal.is_retryable).lower()}
    if refusal.code is Code.INVALID_API_KEY and "text/html" in request.headers.get("Accept", ""):
        ours["WWW-Authenticate"] = 'Basic realm="llamasup: any user name, and an API key as the password"'
    body = dialect_of(request.path).error_body(Refusal(refusal.code, printable(refusal.message)))
    return json_reply(body, refusal.status, {**ours, **(headers or {})})
