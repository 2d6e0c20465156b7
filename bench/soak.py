"""Two real daemons under mixed load, while children, routers and daemons are killed or stopped at random.

A provider answers with errors, bodies are large, disks fill up, descriptors run out, weights change, and GPUs are lent.
soak_users.py adds agents, named keys, other kinds of model, and an admin's changes.
In the first fifth only children and routers are killed, and no client may then get an error. Daemons are killed only in
the next three tenths, so that the rest shows whether memory and descriptors stay flat.
The seed fixes the choices, though not how they interleave.
"""

import argparse
import json
import random
import re
import shutil
import signal
import socket
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx
import psutil
import yaml

from bench.soak_faults import Provider, changed_weights, full_disk, loan, no_descriptors
from bench.soak_users import CLIENTS, Users, write_keys
from bench.workshop import scratch
from llamasup.system import heap
from tests.rig.daemon import CHAT_PATH, Daemon, chat_body, cpu, gpu, presets, served_by
from tests.rig.fleet import POOLS, two_hosts
from tests.rig.parts import TINY
from tests.rig.program import program
from tests.rig.small_disk import small_disk
from tests.rig.waiting import eventually, in_background, process_state

NAMES = ("coder", "coder", "other", "third", "complete", "overnight", "any", "provided", "provided", "cloud/m")
MORE_POOLS = {
    "provided": {"use": ["cloud/m", "rx/small"]},
    "any": {"use": [["mi25/other", "rx/small"]], "prefer": "loaded", "set": {"top_k": 1}},
}
PROMPTS = ("Hello", "Tell me about rivers. " * 60)
LONGEST_REQUEST = 180
LARGEST_BODY_BYTES = 20 * 2**20
MOST_BATCHES_AT_ONCE = 4
MEMORY_GROWTH = 1.1
DESCRIPTOR_GROWTH = 4


def servers(version, weights):
    quick = {"stall_timeout": "3s", "max_wait": "2s"}
    return {
        "mi25": gpu(presets("other", third={"model": weights}, coder={"seed": version}), host="beast", **quick),
        "xeon": cpu(presets("big"), host="beast", **quick),
        "rx": gpu(
            presets("small", embed={"embeddings": True, "pooling": "mean"}),
            host="athena",
            stall_timeout="3s",
            keep_loaded=["embed"],
            idle_load="small",
        ),
        "voice": program(host="athena", idle_unload="2s"),
        "spare": cpu(presets("coder32"), host="athena", standby_for="beast", idle_unload="2s", **quick),
    }


def set_batch_hours(daemon, *, are_now):
    """Replaces the config in one step, since its daemon may be starting or reloading."""
    start = (time.localtime().tm_hour + (-3 if are_now else 3)) % 24
    config = yaml.safe_load(daemon.config_file.read_text())
    config["pause"]["batch_hours"] = f"{start:02}:00-{(start + 8) % 24:02}:00"
    draft = daemon.config_file.with_suffix(".draft")
    draft.write_text(yaml.safe_dump(config, sort_keys=False))
    draft.replace(daemon.config_file)


class Soak:
    def __init__(self, daemons, disks, provider, weights, seed, counts):
        self.daemons = daemons
        self.disks = disks
        self.provider = provider
        self.weights = weights
        self.seed = seed
        self.counts = counts
        self.faults = []
        self.batches = []
        self.allows_errors = True
        self._done = threading.Event()
        self.users = Users(daemons, counts, self.faults, self._done)
        self._asking = set()  # the moments at which the requests in flight began
        self._hit = set()  # those of them that were there at the last kill

    def run(self, phase, seconds, *, may_kill_daemons=False, allows_errors=True):
        self._done.clear()
        self.allows_errors = allows_errors
        self.provider.is_faulty = allows_errors
        steps = [*[self._ask] * 4, self._leave, self._submit, self._reload, self._count_residents, self._look]
        if allows_errors:
            steps += [self._ask_with_a_large_body, self._trouble_a_host, *self.users.steps]
        else:
            steps.append(self._ask_at_length)
        steps.append(lambda dice: self._break_something(dice, may_kill_daemons))
        workers = [in_background(self._repeat, step, f"{self.seed}/{phase}/{n}") for n, step in enumerate(steps)]
        self._done.wait(seconds)
        self._done.set()
        for worker in workers:
            worker.result(LONGEST_REQUEST)

    def settle(self):
        """With the load gone, all must come to rest and work. Returns each daemon's memory and descriptors."""
        self.provider.is_faulty = False
        for daemon in self.daemons:  # a key without credit rests for longer than this waits, or until a reload
            set_batch_hours(daemon, are_now=True)
            daemon.admin("reload").raise_for_status()
        for name in set(NAMES):
            for daemon in self.daemons:
                eventually(lambda daemon=daemon, name=name: daemon.chat(name).status_code == 200, 120)
        while self.batches:
            self._check_batch(*self.batches.pop())
        for daemon in self.daemons:
            eventually(lambda daemon=daemon: served_by(daemon.chat("coder")) == "mi25/coder", 120)
            eventually(lambda daemon=daemon: served_by(daemon.chat("provided")) == "cloud/m", 120)
        for daemon in self.daemons:
            daemon.admin("unload").raise_for_status()
            eventually(lambda daemon=daemon: not daemon.children() and len(daemon.routers()) == 2)
            assert (daemon.status()["running"], daemon.status()["waiting"]) == (0, 0)
        time.sleep(3 * heap.DELAY_SECONDS)  # a daemon gives freed memory back only a moment after its last request
        processes = [psutil.Process(daemon.process.pid) for daemon in self.daemons]
        return [(process.memory_info().rss / 2**20, _descriptors(process)) for process in processes]

    def _repeat(self, step, seed):
        dice = random.Random(seed)
        while not self._done.is_set():
            step(dice)

    def _ask(self, dice, most_tokens=200, **fields):
        daemon = dice.choice(self.daemons)
        tokens = dice.randrange(1, most_tokens)
        is_stream = dice.random() < 0.7
        options = {"stream": True, "stream_options": {"include_usage": True}} if is_stream else {}
        began = time.monotonic()
        ask = {"model": dice.choice(NAMES), "tokens": tokens, "prompt": dice.choice(PROMPTS)}
        reply = None
        self._asking.add(began)
        try:
            reply = daemon.chat(**ask, **options, **fields)
            outcome = _judge(reply, tokens, is_stream)
        except httpx.TimeoutException:
            outcome = None
        except httpx.TransportError:
            outcome = "error: connection lost"
        self._asking.discard(began)
        if not outcome or time.monotonic() - began > LONGEST_REQUEST:
            self.faults.append(f"a request for {ask['model']} on {daemon.host} hung, or ended short with no error")
        if outcome != "whole" and not self.allows_errors:
            self.faults.append(f"a dead child or router gave a client {outcome}: {reply and reply.text[-400:]}")
        self.counts[f"request {outcome}"] += 1
        self.counts["requests while only children and routers were killed"] += not self.allows_errors
        self._done.wait(dice.uniform(0, 0.6 if outcome == "whole" else 2))

    def _ask_at_length(self, dice):
        """Asks for an answer that is long enough to be cut."""
        self._ask(dice, most_tokens=1200)

    def _ask_with_a_large_body(self, dice):
        """Sends a large field that no model reads, so that the answer can be judged like any other."""
        self._ask(dice, padding="a" * dice.randrange(2**20, LARGEST_BODY_BYTES))
        self.counts["large bodies"] += 1
        self._done.wait(dice.uniform(1, 6))

    def _leave(self, dice):
        daemon = dice.choice(self.daemons)
        with suppress(OSError), daemon.unread_chat(dice.choice(NAMES), 1000, stream=dice.random() < 0.5):
            self._done.wait(dice.uniform(0, 0.5))
            self.counts["clients that left"] += 1
        self._done.wait(dice.uniform(0, 3))

    def _submit(self, dice):
        daemon = dice.choice(self.daemons)
        count = dice.randrange(1, 30)
        body = chat_body("overnight", 20)
        lines = [
            json.dumps({"custom_id": str(n), "method": "POST", "url": CHAT_PATH, "body": body}) for n in range(count)
        ]
        with suppress(httpx.HTTPError):
            listed = daemon.http.get("/v1/batches?limit=100").raise_for_status().json()["data"]
            if sum(batch["status"] != "completed" for batch in listed) < MOST_BATCHES_AT_ONCE:
                upload = daemon.http.post(
                    "/v1/files", data={"purpose": "batch"}, files={"file": "\n".join(lines).encode()}
                )
                order = {"input_file_id": upload.raise_for_status().json()["id"], "endpoint": CHAT_PATH}
                created = daemon.http.post("/v1/batches", json=order | {"completion_window": "24h"})
                self.batches.append((created.raise_for_status().json()["id"], daemon, count))
        self._done.wait(dice.uniform(2, 10))

    def _check_batch(self, batch_id, daemon, count):
        def completed():
            batch = daemon.http.get(f"/v1/batches/{batch_id}").json()
            return batch["status"] == "completed" and batch

        batch = eventually(completed, 180)
        ids = []
        for kind in ("output", "error"):
            if file_id := batch[f"{kind}_file_id"]:
                lines = daemon.http.get(f"/v1/files/{file_id}/content").content.splitlines()
                ids += [int(json.loads(line)["custom_id"]) for line in lines]
                self.counts[f"batch lines in an {kind} file"] += len(lines)
        if sorted(ids) != list(range(count)):
            self.faults.append(f"{batch_id} does not have each of its {count} lines once: {sorted(ids)}")

    def _reload(self, dice):
        daemon = dice.choice(self.daemons)
        version = dice.randrange(1000)
        good = daemon.folder / "mi25.ini"
        draft = good.with_suffix(".draft")
        draft.write_text(servers(version, self.weights)["mi25"]["presets"])
        draft.replace(good)
        set_batch_hours(daemon, are_now=dice.random() < 0.8)
        with suppress(httpx.TransportError):
            self.counts["reloads"] += daemon.admin("reload").status_code == 200
        self._done.wait(dice.uniform(3, 15))

    def _look(self, dice):
        """Reads what an admin would, and now and then has a model loaded with nobody waiting for it."""
        daemon = dice.choice(self.daemons)
        with suppress(httpx.TransportError):
            for path in ("status", "history", "usage"):
                self.counts[f"readings of {path}"] += daemon.http.get(f"/admin/{path}").is_success
            if dice.random() < 0.2:
                daemon.admin("load", model=dice.choice(NAMES), wait=False)
                for action in daemon.http.get("/admin/status").json().get("actions", []):
                    self.counts["loads called off"] += daemon.admin("cancel", id=action["id"]).is_success
        self._done.wait(dice.uniform(1, 5))

    def _count_residents(self, dice):
        for daemon in self.daemons:
            by_server = {}
            for child in daemon.children():
                with suppress(psutil.Error):
                    server = Path(child.cwd()).name.removeprefix("llamasup-").partition("-")[0]
                    if "--embeddings" not in child.cmdline():  # which is kept beside the others
                        by_server.setdefault(server, []).append(child.pid)
            for server, pids in by_server.items():  # looked at again, since a scan is not one moment
                if sum(process_state(pid) != "gone" for pid in pids) > 1:
                    self.faults.append(f"{server} had {len(pids)} models at once")
        self._done.wait(0.1)

    def _trouble_a_host(self, dice):
        troubles = {
            "moments without descriptors": no_descriptors(dice.choice(self.daemons)),
            "loans": loan(dice.choice(self.daemons)),
            "weights deleted": changed_weights(self.weights, None),
            "weights cut short": changed_weights(self.weights, dice.randrange(TINY.stat().st_size)),
        }
        if self.disks:
            troubles["full disks"] = full_disk(dice.choice(self.disks))
        name = min(troubles, key=lambda name: self.counts[name] + dice.uniform(0, 1.5))  # a short run draws each
        with troubles[name]:
            self.counts[name] += 1
            self._done.wait(dice.uniform(0.1, 1.5) if name == "moments without descriptors" else dice.uniform(1, 6))
        self._done.wait(dice.uniform(1, 5))

    def _break_something(self, dice, may_kill_daemons):
        daemon = dice.choice(self.daemons)
        if not self.allows_errors:
            self._outwait_the_last_kill()
        if self._done.is_set():
            return
        kind = dice.choice(["children", "children", "routers", "daemon" if self.allows_errors else "children"])
        # A load that someone else has stopped fails, and its waiters are told.
        stop = signal.SIGSTOP if self.allows_errors else signal.SIGKILL
        number = dice.choice([signal.SIGKILL, signal.SIGKILL, stop, signal.SIGTERM])
        if kind != "daemon":
            victims = getattr(daemon, kind)()
            with suppress(psutil.Error, IndexError):
                dice.choice(victims).send_signal(number)
                self.counts[f"{number.name} to {kind}"] += 1
        elif number == signal.SIGSTOP or not may_kill_daemons:
            daemon.process.send_signal(signal.SIGSTOP)
            time.sleep(dice.uniform(0.5, 5))
            daemon.process.send_signal(signal.SIGCONT)
            self.counts["SIGSTOP to daemons"] += 1
        else:
            daemon.process.send_signal(number)
            daemon.process.wait(60)
            eventually(lambda: not daemon.processes(), 10)
            daemon.start()
            self.counts[f"{number.name} to daemons"] += 1
        self._hit = set(self._asking)
        self._done.wait(dice.uniform(1, 7))

    def _outwait_the_last_kill(self):
        """Lets what may have been hit come to its end, since a request or a load is tried only once more."""
        loading = self._loading()
        while (loading or self._hit & self._asking) and not self._done.wait(0.1):
            loading &= self._loading()

    def _loading(self):
        servers = (server for daemon in self.daemons for server in daemon.status()["servers"])
        models = ((server, model) for server in servers if server["kind"] == "local" for model in server["models"])
        return {(server["name"], model["name"]) for server, model in models if model["state"] == "loading"}


def _judge(reply, tokens, is_stream):
    """`whole`, an error that a client can see, or nothing."""
    is_stream = is_stream and reply.status_code == 200
    texts = [line[6:] for line in reply.content.splitlines() if line.startswith(b"data: ")] if is_stream else []
    is_ended = texts[-1:] == [b"[DONE]"] or not is_stream
    last = json.loads((texts[:-1] if is_ended else texts)[-1] if texts else reply.content)
    if "error" in last and (reply.status_code != 200 or is_stream):
        return f"error: {last['error']['code']}"
    return "whole" if is_ended and last.get("usage", {}).get("completion_tokens") == tokens else None


def _continuations(daemon):
    lines = daemon.http.get("/metrics").text.splitlines()
    return sum(int(float(line.split()[-1])) for line in lines if line.startswith("llamasup_continuations_total"))


def _packets_in(listener):
    count = 0
    with suppress(BlockingIOError):
        while listener.recv(1024, socket.MSG_DONTWAIT):
            count += 1
    return count


def _tracebacks(log):
    """Returns each different one, up to the line that names its exception."""
    return list(dict.fromkeys(re.findall(r"Traceback .*\n(?: .*\n)+.*", log)))


def _descriptors(process):
    """Without the connections that are kept for reuse, which come and go."""
    return process.num_fds() - len(process.net_connections("tcp"))


def _describe(daemon):
    """Prints what helps to find the cause of a hang."""
    print(f"--- {daemon.host}\n{daemon.log[-6000:]}", file=sys.stderr)
    for kind in ("routers", "children"):
        states = [process_state(process.pid) for process in getattr(daemon, kind)()]
        print(f"Its {kind} are {states}.", file=sys.stderr)
    print(daemon.cli("status").stdout, file=sys.stderr)


def main(minutes, seed):
    with scratch() as folder, ExitStack() as stack:
        counts = Counter()
        provider = stack.enter_context(closing(Provider(seed, counts)))
        weights = Path(shutil.copy(TINY, folder / "third.gguf"))
        disks = [stack.enter_context(small_disk(folder / host / "state")) for host in ("beast", "athena")]
        if not all(disks):
            print("No disk will be filled, since only root can mount a small one.")
        cloud = provider.server(backoff=["1s", "4s"], keys_env="PROVIDER_KEYS")
        config = {
            "servers": servers(0, weights) | {"cloud": cloud},
            "pools": POOLS | MORE_POOLS,
            "clients": CLIENTS,
            "admin_keys_file": "admin-keys",
            "env": {"PROVIDER_KEYS": ",".join(f"key-{number}" for number in range(8))},
            "drain_timeout": "5s",
            "keep_alive": "5s",
            "pause": {"linger": "300ms", "patience": "5s"},
        }
        alarm_clock = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        alarm_clock.bind(("127.0.0.1", 0))
        wake = {"mac": "02:00:00:00:00:01", "to": f"127.0.0.1:{alarm_clock.getsockname()[1]}"}
        daemons = two_hosts(lambda **own: stack.enter_context(closing(Daemon(folder / own["host"], **own))), **config)
        for daemon in daemons:
            hosts = daemon.config["hosts"]
            daemon.configure(hosts=hosts | {"beast": {"url": hosts["beast"], "wake": wake}})
            write_keys(daemon)
            daemon.start()
        soak = Soak(daemons, list(filter(None, disks)), provider, weights, seed, counts)
        seconds = 60 * minutes
        try:
            soak.settle()
            soak.run("children", 0.2 * seconds, allows_errors=False)
            counts["answers continued meanwhile"] = sum(map(_continuations, daemons))
            soak.run("kills", 0.3 * seconds, may_kill_daemons=True)
            soak.run("warming", 0.1 * seconds)
            soak.users.do_every_chore()
            before = soak.settle()
            soak.run("steady", 0.4 * seconds)
            after = soak.settle()
        except BaseException:
            for daemon in daemons:
                _describe(daemon)
            raise
        counts["wake packets"] = _packets_in(alarm_clock)
        for daemon, (old_mib, old_fds), (new_mib, new_fds) in zip(daemons, before, after, strict=True):
            change = f"{old_mib:.1f} to {new_mib:.1f} MiB, {old_fds} to {new_fds} descriptors"
            print(f"{daemon.host}: {change}")
            if new_mib > old_mib * MEMORY_GROWTH or new_fds > old_fds + DESCRIPTOR_GROWTH:
                soak.faults.append(f"{daemon.host} grew: {change}")
            if daemon.stop() != 0 or daemon.processes():
                soak.faults.append(f"{daemon.host} did not stop cleanly")
            soak.faults += [f"{daemon.host} logged a bug: {text}" for text in _tracebacks(daemon.log)]
    for name, count in sorted(soak.counts.items()):
        print(f"{count:7} {name}")
    print("\n".join(soak.faults) or "No fault.")
    return not soak.faults and soak.counts["request whole"] > 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=1)
    parser.add_argument("--seed", type=int, default=1)
    sys.exit(0 if main(**vars(parser.parse_args())) else 1)
