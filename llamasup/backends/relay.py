"""Sends one request to one upstream, and passes its answer on.

An upstream is whatever answers the request: an instance on this host, a peer, or a `url` server.
"""

import asyncio
import os
import socket
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import aiohttp
import msgspec

from llamasup.backends.base import AttemptFailed, Exchange
from llamasup.config.units import MIB, show_duration, show_size
from llamasup.policy.attempts import Fault
from llamasup.policy.blame import Diagnosis
from llamasup.protocol.answers.requests import ends_in_the_stream
from llamasup.protocol.body import LARGE_BYTES
from llamasup.protocol.call import Reply
from llamasup.protocol.dialects import dialect_of
from llamasup.protocol.headers import JSON_ANSWER, PASSED_BACK, REQUEST_ID_HEADER
from llamasup.protocol.model_errors import ModelError, read_error, reports_an_error
from llamasup.protocol.stream import EventKind, Stream, StreamEvent, StreamState
from llamasup.protocol.usage import usage_in
from llamasup.system.timers import Deadline, Expired, Timers

MAX_ANSWER_BYTES = 512 * MIB  # of a plain answer, or of one event

_EMPTY_COMMENT_BYTES = b": \r\n"
_PROBE_AFTER_SECONDS = 30
_TRANSFER_END_SECONDS = 1  # how long a connection is kept for the end of its transfer, once its stream has ended


def _ignore(events: int) -> None:
    pass


class Follower(Protocol):
    """Sees the events of a stream before its client does."""

    def on_begin(self, headers: Mapping[str, str]) -> None:
        """Takes the headers of the stream. It may raise, which ends the relay."""

    def pass_on(self, events: list[StreamEvent]) -> list[StreamEvent]:
        """Returns the events that the client gets in place of these. It may raise, which ends the relay."""

    def keeps_back(self, diagnosis: Diagnosis) -> bool:
        """Tells whether an error event in mid-stream should be withheld from the client.

        An error is withheld if the answer may still be continued.
        """


@dataclass(slots=True)
class Upstream:
    """Holds the address, the body and the timeouts of one request to an upstream."""

    http: aiohttp.ClientSession
    url: str
    headers: dict[str, str]
    body: bytes
    diagnose: Callable[[ModelError], Diagnosis]
    first_event_seconds: float | None = None  # the timeout for the first event, or for all of a plain answer
    silence_seconds: float | None = None
    on_output: Callable[[int], None] = _ignore  # gets the number of events that came
    proxy: str | None = None
    follower: Follower | None = None
    # Whether the caller will pass a successful plain answer on unchanged. If so, the client may be sent it at once.
    is_answer_final: bool = False


class Unreachable(AttemptFailed):
    """Reports that no connection to the upstream could be made."""

    def __init__(self, target: object, cause: str, *, was_refused: bool = False) -> None:
        super().__init__(Fault.CRASHED, f"cannot connect to {target}: {cause}")
        self.cause = cause
        self.was_refused = was_refused  # whether the connection was refused, which means that nothing listens there


def new_session(connect_seconds: float = 10, connector: aiohttp.TCPConnector | None = None) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        # llama.cpp drops an idle connection after 5 s without notice, so we close it before that.
        connector=connector or aiohttp.TCPConnector(limit=0, keepalive_timeout=2, socket_factory=_probing_socket),
        timeout=aiohttp.ClientTimeout(connect=connect_seconds),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


def _probing_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Returns a socket with TCP keep-alive, so that the kernel notices if a silent connection has been dropped.

    While this host is suspended, a peer drops its end of each connection. After the resume the peer answers heartbeats
    as usual, so nothing marks it as down. Without keep-alive, a request that was waiting for its answer would wait for
    ever.
    """
    family, kind, protocol, _, _ = address
    probing = socket.socket(family, kind, protocol)
    probing.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    probing.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_AFTER_SECONDS)
    return probing


def connection_trouble(error: aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError) -> str:
    """Says in a few words why no connection was made."""
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return "timed out"
    if isinstance(error, aiohttp.ClientProxyConnectionError):
        return "the proxy cannot be reached"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = getattr(error.certificate_error, "verify_message", "")
        return f"its certificate is not trusted ({cause}); set ca_file to the authority that signed it"
    if isinstance(error, aiohttp.ClientSSLError):
        return "the TLS handshake failed"
    if error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return error.strerror or "no connection"


async def relay(upstream: Upstream, exchange: Exchange, timers: Timers) -> Reply:
    """Sends the request, and returns the upstream's answer or error reply, or raises AttemptFailed.

    A stream goes to the exchange's sink as it arrives. If the relay is cancelled or raises, the connection is closed,
    which is what makes llama.cpp stop working on the request. Once a stream's end or error event has been sent, the
    reply is returned even if the client leaves or the upstream falls silent.
    """
    target = exchange.trace.target
    try:
        with Deadline(timers) as deadline:
            deadline.allow(upstream.first_event_seconds)
            return await _Relay(upstream, exchange, deadline, timers).run()
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
        was_refused = isinstance(error.__cause__, ConnectionRefusedError)
        raise Unreachable(target, connection_trouble(error), was_refused=was_refused) from None
    except aiohttp.ClientHttpProxyError as error:
        raise Unreachable(target, f"the proxy answers {error.status}") from None
    except Expired as expired:
        text = f"dead air: {target} sent nothing for {show_duration(expired.seconds)}"
        raise AttemptFailed(Fault.DEAD_AIR, text) from None
    except (aiohttp.ClientError, TimeoutError) as error:
        raise AttemptFailed(Fault.CRASHED, f"{target} broke off its answer ({type(error).__name__})") from None


@dataclass(slots=True)
class _Relay:
    upstream: Upstream
    exchange: Exchange
    deadline: Deadline
    timers: Timers
    held: list[StreamEvent] = field(default_factory=list)
    has_output: bool = False
    has_sent_the_end: bool = False  # whether the event that ends or fails the stream has gone to the sink

    async def run(self) -> Reply:
        upstream = self.upstream
        call = self.exchange.call
        headers = {
            **call.headers,
            "Accept-Encoding": "identity",  # a compressed stream is a buffered one
            "Content-Type": call.body.content_type,
            REQUEST_ID_HEADER: self.exchange.trace.id,
            **upstream.headers,
        }
        data: bytes | AsyncIterator[memoryview] = upstream.body
        if len(upstream.body) > LARGE_BYTES:  # sent in pieces, since aiohttp would copy it if it were whole
            data = _pieces_of(upstream.body)
            headers["Content-Length"] = str(len(upstream.body))
        post = upstream.http.post(upstream.url, data=data, headers=headers, allow_redirects=False, proxy=upstream.proxy)
        answer = await post
        try:
            passed = {name: answer.headers[name] for name in PASSED_BACK if name in answer.headers}
            content_type = passed.get("Content-Type", "")
            if answer.status == 200 and content_type.startswith("text/event-stream"):
                if upstream.follower:
                    upstream.follower.on_begin(answer.headers)
                return await self._pass_events(answer.content, passed)
            if answer.status == 200 and content_type.startswith("audio/") and call.body.is_streamed:
                return await self._pass_sound(answer.content, passed)
            return await self._read_whole(answer.status, answer.content, passed)
        finally:
            if self.has_sent_the_end and not answer.closed:
                # Releasing it now would close the connection. aiohttp keeps it for reuse when the transfer ends.
                self.timers.start(_TRANSFER_END_SECONDS, answer.release)
            else:
                answer.release()

    async def _read_whole(self, status: int, content: aiohttp.StreamReader, headers: dict[str, str]) -> Reply:
        chunks = []
        size = 0
        try:
            while chunk := await content.readany():
                chunks.append(chunk)
                size += len(chunk)
                _check_size(size)
        except aiohttp.ClientPayloadError:
            # After a keep-alive, another llamasup sends its error as the body, and then drops the connection.
            if not reports_an_error(b"".join(chunks)):
                raise
        body = b"".join(chunks)
        if status != 200 or reports_an_error(body):
            error = read_error(status, body)
            return Reply(error.status, headers, body, error, self.upstream.diagnose(error))
        if not self.exchange.call.body.wants_plain_text and _is_empty_or_cut(body, headers):
            raise AttemptFailed(Fault.CRASHED, f"{self.exchange.trace.target} answered 200, but with no whole answer")
        reply = Reply(200, headers, body)
        if self.upstream.is_answer_final:
            await self.exchange.sink.send_ahead(reply)
        self.upstream.on_output(0)
        self.exchange.trace.usage = usage_in(body)
        self.exchange.trace.calls_a_tool = dialect_of(self.exchange.call.endpoint).calls_a_tool(body)
        return reply

    async def _pass_sound(self, content: aiohttp.StreamReader, headers: dict[str, str]) -> Reply:
        """Passes audio on as it comes. Audio has no end marker, so it counts as whole if the transfer ends cleanly."""
        while chunk := await content.readany():
            self.upstream.on_output(0)
            self.exchange.has_emitted = True
            self.deadline.allow(None)  # a slow client is not the upstream's fault
            await self.exchange.sink.send_sound(chunk, headers["Content-Type"])
            self.deadline.allow(self.upstream.silence_seconds)
        return Reply(200, headers, None)

    async def _pass_events(self, content: aiohttp.StreamReader, headers: dict[str, str]) -> Reply:
        """Passes a stream on, and enters its token counts in the trace."""
        exchange = self.exchange
        call = exchange.call
        stream = Stream(dialect_of(call.endpoint), ends_in_the_stream(call.endpoint, call.body))
        try:
            kept_error = await self._pass_until_closed(content, stream)
            if kept_error:
                return self._as_plain_error(kept_error, headers)
        except asyncio.CancelledError:
            # SDKs disconnect as soon as they have read the end event, which may be before the transfer ends.
            is_over = self.has_sent_the_end and (exchange.sink.has_left or self.deadline.has_expired)
            if not is_over:
                exchange.partial_usage = stream.usage
                exchange.trace.calls_a_tool = stream.calls_a_tool and exchange.sink.has_left
                raise
        exchange.trace.usage = stream.usage
        exchange.trace.calls_a_tool = stream.calls_a_tool
        if stream.state is StreamState.OPEN:
            raise AttemptFailed(Fault.CRASHED, f"{exchange.trace.target} broke off its answer")
        if not stream.error:
            return Reply(200, headers, None)
        error = read_error(200, stream.error.data)
        return Reply(200, headers, None, error, self.upstream.diagnose(error))

    async def _pass_until_closed(self, content: aiohttp.StreamReader, stream: Stream) -> StreamEvent | None:
        """Passes the stream's events on to the sink until the transfer ends, and then returns None.

        Only whole events are passed on, so that our keep-alives can be sent between them. If an error event is to be
        withheld from the client, this stops early and returns that event.
        """
        has_ended = False
        while not has_ended:
            chunk = await _next_chunk(content)
            has_ended = not chunk
            events = self._events_in(chunk, stream) if chunk else _last_events(content, stream)
            if not self.has_output:
                first_error = _error_before_any_output(events)
                if first_error:
                    return first_error
                events = self._release_with_first_output(events)
            if stream.error and stream.error in events and self._keeps_back(stream.error):
                await self._emit(events[: events.index(stream.error)])
                return stream.error
            await self._emit(events)
            self.has_sent_the_end = stream.state is not StreamState.OPEN
        return None

    def _events_in(self, chunk: bytes, stream: Stream) -> list[StreamEvent]:
        events = stream.feed(chunk)
        _check_size(stream.unfinished_bytes)
        # llama.cpp 1.0 sends empty comments even while its decoding is stuck, so they do not count as output.
        if chunk.strip(_EMPTY_COMMENT_BYTES):
            self.upstream.on_output(len(events))
        return events

    def _release_with_first_output(self, events: list[StreamEvent]) -> list[StreamEvent]:
        """Holds back the events that only open a stream, until the first event with output arrives.

        Until then it returns an empty list, and drops the upstream's own keep-alives. Then it returns the held events,
        followed by the rest of `events`. The client thus sees nothing of a stream that fails before any output, and the
        request can still fail over.
        """
        for index, event in enumerate(events):
            if event.kind is EventKind.OPENING:
                self.held.append(event)
                self.deadline.allow(self.upstream.silence_seconds)
            elif event.kind is not EventKind.COMMENT:
                return self.held + events[index:]
        return []

    def _keeps_back(self, error: StreamEvent) -> bool:
        follower = self.upstream.follower
        return follower is not None and follower.keeps_back(self.upstream.diagnose(read_error(200, error.data)))

    def _as_plain_error(self, event: StreamEvent, headers: dict[str, str]) -> Reply:
        error = read_error(200, event.data)
        body = msgspec.json.encode(dialect_of(self.exchange.call.endpoint).wrap_error(error.as_json()))
        return Reply(error.status, headers | {"Content-Type": JSON_ANSWER}, body, error, self.upstream.diagnose(error))

    async def _emit(self, events: list[StreamEvent]) -> None:
        exchange = self.exchange
        if all(event.kind is EventKind.COMMENT for event in events):
            if events:
                await exchange.sink.send_events(events)
            return
        self.has_output = True
        if self.upstream.follower:
            events = self.upstream.follower.pass_on(events)
        if not events:
            return
        if exchange.trace.first_token is None and exchange.call.body.is_streamed and any(map(_is_output, events)):
            exchange.trace.first_token = time.monotonic() - exchange.trace.arrived
        exchange.has_emitted = True
        exchange.trace.events_sent += len(events)
        self.deadline.allow(None)  # a slow client is not the upstream's fault
        await exchange.sink.send_events(events)
        self.deadline.allow(self.upstream.silence_seconds)


def _is_empty_or_cut(body: bytes, headers: dict[str, str]) -> bool:
    """Tells whether a plain answer is only white space, or is JSON that ends before its last bracket."""
    end = body.rstrip()[-1:]
    return not end or (headers.get("Content-Type", "").startswith("application/json") and end not in b"}]")


def _is_output(event: StreamEvent) -> bool:
    """Tells whether the event is part of the answer, and not a preliminary such as llama.cpp's prompt progress."""
    return event.kind in (EventKind.DATA, EventKind.END) and b'"prompt_progress"' not in event.data


def _last_events(content: aiohttp.StreamReader, stream: Stream) -> list[StreamEvent]:
    return stream.close() if content.is_eof() and not content.exception() else []


def _error_before_any_output(events: list[StreamEvent]) -> StreamEvent | None:
    first = next((event for event in events if event.kind not in (EventKind.COMMENT, EventKind.OPENING)), None)
    return first if first and first.kind is EventKind.ERROR else None


async def _pieces_of(body: bytes) -> AsyncIterator[memoryview]:
    for start in range(0, len(body), LARGE_BYTES):
        yield memoryview(body)[start : start + LARGE_BYTES]


async def _next_chunk(content: aiohttp.StreamReader) -> bytes:
    """Returns the next chunk, or no bytes if the connection has ended or broken.

    A broken connection is no error here, since only the stream's terminator says whether the answer is whole.
    """
    try:
        return await content.readany()
    except aiohttp.ClientError:
        return b""


def _check_size(size: int) -> None:
    if size > MAX_ANSWER_BYTES:
        raise AttemptFailed(Fault.BAD_ANSWER, f"the answer is larger than {show_size(MAX_ANSWER_BYTES)}")
