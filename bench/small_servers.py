"""`PORT` serves one fixed answer as cheaply as Python can. `PORT URL` is a bare aiohttp relay to such a server."""

import asyncio
import json
import sys

import aiohttp
import uvloop
from aiohttp import web

from bench.wire import Messages

_CHOICE = {"index": 0, "message": {"role": "assistant", "content": "Paris"}, "finish_reason": "stop"}
_USAGE = {"prompt_tokens": 9, "completion_tokens": 1, "total_tokens": 10}
_BODY = json.dumps(
    {"id": "1", "object": "chat.completion", "created": 1, "model": "m", "choices": [_CHOICE], "usage": _USAGE}
)
_ANSWER = f"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {len(_BODY)}\r\n\r\n{_BODY}".encode()


class FixedAnswer(Messages):
    def on_message(self, head):
        self.transport.write(_ANSWER)


async def fixed_answer(port):
    server = await asyncio.get_running_loop().create_server(FixedAnswer, "127.0.0.1", port)
    await server.serve_forever()


async def bare_relay(upstream):
    http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))

    async def relay(request):
        async with http.post(upstream + request.path, data=await request.read()) as reply:
            return web.Response(body=await reply.read(), content_type="application/json")

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", relay)
    return app


if __name__ == "__main__":
    if len(sys.argv) == 2:
        uvloop.run(fixed_answer(int(sys.argv[1])))
    else:
        web.run_app(bare_relay(sys.argv[2]), host="127.0.0.1", port=int(sys.argv[1]), access_log=None)
