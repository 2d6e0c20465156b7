"""A real `llamasup serve` process in a folder of its own, driven as a user would."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress

import httpx
import psutil
import yaml

from tests.rig import forked
from tests.rig.parts import NO_GPU, TINY, llama_server
from tests.rig.ports import free_port
from tests.rig.waiting import eventually

LLAMASUP = [sys.executable, "-m", "llamasup"]
CHAT_PATH = "/v1/chat/completions"
NEVER_CONTINUED = {"X-Llamasup-Continue": "never"}
ENDLESS = 100_000  # tokens
NO_AUTHORITIES = {"SSL_CERT_FILE": os.devnull}  # no test needs the system's, and reading them slows every start
_STATE_MARK = "LC_TESTED_STATE"  # a name that the daemon passes on to llama.cpp
_ELSEWHERE = "/dev/shm/llamasup-"  # where a router runs while the state folder's disk is full


def presets(*tiny_names, **sections):
    """The text of a preset file. Each model is the tiny one, unless its options say otherwise.

    llama.cpp's fitting takes half of the tiny model's load and has nothing to change, so it is off for that model.
    Sampling is greedy unless a request asks otherwise: llama.cpp fails to parse some random answers.
    """
    lines = ["[*]", "threads = 1", "c = 2048", "context-shift = true", "temp = 0"]
    for name, options in {**{name: {} for name in tiny_names}, **sections}.items():
        if not options.keys() & {"hf", "model"}:
            options = {"model": TINY, **options, "fit": options.get("fit", "off")}
        lines += ["", f"[{name}]", *(f"{key} = {value}" for key, value in options.items())]
    return "\n".join(lines) + "\n"


def gpu(text, **settings):
    """A server that plays the GPU's part on the CPU. `text` becomes its preset file."""
    return {"device": "gpu", "require_gpu": False, "env": NO_GPU, "presets": text, **settings}


def cpu(text, **settings):
    return {"device": "cpu", "presets": text, **settings}


def chat_body(model, tokens=4, prompt="Hello", **fields):
    """Runs for exactly `tokens`, and gives the same text each time."""
    exact = {"max_tokens": tokens, "ignore_eos": True, "temperature": 0}
    return {"model": model, "messages": [{"role": "user", "content": prompt}], **exact, **fields}


def run_cli(*words, env=None, **options):
    command = [*LLAMASUP, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), timeout=120, **options)


class Daemon:
    def __init__(
        self, folder, *, host=None, env=None, key=None, port=None, wrapper=(), python=sys.executable, **config
    ):
        """`config` is the YAML file. `wrapper` goes before the command, as `ip netns exec` does."""
        self.folder = folder
        self.host = host
        self.env = env or {}
        self.wrapper = wrapper
        self.python = python
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.config_file = folder / "llamasup.yaml"
        self.log_file = folder / "log"
        self.state = folder / "state"
        self.process = None
        self.may_fork = False  # which is quicker, but would falsify a benchmark's memory
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        limits = httpx.Limits(max_connections=None)
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=90, limits=limits, trust_env=False, verify=False
        )
        folder.mkdir(parents=True, exist_ok=True)
        self.config = {"listen": f"127.0.0.1:{self.port}", "llama_server": str(llama_server()), "state_dir": "state"}
        self.config["hub_cache"] = "hub"
        if key:
            (folder / "keys").write_text(f"{key}\n")
            self.config["api_keys_file"] = "keys"
        self.configure(**config)

    def configure(self, **changes):
        """Rewrites the YAML and the preset files, without a reload."""
        self.config |= changes
        servers = {name: dict(server) for name, server in self.config.get("servers", {}).items()}
        for name, server in servers.items():
            if "\n" in server.get("presets", ""):
                (self.folder / f"{name}.ini").write_text(server["presets"])
                server["presets"] = f"{name}.ini"
        self.config_file.write_text(yaml.safe_dump(self.config | {"servers": servers}, sort_keys=False))

    def launch(self):
        words = ["serve", "--config", str(self.config_file), *(["--host", self.host] if self.host else [])]
        env = os.environ | NO_AUTHORITIES | {_STATE_MARK: str(self.state)} | self.env
        is_ordinary = not self.wrapper and self.python == sys.executable and forked.can_have(self.env)
        if self.may_fork and is_ordinary:
            self.process = forked.Forked(words, env, self.log_file, self.log_file)
            return self
        command = [*self.wrapper, self.python, "-m", "llamasup", *words]
        with self.log_file.open("ab") as log:
            self.process = subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True)
        return self

    def start(self):
        starts = self.log.count(" is ready on ")
        self.launch()
        eventually(lambda: self.log.count(" is ready on ") > starts or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        return self

    def stop(self):
        self.process.terminate()
        return self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.http.close()
        if self.process and self.process.poll() is None:
            self.kill()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.close()

    @property
    def log(self):
        return self.log_file.read_text() if self.log_file.exists() else ""

    def cli(self, *words, env=None, **options):
        words = [*map(str, words), "--config", str(self.config_file)]
        env = env or {}
        if self.may_fork and not options and forked.can_have(env):
            return forked.run(words, os.environ | env, timeout=120)
        return run_cli(*words, env=env, **options)

    def cli_json(self, *words):
        return json.loads(self.cli(*words, "--json").stdout)

    def need_bytes(self, model):
        """What `check` expects a model to take, which differs by build."""
        return need_bytes_of(next(each for each in self.cli_json("check")["models"] if each["model"] == model))

    def admin(self, action, **fields):
        return self.http.post(f"/admin/{action}", json=fields)

    def reload(self, **changes):
        self.configure(**changes)
        reply = self.admin("reload")
        assert reply.status_code == 200, reply.text

    def hang_up(self):
        self.process.send_signal(signal.SIGHUP)

    def status(self):
        return self.http.get("/admin/status").raise_for_status().json()

    def server(self, name):
        return next(server for server in self.status()["servers"] if server["name"] == name)

    def model(self, target):
        server, _, name = target.partition("/")
        return next(model for model in self.server(server)["models"] if model["name"] == name)

    def pid(self, target):
        return self.model(target).get("pid")

    def loads(self):
        return self.log.count(": loaded in ")

    def wait_for_queue(self, length):
        eventually(lambda: self.status()["waiting"] == length)
        return self.status()["queue"]

    def chat(self, model, tokens=4, headers=None, url="", **fields):
        return self.http.post(url + CHAT_PATH, json=chat_body(model, tokens, **fields), headers=headers)

    @contextmanager
    def stream(self, model, tokens=ENDLESS, headers=None, **fields):
        """The lines of a stream that has begun. Leaving the block disconnects."""
        body = chat_body(model, tokens, stream=True, **fields)
        with self.http.stream("POST", CHAT_PATH, json=body, headers=headers) as response:
            assert response.status_code == 200, response.read()
            lines = filter(None, response.iter_lines())
            next(lines)
            yield lines

    def unread_chat(self, model, tokens=4, **fields):
        """A socket that has sent a request. Closing it is a client that leaves."""
        body = json.dumps(chat_body(model, tokens, **fields)).encode()
        return self.connect(f"POST {CHAT_PATH} HTTP/1.1\r\nContent-Length: {len(body)}", body)

    def connect(self, head=None, body=b""):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=45)
        if head:
            key = (
                f"\r\nAuthorization: {self.http.headers['Authorization']}"
                if "Authorization" in self.http.headers
                else ""
            )
            connection.sendall(f"{head}{key}\r\nHost: localhost\r\n\r\n".encode() + body)
        return connection

    def processes(self):
        """All that it started, found by their folder, since an orphan has another parent."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                folder = process.cwd()
                is_elsewhere = folder.startswith(_ELSEWHERE) and process.environ().get(_STATE_MARK) == str(self.state)
                if is_elsewhere or folder.startswith(f"{self.state}/"):
                    found.append(process)
        return found

    def assert_no_processes(self):
        """A program must be gone already. The shell that guards its group has been killed, but may need a moment."""
        for process in self.processes():
            with suppress(psutil.Error):
                assert process.name() == "sh", process
        eventually(lambda: not self.processes())

    def children(self):
        """The processes that hold a model."""
        return self._llama_servers("--alias")

    def routers(self):
        return self._llama_servers("--models-preset")

    def _llama_servers(self, flag):
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                if process.name() == "llama-server" and flag in process.cmdline():
                    found.append(process)
        return found


def need_bytes_of(checked):
    """The total of one model in the JSON of `check`."""
    return checked["weights_bytes"] + checked["context_bytes"] + checked["compute_bytes"]


def text_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def error_of(response):
    return response.status_code, response.json()["error"]["code"]


def served_by(response):
    assert response.status_code == 200, response.text
    return response.headers["X-Llamasup-Target"]


def is_whole(response):
    return (
        response.status_code == 200 and response.text.endswith("data: [DONE]\n\n") and '{"error"' not in response.text
    )
