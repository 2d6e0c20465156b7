"""A small program for `command` servers, with the routes and the faults that no real one here can be made to have.

Run it with a port. Each request's `input` or `prompt` may be the seconds to wait before the answer, or `close`.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

SOUND = b"RIFF \n" + bytes(range(256)) * 40
SUBTITLES = b"1\n00:00:00,000 --> 00:00:01,000\nHello\n"
ROUTES = ["/v1/audio/speech", "/v1/audio/transcriptions", "/v1/images/generations", "/v1/images/edits"]


def program(*words, **settings):
    """The settings of a server that runs this file.

    `helper` adds a process, and `apart` gives that its own session. `greedy` takes 200 MiB, and `forked` then adds two
    processes that share them. `tidy` takes a moment to exit at SIGTERM, and then leaves the file `tidied`. `slow`
    takes over 2 s to answer each health check. `stuck` is slow to freeze, like a program that reads from a slow disk.
    """
    command = [sys.executable, "-S", __file__, "{port}", *words]
    return {"device": "cpu", "priority": "interactive", "command": command, "model": "m", "routes": ROUTES} | settings


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/health":
            self._answer(404, "text/plain", b"")
        else:
            time.sleep(2.2 if "slow" in sys.argv else 0)
            self._answer(500 if Path("unwell").exists() else 200, "text/plain", b"")

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        print("asked:", body[:200], flush=True)
        if self.path == "/v1/audio/transcriptions":
            time.sleep(0.5)
            return self._answer(200, "text/plain", SUBTITLES if b"\r\nsrt\r\n" in body else b'{"text": ""}')
        if self.path == "/v1/images/edits":
            return self._answer(200, "application/json", json.dumps({"got": body.hex()}).encode())
        fields = json.loads(body)
        text = fields.get("input") or fields["prompt"]
        time.sleep(float(text) if text[0].isdigit() else 0)
        if text == "close":
            self.server.shutdown()
            self.server.socket.close()
        if self.path == "/v1/audio/speech":
            return self._answer(200, "audio/wav", SOUND)
        if fields.get("stream"):
            return self._answer(200, "text/event-stream", b'data: {"type":"image_generation.completed"}\n\n')
        if fields.get("raw"):
            return self._answer(200, "image/png", SOUND)
        picture = {"created": 1, "data": [{"b64_json": "AAAA"}], "model": fields["model"]}
        return self._answer(200, "application/json", json.dumps(picture).encode())

    def _answer(self, status, content_type, body):
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        with suppress(BrokenPipeError):  # the daemon may have given up waiting
            self.end_headers()
            self.wfile.write(body)


def sleep_uninterruptibly():
    """Waits in the kernel's state D, for a child that blocks on a pipe before its exec."""
    os.mkfifo("pipe")
    libc = ctypes.CDLL(None)
    actions = ctypes.create_string_buffer(256)
    libc.posix_spawn_file_actions_init(actions)
    libc.posix_spawn_file_actions_addopen(actions, 0, b"pipe", os.O_RDONLY, 0)
    libc.posix_spawn(ctypes.byref(ctypes.c_int()), b"/bin/true", actions, None, (ctypes.c_char_p * 2)(b"true"), None)


def tidy_up(*_):
    time.sleep(0.2)
    Path("tidied").touch()
    os._exit(0)


if __name__ == "__main__":
    sys.tracebacklimit = 0  # the tests take a traceback in the daemon's log for a bug
    if "tidy" in sys.argv:
        signal.signal(signal.SIGTERM, tidy_up)
    if "helper" in sys.argv:
        subprocess.Popen(["sleep", "100"], start_new_session="apart" in sys.argv)
    held = b"x" * 200 * 2**20 if "greedy" in sys.argv else b""
    for _ in range(2 if "forked" in sys.argv else 0):
        if not os.fork():
            time.sleep(100)
            sys.exit()
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler)
    if "stuck" in sys.argv:
        threading.Thread(target=server.serve_forever).start()
        sleep_uninterruptibly()
    server.serve_forever()
    time.sleep(100)  # with its port closed
