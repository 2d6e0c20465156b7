"""The installed service of a box, driven in the same way as a plain daemon, and by the ordinary user."""

import shlex
import shutil
from pathlib import Path

import psutil

from tests.rig.box import CONFIG, LLAMA_SERVER, MODELS_INSIDE, ada
from tests.rig.daemon import Daemon
from tests.rig.parts import MODELS
from tests.rig.surface import ROUTE_SPY
from tests.rig.waiting import eventually

_HOST = "box"  # the machine's name
_STATE = "/var/lib/llamasup"
_SPY_DROP_IN = "/run/systemd/system/llamasup.service.d/spy.conf"
_SPIED_ON = f"""\
[Service]
ExecStart=
ExecStart=/opt/llamasup/current/bin/python -P /srv/route_spy.py {_STATE}/routes -m llamasup serve --config {CONFIG}
"""


class Service(Daemon):
    """Its ports are those of the box, so it must be made and used within `Box.network`."""

    def __init__(self, machine, **config):
        self.machine = machine
        self._journal_cursor = None
        own = {"llama_server": LLAMA_SERVER, "state_dir": _STATE}
        super().__init__(machine.outside(Path(CONFIG).parent), host=_HOST, port=2000, **own | config)
        self.state = machine.outside(_STATE)

    def configure(self, **changes):
        super().configure(**changes)
        for file in self.folder.glob("*.ini"):
            file.write_text(file.read_text().replace(str(MODELS), MODELS_INSIDE))

    def spy_on_routes(self):
        """Has the next start note its routes, and returns the file that they go to."""
        self.machine.write("/srv/route_spy.py", ROUTE_SPY.read_text())
        self.machine.write(_SPY_DROP_IN, _SPIED_ON)
        return self.state / "routes"

    def start(self):
        """Starts it with an empty state folder, and with the ports of its config in the socket."""
        self.machine.run(f"systemctl stop llamasup llamasup.socket && rm -rf {_STATE}/*")
        self._journal_cursor = self.machine.run("journalctl --lines 0 --show-cursor --quiet").split()[-1]
        self.machine.as_ada("sudo llamasup init --service && sudo systemctl start llamasup")
        return self

    def restart_with(self, file):
        """Stops it, puts this file into its state folder, and starts it again."""
        self.machine.as_ada("sudo systemctl stop llamasup llamasup.socket")
        shutil.copy(file, self.state)
        self.machine.run(f"chown --recursive --reference={_STATE} {_STATE}")
        self.machine.as_ada("sudo systemctl start llamasup")

    def restart(self):
        self.machine.as_ada("sudo systemctl restart llamasup")

    def kill(self):
        self.machine.run("systemctl kill --kill-whom=main --signal=KILL llamasup")

    def wait_until_restarted(self):
        """Waits until systemd has started it again by itself."""
        eventually(lambda: self.machine.show("NRestarts") != "0" and self.machine.show("ActiveState") == "active")

    def close(self):
        """Stops it, and leaves the unit as it was installed."""
        self.http.close()
        self.machine.run(f"systemctl stop llamasup llamasup.socket && rm -f {_SPY_DROP_IN} && systemctl daemon-reload")

    @property
    def log(self):
        return self.machine.journal(f"--after-cursor {shlex.quote(self._journal_cursor)}")

    def cli(self, *words):
        return self.machine.attempt(ada(shlex.join(["llamasup", *map(str, words)])))

    def processes(self):
        return psutil.Process(self.machine.pid).children(recursive=True)
