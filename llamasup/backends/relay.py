"""Sends one request to one upstream, and passes its answer on unchanged."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass

import aiohttp

from llamasup.config.units import MIB, show_duration, show_size
from llamasup.llama.faults import is_overflow
from llamasup.protocol.call import AttemptFailed, Call, Emit, Fault, Reply
from llamasup.protocol.dialects import dialect_of
from llamasup.protocol.usage import read_usage
from llamasup.system.timers import Deadline, Timers

MAX_ANSWER_BYTES = 512 * MIB  # of a plain answer, or of one event
ERROR_HEADER = "X-Llamasup-Error"

_PASSED_BACK = ("Content-Type", "Retry-After", ERROR_HEADER)
_KEPT_TAIL_BYTES = 2048
_PING = b": \r\n"


@dataclass(slots=True)
class Upstream:
    http: aiohttp.ClientSession
    url: str
    headers: dict[str, str]
    body: bytes
    first_event: float | None = None  # seconds; a plain answer is its own first event
    silence: float | None = None
    on_output: Callable[[int], None] = lambda events: None  # gets the number of events that came


class Unreachable(AttemptFailed):
    """No connection was made."""


def new_session(connect_seconds: float = 10, connector: aiohttp.TCPConnector | None = None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # A child drops an idle connection after 5 s, unannounced, so ours go first.
        connector=connector or aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
        timeout=aiohttp.ClientTimeout(connect=connect_seconds),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


async def relay(upstream: Upstream, call: Call, emit: Emit, timers: Timers) -> Reply:
    """Leaving early closes the connection, which is what makes llama.cpp stop working on the request."""
    headers = {
        **call.headers,
        "Accept-Encoding": "identity",  # a compressed stream is a buffered one
        "Content-Type": call.body.content_type,
        "X-Request-Id": call.trace.id,
        **upstream.headers,
    }
    name = call.trace.target
    try:
        with Deadline(timers) as deadline:
            deadline.allow(upstream.first_event)
            asking = upstream.http.post(upstream.url, data=upstream.body, headers=headers, allow_redirects=False)
            async with asking as response:
                passed = {header: response.headers[header] for header in _PASSED_BACK if header in response.headers}
                if response.status == 200 and passed.get("Content-Type", "").startswith("text/event-stream"):
                    return await _pass_events(response, passed, upstream, call, emit, deadline)
                if response.status == 200 and _is_streamed_audio(call, passed):
                    return await _pass_audio(response, passed, upstream, call, emit, deadline)
                body = await _read_whole(response)
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
        raise Unreachable(Fault.CRASHED, f"cannot connect to {name}: {connection_trouble(error)}") from None
    except aiohttp.ClientError as error:
        raise AttemptFailed(Fault.CRASHED, f"{name} broke off its answer ({type(error).__name__})") from None
    except TimeoutError:
        seconds = (upstream.silence if call.has_emitted else upstream.first_event) or 0
        raise AttemptFailed(Fault.BAD_ANSWER, f"dead air: {name} sent nothing for {show_duration(seconds)}") from None
    if response.status == 200:
        upstream.on_output(0)
        call.trace.usage = read_usage(body, body)
    return Reply(response.status, passed, body)


def connection_trouble(error: aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError) -> str:
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return "timed out"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return f"its certificate is not trusted ({getattr(error.certificate_error, 'verify_message', '')}); set ca_file"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed"
    return (os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror) or "no connection"


async def _read_whole(response: aiohttp.ClientResponse) -> bytes:
    chunks, size = [], 0
    while chunk := await response.content.readany():
        chunks.append(chunk)
        size += len(chunk)
        _check_size(size)
    return b"".join(chunks)


def _is_streamed_audio(call: Call, headers: dict[str, str]) -> bool:
    return call.body.is_streamed and headers.get("Content-Type", "").startswith("audio/")


async def _pass_audio(
    response: aiohttp.ClientResponse,
    headers: dict[str, str],
    upstream: Upstream,
    call: Call,
    emit: Emit,
    deadline: Deadline,
) -> Reply:
    """Sound has no terminator, so it is whole if its transfer ends in order."""
    while chunk := await response.content.readany():
        upstream.on_output(0)
        call.audio_type = headers["Content-Type"]
        call.has_emitted = True
        deadline.allow(None)
        await emit(chunk)
        deadline.allow(upstream.silence)
    return Reply(200, headers, None)


async def _pass_events(
    response: aiohttp.ClientResponse,
    headers: dict[str, str],
    upstream: Upstream,
    call: Call,
    emit: Emit,
    deadline: Deadline,
) -> Reply:
    """Only whole events go out, so that ours can go between them."""
    dialect = dialect_of(call.path)
    first = last = partial = b""
    while chunk := await _next_chunk(response):
        if chunk.strip(_PING):  # llama.cpp 1.0 goes on pinging from another thread while its decoding is stuck
            upstream.on_output(chunk.count(b"data:"))
        events, partial = _split_events(partial + chunk)
        if not events or not (first or b"data:" in events):
            continue  # a provider's own keep-alives are no answer
        if not first:
            if overflow := _overflow_in(events):
                return overflow
            first, call.has_emitted = events, True
            call.trace.first_token = time.monotonic() - call.trace.arrived
        last = last[-_KEPT_TAIL_BYTES:] + events
        if upstream.silence and b"data:" in events:
            deadline.allow(None)  # a slow client is not the upstream's fault
            await emit(events)
            deadline.allow(upstream.silence)
        else:
            await emit(events)
    if dialect.has_ended(partial) and response.content.is_eof() and not response.content.exception():
        last, call.has_emitted = last + partial, True  # some servers leave out the last blank line
        await emit(partial.rstrip() + b"\n\n")
    call.trace.usage = read_usage(first, last)
    if dialect.has_failed(last):
        return Reply(200, headers, None, last)
    if not dialect.has_ended(last):
        raise AttemptFailed(Fault.CRASHED, f"{call.trace.target} broke off its answer")
    return Reply(200, headers, None)


def _overflow_in(first_events: bytes) -> Reply | None:
    """Returns an overflow that came before any output as the plain error that it is, so that it can be run again."""
    data = first_events.partition(b"data:")[2].partition(b"\n")[0].strip()
    if not is_overflow(data):
        return None
    body = data if data.startswith(b'{"error"') else b'{"error":%b}' % data
    return Reply(500, {"Content-Type": "application/json; charset=utf-8"}, body)


async def _next_chunk(response: aiohttp.ClientResponse) -> bytes:
    """How the connection ends does not matter: the terminator alone says whether the answer is whole."""
    try:
        return await response.content.readany()
    except aiohttp.ClientError:
        return b""


def _split_events(data: bytes) -> tuple[bytes, bytes]:
    if data.endswith(b"\n\n"):
        return data, b""
    _check_size(len(data))
    end = max((found + len(mark) for mark in (b"\n\n", b"\r\n\r\n") if (found := data.rfind(mark)) >= 0), default=0)
    return data[:end], data[end:]


def _check_size(size: int) -> None:
    if size > MAX_ANSWER_BYTES:
        raise AttemptFailed(Fault.BAD_ANSWER, f"the answer is larger than {show_size(MAX_ANSWER_BYTES)}")
