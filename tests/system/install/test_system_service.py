"""`sudo ./install.sh` on a real systemd.

The tests share one machine, and each one's fixture brings it to the state that the test needs. Any order works. This
one is the quickest, since it installs only once.
"""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.rig import batches, fleet, hub, traffic
from tests.rig.box import CHAT, CONFIG, HOME, LLAMA_SERVER, QUICKLY, TINY, ada, advice
from tests.rig.daemon import CHAT_PATH, ENDLESS, chat_body, presets
from tests.rig.manual import ROOT
from tests.rig.parts import MODELS
from tests.rig.rights import Guarded, with_keys
from tests.rig.service import Service
from tests.rig.trained import SPOKEN, whisper_model
from tests.rig.waiting import eventually, throughout

pytestmark = [pytest.mark.xdist_group("systemd"), pytest.mark.timeout(400)]

INSTALL_PAGE = ROOT / "docs/install.md"
FIRST_RELEASE = "ee97968b55d99187bec8ca6acdfb28f4efc6a867"
INSTALL = "sudo /srv/checkout/install.sh"
QUICK_INSTALL = f"sudo {QUICKLY} /srv/checkout/install.sh"
EVERY_FILE = "find /etc /opt /usr/local /var/lib /var/cache /home /tmp -xdev -not -path '*/mesa_shader_cache*' | sort"
DROP_IN = "/etc/systemd/system/llamasup.service.d/override.conf"
CACHE = f'{HOME}/100% "GPU" cache\'s'
TWO_SERVERS = f"""\
llama_server: {LLAMA_SERVER}
state_dir: /var/lib/llamasup
api_keys_file: credentials/keys
drain_timeout: 3s
pause: {{linger: 0s}}
servers:
  gpu:
    {{device: gpu, port: 2001, presets: gpu.ini, vram_reserve: 256MiB,
      env: {{GGML_VK_VISIBLE_DEVICES: 0, GALLIVM_PERF: nopt}}}}    # which halves the time to compile shaders
  cpu: {{device: cpu, port: 2002, presets: cpu.ini, hf_cache: {json.dumps(CACHE.replace(HOME, "~"))}}}
  theirs: {{url: "http://127.0.0.1:2002/v1", private: true, keys_env: THEIR_KEY}}
pools:
  relayed: {{use: [theirs/worker]}}
"""
KEY = "sk-from-a-credential"
FEW_SHADERS = {"ngl": 1, "fa": "off", "no-warmup": "true"}  # each takes seconds to compile
FILES = {
    CONFIG: TWO_SERVERS,
    "/etc/llamasup/gpu.ini": presets(quick={"model": TINY, **FEW_SHADERS}),
    "/etc/llamasup/cpu.ini": presets(worker={"hf": "acme/Tiny-GGUF:Q8_0"}),
    "/etc/llamasup/credentials/keys": KEY,
    "/etc/llamasup/credentials/THEIR_KEY": KEY,
}
CLIENT = f"""
import json, sys, threading, urllib.request
outcomes, is_over = [], threading.Event()
def ask():
    while not is_over.is_set():
        headers = {{"Authorization": "Bearer {KEY}"}}
        request = urllib.request.Request("http://127.0.0.1:2002{CHAT_PATH}", sys.argv[1].encode(), headers)
        try:
            outcomes.append(json.load(urllib.request.urlopen(request, timeout=60))["usage"]["completion_tokens"])
        except Exception as error:
            outcomes.append(repr(error))
        is_over.wait(0.02)
threads = [threading.Thread(target=ask) for _ in range(4)]
for thread in threads: thread.start()
while len(outcomes) < 8: is_over.wait(0.02)
print("under way", flush=True)
sys.stdin.read()
so_far = len(outcomes)
while len(outcomes) < so_far + 8: is_over.wait(0.02)
is_over.set()
for thread in threads: thread.join()
print(json.dumps(outcomes))
"""


def outcomes_during(machine, action):
    """What four clients see, each with a new connection for every request."""
    with machine.spawn("python3", "-c", CLIENT, json.dumps(chat_body("worker", 8))) as clients:
        assert clients.stdout.readline() == "under way\n"
        action()
        return set(json.loads(clients.communicate(timeout=90)[0]))


def edited_checkout(machine, file, line):
    """Returns the command that installs a checkout with this line added to one file."""
    machine.run(f"rm -rf /srv/new && cp -r /srv/checkout /srv/new && cat >> /srv/new/llamasup/{file}", line)
    return f"sudo {QUICKLY} /srv/new/install.sh"


@pytest.fixture(scope="module", autouse=True)
def _models(machine):
    machine.as_ada(f"mkdir models && ln -s {CHAT} models/SmolLM2.gguf")
    snapshot = f".cache/huggingface/hub/models--acme--Tiny-GGUF/snapshots/{'a' * 40}"
    machine.as_ada(f"mkdir -p {snapshot} && cp {TINY} {snapshot}/tiny-Q8_0.gguf")


@pytest.fixture
def bare(machine):
    """The machine with models, and nothing of llamasup."""
    machine.remove_llamasup()
    machine.run(f"rm -rf {shlex.quote(CACHE)}")
    return machine


@pytest.fixture
def installed(machine):
    """The machine with llamasup installed, which may or may not be running."""
    if not machine.has_llamasup:
        machine.remove_llamasup()
        machine.as_ada(QUICK_INSTALL)
    return machine


@pytest.fixture
def fresh(installed):
    """The machine as a first install leaves it. Only the Python packages are not installed again."""
    installed.run("systemctl stop llamasup llamasup.socket && rm -rf /etc/llamasup /var/lib/llamasup")
    installed.as_ada("sudo llamasup init --service")
    return installed


@pytest.fixture
def service(installed):
    """The service, for a test to configure and start. The test's own sockets are on the machine's loopback."""
    with installed.network():
        service = Service(installed, key=fleet.KEY)
        yield service
        service.close()
    assert "Traceback" not in service.log


@pytest.fixture
def running(installed):
    """The service with two servers. A test may spoil its files, or stop it."""
    machine = installed
    spoiled = [path for path, text in FILES.items() if machine.attempt(f"cmp - {path}", text).returncode]
    for path in spoiled:
        machine.write(path, FILES[path])
    if ":2002 " not in machine.show("Listen", "llamasup.socket"):
        machine.run("llamasup init --service")
    machine.run(f"systemctl reset-failed && systemctl {'reload-or-restart' if spoiled else 'start'} llamasup")
    return machine


@pytest.fixture
def first_release(bare):
    """The service with two servers, as the first release's own installer sets it up."""
    archive = subprocess.run(["git", "archive", FIRST_RELEASE], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the history of the repository, for the first release")
    bare.run("mkdir -p /srv/first-release")
    subprocess.run(["tar", "-x", "-C", bare.outside("/srv/first-release")], input=archive.stdout, check=True)
    for path, text in FILES.items():
        bare.write(path, text)
    bare.as_ada(f"sudo {QUICKLY} /srv/first-release/install.sh && sudo systemctl start llamasup")
    return bare


@pytest.fixture
def awkward_tmpdir(machine):
    """The setting of a TMPDIR that only ada and root can enter, as with libpam-tmpdir, and that is mounted noexec."""
    machine.run("mkdir -p /srv/private && mount -t tmpfs -o noexec,mode=700,uid=$(id -u ada) tmpfs /srv/private")
    yield "TMPDIR=/srv/private"
    machine.run("umount /srv/private")


def test_a_dry_run_tells_the_steps_and_changes_nothing(bare, awkward_tmpdir):
    before = bare.run(EVERY_FILE).splitlines()
    report = json.loads(bare.as_ada(f"sudo {awkward_tmpdir} {QUICKLY} /srv/checkout/install.sh --dry-run --json"))
    assert {f"write {CONFIG}", "run systemctl enable llamasup.service"} <= {*report["steps"]}
    assert bare.run(EVERY_FILE).splitlines() == before


def test_a_dry_run_for_one_user_leaves_nothing_in_the_home(bare, awkward_tmpdir):
    before = bare.run(EVERY_FILE).splitlines()
    report = json.loads(bare.as_ada(f"{awkward_tmpdir} {QUICKLY} /srv/checkout/install.sh --user --dry-run --json"))
    assert f"write {HOME}/.config/llamasup/llamasup.yaml" in report["steps"]
    assert bare.run(EVERY_FILE).splitlines() == before


def test_install_then_start_serves_a_model_from_the_callers_home(bare):
    output = bare.as_ada(INSTALL)
    assert f"Using {LLAMA_SERVER}" in output
    assert (bare.show("UnitFileState"), bare.show("ActiveState")) == ("enabled", "inactive")
    bare.as_ada("sudo systemctl start llamasup")
    assert "Paris" in bare.answer("smollm2", 12, "What is the capital of France?")
    assert bare.run(f"ps -o user= {bare.show('MainPID')}") == "ada"
    assert "smollm2" in bare.as_ada("llamasup status")
    assert bare.run("stat -c '%U %a' /var/lib/llamasup") == "ada 700"


def test_an_ordinary_user_manages_models_and_keys_and_reads_the_history(fresh):
    machine = fresh
    machine.as_ada("sudo systemctl start llamasup")
    machine.write("/srv/hub.py", Path(hub.__file__).read_text())
    python = "/opt/llamasup/current/bin/python"
    machine.run(f"systemd-run --collect --unit hub {python} /srv/hub.py 8099 acme/New-GGUF new-Q8_0.gguf {TINY}")
    eventually(lambda: machine.http("/", port=8099)[0])
    cached = f"{HOME}/.cache/huggingface/hub/models--acme--New-GGUF"

    for sudo in ("", "sudo"):
        machine.as_ada(f"{sudo} env HF_ENDPOINT=http://127.0.0.1:8099 llamasup add acme/New-GGUF")
        machine.answer("new")
        assert machine.run(f"find {HOME} /etc/llamasup/*.ini -not -user ada") == ""
        machine.as_ada(f"{sudo} llamasup remove new --weights --yes")
        assert machine.attempt(f"find {cached} -type f -size +1").stdout == ""
    machine.run("systemctl stop hub")

    assert "Run: sudo llamasup key add kid" in machine.attempt(ada("llamasup key add kid --yes")).stderr
    key = machine.as_ada("sudo llamasup key add kid --yes")
    machine.answer("tiny", key=key)
    assert (machine.http("/v1/models")[0], machine.http("/admin/status", key=key)[0]) == (401, 403)

    machine.run("systemctl restart llamasup")
    rows = json.loads(machine.as_ada("llamasup usage --json"))["rows"]
    assert {row["name"]: row["output_tokens"] for row in rows} == {"curl": 8, "kid": 4}


def test_a_restricted_key_reaches_nothing_more_on_any_route_or_port_or_through_a_peer(service, make_daemon, upstream):
    peer = make_daemon(host="athena", key=fleet.KEY)
    Guarded(service, peer, upstream(), service.spy_on_routes()).check_all()


def test_history_and_usage_match_what_the_clients_counted_across_a_crash_and_a_restart(service, upstream):
    service.configure(**traffic.settings(upstream()))
    with_keys(service, *traffic.CLIENTS).start()
    counted, crashed_at = traffic.run_across_a_crash_and_a_restart(service)
    traffic.check_history_and_usage(service, counted, crashed_at)


def with_whisper(program):
    words = f'{program}, -m, /srv/models/{whisper_model().name}, -t, 1, -ac, 512, --port, "{{port}}"'
    settings = "device: gpu, model: whisper, memory: 1GiB, routes: /v1/audio/transcriptions"
    server = f"  stt: {{{settings}, env: {{GGML_VK_VISIBLE_DEVICES: 0}}, command: [{words}]}}\n"
    return TWO_SERVERS.replace("pools:", f"{server}pools:")


def test_whisper_takes_turns_in_the_sandbox_and_the_card_can_be_lent(running, speech):
    machine = running
    shutil.copy(speech, MODELS / "speech.wav")
    machine.write("/tmp/whisper-server", "#!/bin/sh\n")
    machine.run("chmod +x /tmp/whisper-server")
    machine.write(CONFIG, with_whisper("/tmp/whisper-server"))
    check = machine.attempt("llamasup check")
    assert (check.returncode, "the service has a /tmp of its own" in check.stdout) == (1, True), check.stdout

    machine.write(CONFIG, with_whisper("/srv/whisper.cpp/bin/whisper-server"))
    machine.run("rm /tmp/whisper-server && systemctl reload llamasup")
    machine.answer("quick", 1, key=KEY)
    form = "--form model=whisper --form file=@/srv/models/speech.wav"
    assert (
        SPOKEN in machine.run(f"curl -sS --oauth2-bearer {KEY} {form} 127.0.0.1:2000/v1/audio/transcriptions").lower()
    )
    assert "gpu/quick: unloaded: making room for stt/whisper" in machine.journal()

    processes = machine.as_ada("llamasup lend -- ps -e -o args")
    assert ("whisper-server" in processes, "run/gpu-" in processes, "run/cpu-" in processes) == (False, False, True)
    eventually(lambda: machine.model("stt/whisper")["state"] == "loaded")
    machine.run("systemctl kill --kill-whom=main --signal=KILL llamasup")
    eventually(lambda: not machine.attempt("pgrep --exact whisper-server").stdout)
    machine.answer("quick", 1, key=KEY)


def test_it_joins_only_the_gpu_groups_that_exist(installed):
    existing = re.findall(r"^(\w+):", installed.attempt("getent group render video").stdout, re.MULTILINE)
    assert existing == ["video"]
    assert installed.show("SupplementaryGroups").split() == existing


def test_the_status_line_names_what_is_loaded(running):
    running.answer("worker", key=KEY)
    eventually(lambda: "worker loaded" in running.show("StatusText"))
    assert running.show("StatusText").isascii()


def test_the_command_completes_in_bash(installed):
    script = "source /usr/local/share/bash-completion/completions/llamasup; COMP_WORDS=(llamasup rel); COMP_CWORD=1"
    assert installed.run(f"{script}; _llamasup_completion llamasup; echo $COMPREPLY") == "reload"


def test_the_units_are_valid_and_exposure_is_at_most_2(running):
    verified = running.attempt("systemd-analyze verify llamasup.service llamasup.socket")
    assert (verified.returncode, verified.stderr) == (0, "")
    assert (
        float(re.search(r"level for llamasup.service: ([\d.]+)", running.run("systemd-analyze security llamasup"))[1])
        <= 2
    )


def test_the_sandbox_leaves_a_vulkan_device_and_the_caches_usable(running):
    running.answer("quick", 1, port=2001, key=KEY)
    assert "llvmpipe" in running.run("llamasup status")
    assert running.run("find /var/cache/llamasup -type f")
    assert running.exists(f"{CACHE}/models--acme--Tiny-GGUF")
    inside = f"nsenter --mount --target {running.show('MainPID')}"
    assert "Read-only" in running.attempt(f"{inside} touch {HOME}/file").stderr


def test_a_program_in_the_sandbox_can_list_the_network_interfaces_as_nccl_and_pytorch_do(running):
    listing = "import socket; print('interfaces:', socket.if_nameindex())"
    running.write(DROP_IN, f'[Service]\nExecReload=\nExecReload=/usr/bin/python3 -c "{listing}"\n')
    reloaded = running.attempt("systemctl daemon-reload && systemctl reload llamasup")
    running.run(f"rm {DROP_IN} && systemctl daemon-reload")
    assert reloaded.returncode == 0, running.journal()
    assert "interfaces: [(1, 'lo')" in running.journal()


def test_llama_cpp_1_0_serves_in_the_sandbox_beside_a_config_ini_that_names_a_model(running, current):
    running.write(config_ini := "/etc/llama.cpp/config.ini", "[*]\nmodel = /nowhere.gguf\n")
    running.write(CONFIG, TWO_SERVERS.replace("{device: cpu,", "{device: cpu, llama_server: /srv/current/bin/llama,"))
    running.run("llamasup reload")
    running.answer("worker", key=KEY)
    assert running.run(f"readlink /proc/{running.model('cpu/worker')['pid']}/exe") == "/srv/current/bin/llama"
    running.run(f"rm {config_ini}")


def test_nvidias_device_nodes_are_made_outside_the_sandbox_before_the_daemon_starts(running):
    """A script stands in for nvidia-modprobe, and a folder for the driver's entry in sysfs."""
    running.write(script := "/usr/local/bin/nvidia-modprobe", '#!/bin/sh\necho "$@" >> /etc/nodes-made\n')
    running.run(f"chmod +x {script} && mkdir -p /srv/sys/module/nvidia")
    running.run("LLAMASUP_SYSFS=/srv/sys llamasup init --service && systemctl restart llamasup")
    assert "--unified-memory" in running.run("cat /etc/nodes-made")
    running.run(f"rm {script} /etc/nodes-made && llamasup init --service")
    assert running.show("LoadState", "llamasup-nvidia") == "not-found"


def test_the_gpu_of_wsl_is_allowed_only_where_it_exists(running):
    """A node for /dev/null's device stands in for it."""
    running.run("mknod /dev/dxg c 1 3 && llamasup init --service")
    assert "/dev/dxg rw" in running.show("DeviceAllow")
    running.run("rm /dev/dxg && llamasup init --service")
    assert "dxg" not in running.show("DeviceAllow")


def test_root_reads_a_tilde_in_the_config_as_the_service_does(running):
    running.write("/etc/llamasup/cpu.ini", presets(worker={"model": "~/models/SmolLM2.gguf"}))
    assert json.loads(running.run("llamasup check --json"))["ok"]


def test_keys_that_only_root_can_read_arrive_as_credentials(running):
    assert running.attempt(ada("cat /etc/llamasup/credentials/keys")).returncode != 0
    assert running.http("/v1/models")[0] == 401
    running.answer("relayed", key=KEY)
    assert KEY not in running.journal() + running.run("systemctl show llamasup; ps -e -o args")


def test_reload_returns_once_the_edit_is_in_effect(running):
    pid = running.show("MainPID")
    running.write("/etc/llamasup/cpu.ini", presets(worker={"hf": "acme/Tiny-GGUF:Q8_0"}, added={"model": TINY}))
    assert '"added"' in running.run(
        f"systemctl reload llamasup && curl -s --oauth2-bearer {KEY} localhost:2002/v1/models"
    )
    assert running.show("MainPID") == pid


@pytest.mark.parametrize(("file", "line"), [("llamasup.yaml", "lissten: 9"), ("cpu.ini", "ctx-sise = 9")])
def test_reload_fails_on_a_bad_edit_and_the_daemon_serves_on(running, file, line):
    pid = running.show("MainPID")
    number = running.run(f"cd /etc/llamasup && echo '{line}' >> {file} && wc -l < {file}")
    assert running.attempt("systemctl reload llamasup").returncode != 0
    assert f"{file}:{number}: error" in running.journal()
    running.answer("worker", key=KEY)
    assert (running.show("MainPID"), running.show("ActiveState")) == (pid, "active")


def test_the_journal_gets_levels_and_no_second_time(running):
    running.attempt("echo 'ctx-sise = 9' >> /etc/llamasup/cpu.ini && systemctl reload llamasup")
    assert "not reloaded" in running.journal("--priority err")
    assert " is ready on " in running.journal("--priority info..info")
    assert not re.search(r"^(<\d>|\d\d:\d\d:\d\d )", running.journal(), re.MULTILINE)


def test_a_killed_model_does_not_take_the_daemon_down(running):
    """The box has no memory controller, so the signal that the kernel would send comes from here."""
    pid = running.show("MainPID")
    running.answer("worker", key=KEY)
    running.run(f"kill -KILL {(child := running.model('cpu/worker')['pid'])}")
    eventually(lambda: running.model("cpu/worker").get("pid") != child)
    eventually(lambda: running.http(CHAT_PATH, chat_body("worker"), key=KEY)[0] == 200)
    assert (running.show("MainPID"), running.show("OOMPolicy")) == (pid, "continue")


def test_a_restart_under_load_refuses_no_connection(running):
    pid = running.show("MainPID")
    assert outcomes_during(running, lambda: running.run("systemctl restart llamasup")) == {8}
    assert running.show("MainPID") != pid


def test_the_watchdog_restarts_a_hung_daemon_while_a_client_waits(running):
    running.write(DROP_IN, "[Service]\nWatchdogSec=5s\n")
    running.run("systemctl daemon-reload && systemctl restart llamasup")
    pid = running.show("MainPID")
    routers = running.llama_processes()
    running.write(DROP_IN, "[Service]\n")
    running.run(f"kill -STOP {pid}")
    running.answer("worker", key=KEY)
    assert running.show("MainPID") != pid
    assert re.search(rf"Watchdog timeout.*\n.*process {pid} .* SIGKILL", running.journal()), "it must get no last turn"
    assert routers and not {*routers} & {*running.llama_processes()}
    running.run("systemctl daemon-reload && systemctl restart llamasup")


def test_a_stop_leaves_nothing_even_of_a_frozen_child(running):
    body = json.dumps(chat_body("worker", ENDLESS, stream=True))
    with running.spawn("curl", "-sN", "-o/dev/null", "--oauth2-bearer", KEY, "-d", body, f"localhost:2000{CHAT_PATH}"):
        child = eventually(lambda: running.model("cpu/worker").get("pid"))
        running.run("llamasup pause")
        eventually(lambda: running.run(f"ps -o state= {child}") == "T")
        running.run("systemctl stop llamasup")
    assert (running.llama_processes(), running.show("Result")) == ([], "success")
    eventually(lambda: running.show("ActiveState", "llamasup.socket") == "inactive")
    assert running.http("/health")[0] == 0, "a client must not start it again"
    running.run("systemctl start llamasup && llamasup resume")


def test_a_config_error_does_not_restart_in_a_loop_even_with_a_client_waiting(running):
    def starts():
        return running.journal().count("Starting llamasup")

    before = starts()
    running.run(f"echo 'lissten: 9' >> {CONFIG} && systemctl restart --no-block llamasup")
    eventually(lambda: running.http("/health")[0] == 0 and running.show("ActiveState") == "failed")
    throughout(lambda: running.http("/health")[0] == 0 and starts() == before + 1, seconds=3)
    assert running.show("ExecMainStatus") == "78"


def test_an_upgrade_that_does_not_start_leaves_the_old_version_working(running):
    release = running.run("readlink /opt/llamasup/current")
    releases = running.run("ls /opt/llamasup/releases")
    installer = edited_checkout(running, "daemon.py", "\ndef run(*_): raise SystemExit('this version is broken')\n")
    result = running.attempt(installer)
    assert result.returncode == 1 and "this version is broken" in result.stdout
    assert running.run("readlink /opt/llamasup/current") == release
    assert running.run("ls /opt/llamasup/releases") == releases
    running.answer("worker", key=KEY)


def test_an_upgrade_whose_packages_do_not_install_never_touches_the_daemon(running):
    pid = running.show("MainPID")
    releases = running.run("ls /opt/llamasup/releases")
    result = running.attempt(edited_checkout(running, "../pyproject.toml", "not toml"))
    assert result.returncode == 1 and "nothing has changed" in result.stderr
    assert (running.show("MainPID"), running.run("ls /opt/llamasup/releases")) == (pid, releases)


def test_uninstall_keeps_models_config_and_batches(running, awkward_tmpdir):
    running.write(DROP_IN, "[Service]\n")
    line = {"custom_id": "kept", "method": "POST", "url": CHAT_PATH, "body": chat_body("worker")}
    running.write("/srv/line.jsonl", json.dumps(line))
    running.run("llamasup batch submit /srv/line.jsonl --wait")
    folders = f"/etc/llamasup {HOME}/models {HOME}/.cache/huggingface /var/lib/llamasup/batches"
    kept = f"find {folders} -not -name '*-wal' -not -name '*-shm' | sort"  # SQLite drops those two when it closes
    before = running.run(kept).splitlines()
    without_sudo = running.attempt(ada("llamasup init --uninstall"))
    assert without_sudo.returncode == 1 and "sudo llamasup init --uninstall" in without_sudo.stderr
    # This is what a new minor version of Python sees: only the packages of another version.
    running.run("cd /opt/llamasup/current/lib && mv python3.* python3.0 && ! llamasup --version")
    running.as_ada(f"sudo {awkward_tmpdir} {QUICKLY} /srv/checkout/install.sh --uninstall")
    assert running.run(kept).splitlines() == before
    assert (running.llama_processes(), running.http("/health")[0]) == ([], 0)
    left = running.run("find /etc/systemd /opt /usr/local /var/cache -path '*llamasup*' -not -type d")
    assert left == DROP_IN
    assert running.show("LoadState") == "not-found"


class LongBatch:
    """A batch that is paused while the service changes under it, so that it cannot end early."""

    LINES = batches.requests(60, "worker", tokens=100)

    def __init__(self, machine):
        self._machine = machine
        machine.write("/srv/lines.jsonl", batches.jsonl(self.LINES).decode())
        self.id = json.loads(machine.as_ada("llamasup batch submit /srv/lines.jsonl --json"))["id"]

    def results(self):
        return self._machine.http(f"/v1/batches/{self.id}/results", key=KEY)[1].splitlines()

    def counts(self):
        return json.loads(self._machine.http(f"/v1/batches/{self.id}", key=KEY)[1])["request_counts"]

    def run_a_little(self):
        """Lets more lines finish, pauses the batch again, and returns all its results so far."""
        before = self.counts()["completed"]
        self._machine.http("/admin/resume", {}, key=KEY)
        eventually(lambda: self.counts()["completed"] > before)
        self._machine.http("/admin/pause", {"duration": "1h"}, key=KEY)
        results = self.results()
        assert before < len(results) < len(self.LINES)
        return results


def test_a_half_done_batch_outlasts_an_upgrade_from_the_first_release_and_the_way_back(first_release):
    def is_todays():
        return machine.http("/admin/usage", key=KEY)[0] == 200

    machine = first_release
    batch = LongBatch(machine)
    under_the_old = batch.run_a_little()
    old = machine.run("readlink /opt/llamasup/current")
    config = machine.run("cat /etc/llamasup/*.*")
    socket = machine.show("InvocationID", "llamasup.socket")
    assert not is_todays()

    way_back = advice(machine.as_ada(QUICK_INSTALL), "To go back")
    new = machine.run("readlink /opt/llamasup/current")
    assert is_todays()
    assert (machine.show("User"), machine.run("cat /etc/llamasup/*.*")) == ("ada", config)
    under_the_new = batch.run_a_little()

    assert way_back.replace(Path(old).name, "PREVIOUS") in INSTALL_PAGE.read_text().splitlines()
    machine.as_ada(way_back)
    assert not is_todays()
    after_going_back = batch.run_a_little()

    machine.as_ada(way_back.replace(old, new))
    machine.as_ada(f"llamasup resume && llamasup batch show {batch.id} --wait")
    results = batch.results()
    assert batch.counts() == {"total": len(batch.LINES), "completed": len(batch.LINES), "failed": 0}
    assert batches.ids_of(map(json.loads, results)) == batches.ids_of(batch.LINES)
    assert {*under_the_old} < {*under_the_new} < {*after_going_back} < {*results}
    assert machine.show("InvocationID", "llamasup.socket") == socket, "the ports must have stayed open"
