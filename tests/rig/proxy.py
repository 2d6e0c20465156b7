"""An HTTP proxy on loopback that takes only CONNECT, and only to loopback."""

import select
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.rig.ports import free_port


class Proxy(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", free_port()), _Tunnel)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.tunnels = []  # the port of each
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Tunnel(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        port = int(self.path.rpartition(":")[2])
        self.server.tunnels.append(port)
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)) as server:
            self.send_response(200)
            self.end_headers()
            other_end = {server: self.connection, self.connection: server}
            while True:
                readable, _, _ = select.select(list(other_end), [], [])
                data = readable[0].recv(65536)
                if not data:
                    return
                other_end[readable[0]].sendall(data)

    def log_message(self, *_):
        pass
