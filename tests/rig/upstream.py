"""A stand-in for someone else's OpenAI-compatible server, for the faults and limits that llama.cpp does not have."""

import asyncio
import json
import threading
import time
from dataclasses import dataclass

from aiohttp import web

from tests.rig.ports import free_port


@dataclass
class Seen:
    path: str
    headers: dict
    raw: bytes
    at: float
    was_abandoned: bool = False

    @property
    def body(self):
        return json.loads(self.raw)

    @property
    def key(self):
        return self.headers.get("Authorization", "").removeprefix("Bearer ")


def chunk(text):
    event = {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": {"content": text}}]}
    return f"data: {json.dumps(event)}\n\n".encode()


async def begin_stream(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    return response


async def answer(request, seen):
    if seen.raw.startswith(b"{") and seen.body.get("stream"):
        response = await begin_stream(request)
        await response.write(chunk("fine") + b"data: [DONE]\n\n")
        return response
    choice = {"index": 0, "message": {"role": "assistant", "content": "fine"}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 3, "completion_tokens": 1, "total_tokens": 4}
    return web.json_response({"object": "chat.completion", "choices": [choice], "usage": usage})


def refuse(status, message="no", **headers):
    async def behaviour(request, seen):
        return web.json_response({"error": {"message": message}}, status=status, headers=headers)

    return behaviour


async def stay_silent(request, seen):
    await asyncio.Event().wait()


async def cut_stream(request, seen):
    response = await begin_stream(request)
    await response.write(chunk("half"))
    return response


def hold_until(event, then=answer):
    async def behaviour(request, seen):
        while not event.is_set():
            await asyncio.sleep(0.01)
        return await then(request, seen)

    return behaviour


class Upstream:
    """Runs in a thread. Set `behaviour` at any time."""

    def __init__(self, behaviour=answer, tls=None):
        self.behaviour = behaviour
        self.seen = []
        self.in_flight = self.most_in_flight = 0
        self.port = free_port()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}/v1"
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self._run(self._start(tls))

    def server(self, **settings):
        """Its entry under `servers`."""
        return {"url": self.url, "private": True, **settings}

    def close(self):
        if self._runner.server:
            self._run(self._runner.cleanup())
            self._loop.call_soon_threadsafe(self._loop.stop)

    def _run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(30)

    async def _start(self, tls):
        app = web.Application(client_max_size=2**28)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, ssl_context=tls, backlog=2048).start()

    async def _handle(self, request):
        seen = Seen(request.path_qs, dict(request.headers), await request.read(), time.monotonic())
        self.seen.append(seen)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            return await self.behaviour(request, seen)
        except (asyncio.CancelledError, ConnectionError):
            seen.was_abandoned = True
            raise asyncio.CancelledError from None
        finally:
            self.in_flight -= 1
