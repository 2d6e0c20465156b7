"""A throw-away machine with a real systemd, a user with sudo, llama.cpp and a copy of this checkout."""

import json
import os
import re
import shlex
import subprocess
import sysconfig
from pathlib import Path

from llamasup.config.locations import download_cache
from tests.rig.daemon import CHAT_PATH, chat_body
from tests.rig.network import in_network
from tests.rig.parts import CURRENT, MODELS, SMALL_MODELS, conda_llama_server, is_built, llama_server
from tests.rig.trained import whisper_server

FOLDER = download_cache() / "systemd-box"
CONFIG = "/etc/llamasup/llamasup.yaml"
HOME = "/home/ada"
LLAMA_SERVER = f"{HOME}/llama.cpp/build/bin/llama-server"
MODELS_INSIDE = "/srv/models"
TINY = f"{MODELS_INSIDE}/{SMALL_MODELS.name}/tiny.gguf"
CHAT = f"{MODELS_INSIDE}/chat.gguf"
# Most of an install's time goes to pip and the dependencies. With this variable, install.sh borrows the tests' own.
QUICKLY = "PYTHON=/srv/borrowing-python"

_SCRIPT = Path(__file__).with_name("systemd-box")
_BORROWING_PYTHON = """\
#!/bin/sh -e
[ "$1 $2" = "-m venv" ] || exec python3 "$@"
python3 -m venv --without-pip "$3"
cd "$3"/lib/python*/site-packages
echo /srv/packages > borrowed.pth
"""


def _command(*words):
    return {"args": [_SCRIPT, *words], "env": os.environ | {"SYSTEMD_BOX_DIR": str(FOLDER)}, "text": True}


def _box(*words, **options):
    return subprocess.run(**_command(*words), capture_output=True, **options)


class Box:
    """Its only network is its own loopback, so its ports are always free."""

    def __init__(self, checkout, wheels):
        binds = {checkout: "/srv/checkout", MODELS: MODELS_INSIDE, conda_llama_server().parents[1]: "/srv/llama.cpp"}
        binds |= {llama_server(CURRENT).parents[1]: "/srv/current"} if is_built() else {}
        binds |= {whisper_server().parents[1]: "/srv/whisper.cpp", sysconfig.get_path("purelib"): "/srv/packages"}
        _box("down")
        result = _box("up", "--wheels", wheels, *(w for s, d in binds.items() for w in ("--bind", f"{s}:{d}")))
        assert result.returncode == 0, result.stderr
        self.pid = int(_box("pid").stdout)
        self.run("useradd --create-home --shell /bin/bash ada")
        self.allow_sudo()
        self.run("install /dev/stdin /srv/borrowing-python", _BORROWING_PYTHON)
        self.as_ada("mkdir llama.cpp && ln -s /srv/llama.cpp llama.cpp/build")

    def outside(self, path):
        """Returns the path by which a test reaches one of the box's files."""
        return Path(f"/proc/{self.pid}/root{path}")

    def network(self):
        """Returns a block in which the test's clients, upstreams and daemons are on the box's loopback."""
        return in_network(Path(f"/proc/{self.pid}/ns/net"))

    def allow_sudo(self):
        self.write("/etc/sudoers.d/ada", "ada ALL=(ALL) NOPASSWD: ALL\n")

    @property
    def has_llamasup(self):
        return self.exists("/opt/llamasup/current")

    def remove_llamasup(self):
        """Uninstalls it if it is there, and deletes what an uninstall keeps."""
        if self.has_llamasup:
            self.run("/srv/checkout/install.sh --uninstall")
        self.run("rm -rf /etc/llamasup /var/lib/llamasup /etc/systemd/system/llamasup.service.d")

    def close(self):
        _box("down")

    def attempt(self, script, stdin=""):
        return _box("exec", "bash", "-c", script, input=stdin, timeout=170)

    def run(self, script, stdin=""):
        result = self.attempt(script, stdin)
        assert result.returncode == 0, f"{script}\n{result.stdout}{result.stderr}"
        return result.stdout.strip()

    def spawn(self, *command):
        return subprocess.Popen(**_command("exec", *command), stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def as_ada(self, script):
        return self.run(ada(script))

    def write(self, path, text):
        self.run(f"install -D --mode 644 /dev/stdin {shlex.quote(path)}", text)

    def exists(self, path):
        return self.attempt(f"stat {shlex.quote(path)}").returncode == 0

    def show(self, name, unit="llamasup"):
        return self.run(f"systemctl show --value --property {name} {unit}")

    def journal(self, options=""):
        return self.run(f"journalctl --sync; journalctl --unit llamasup --output cat {options}")

    def http(self, path, body=None, port=2000, key=None):
        """The status and the text, or 0 and why no answer came."""
        words = ["curl", "-sS", "--max-time", "150", "--write-out", "\n%{http_code}", f"127.0.0.1:{port}{path}"]
        words += ["--json", json.dumps(body)] if body is not None else []
        words += ["--oauth2-bearer", key] if key else []
        result = self.attempt(shlex.join(words))
        text, _, status = result.stdout.rpartition("\n")
        return int(status), text + result.stderr

    def answer(self, model, tokens=4, prompt="Hello", **where):
        status, text = self.http(CHAT_PATH, chat_body(model, tokens, prompt, cache_prompt=False), **where)
        assert status == 200, text
        assert json.loads(text)["usage"]["completion_tokens"] == tokens
        return json.loads(text)["choices"][0]["message"]["content"]

    def model(self, target):
        servers = json.loads(self.run("llamasup status --json"))["servers"]
        return next(m for server in servers for m in server["models"] if f"{server['name']}/{m['name']}" == target)

    def llama_processes(self):
        return self.attempt("pgrep --exact llama-server").stdout.split()


def ada(script):
    """As she would run it after logging in."""
    return shlex.join(["runuser", "--login", "ada", "--command", script])


def advice(output, label):
    """Returns the command that the installer has printed after this label."""
    return re.search(rf"^{label}: +(.*)", output, re.MULTILINE)[1]
