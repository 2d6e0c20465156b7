"""Just enough HTTP to load a server without the load itself being what is measured."""

import asyncio
import json
import re
import time
from urllib.parse import urlsplit

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


class Messages(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport
        self._received = b""

    def data_received(self, data):
        self._received += data
        head, has_head, body = self._received.partition(b"\r\n\r\n")
        if has_head and len(body) >= int((_LENGTH.search(head) or (0, 0))[1]):
            self._received = b""
            self.on_message(head)


async def answers_per_second(url, body, seconds, key, connections=32):
    address = urlsplit(url)
    data = json.dumps(body)
    statuses = []
    head = f"POST {address.path} HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Type: application/json\r\n"
    request = f"{head}Authorization: Bearer {key}\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()

    class Asker(Messages):
        def on_message(self, head):
            statuses.append(head[9:12])
            self.transport.write(request)

    connect = asyncio.get_running_loop().create_connection
    transports = [(await connect(Asker, address.hostname, address.port))[0] for _ in range(connections)]
    began = time.monotonic()
    for transport in transports:
        transport.write(request)
    await asyncio.sleep(seconds)
    for transport in transports:
        transport.abort()
    assert set(statuses) <= {b"200"}, set(statuses)
    return len(statuses) / (time.monotonic() - began)
