"""Builds the HTTP responses that come from llamasup itself rather than from a model."""

from collections.abc import Mapping
from math import ceil

import msgspec
from aiohttp import web

from llamasup.api.access import NotAnAdmin
from llamasup.config.endpoints import ENDPOINT_AT
from llamasup.errors import Code, Refusal
from llamasup.protocol.dialects import dialect_of
from llamasup.protocol.headers import ERROR_HEADER

_ASK_FOR_A_KEY = {"WWW-Authenticate": 'Basic realm="llamasup: any user name, and an API key as the password"'}
_SIGN_IN = "This page needs a key. Reload it, and give any user name, with an API key as the password."


def json_reply(data: object, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(body=msgspec.json.encode(data), status=status, headers=headers, content_type="application/json")


def printable(text: str) -> str:
    """Replaces any surrogates in `text`, so that it can be encoded as UTF-8.

    aiohttp represents the bytes of a header that are not valid UTF-8 as surrogates.
    """
    return text.encode(errors="replace").decode()


def refusal_reply(request: web.Request, refusal: Refusal, headers: Mapping[str, str] | None = None) -> web.Response:
    # OpenAI's and Anthropic's SDKs obey x-should-retry before they look at the status.
    ours = {ERROR_HEADER: str(refusal.code), "x-should-retry": str(refusal.is_retryable).lower()}
    if refusal.seconds_left:
        ours["Retry-After"] = str(ceil(refusal.seconds_left))
    if refusal.code is Code.INVALID_API_KEY and "text/html" in request.headers.get("Accept", ""):
        ours |= _ASK_FOR_A_KEY
    if request.path == "/" and "text/html" in request.headers.get("Accept", ""):  # a person, in a browser
        text = _SIGN_IN if refusal.code is Code.INVALID_API_KEY else printable(refusal.message)
        if isinstance(refusal, NotAnAdmin):
            # After a 403 the browser would keep sending this key, and never ask for another.
            return web.Response(text=text, status=401, headers=ours | _ASK_FOR_A_KEY)
        return web.Response(text=text, status=refusal.status, headers=ours)
    body = dialect_of(ENDPOINT_AT.get(request.path)).error_body(Refusal(refusal.code, printable(refusal.message)))
    return json_reply(body, refusal.status, {**ours, **(headers or {})})
