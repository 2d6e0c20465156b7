"""The soak's users beside plain chats: agents, named keys, other kinds of model, and an admin who changes things.

Each step does one thing, counts it, and adds to `faults` whatever a user must never see. Errors are allowed.
"""

import json
from contextlib import suppress

import httpx

from tests.rig.daemon import CHAT_PATH, ENDLESS, chat_body
from tests.rig.fleet import KEY
from tests.rig.parts import TINY
from tests.rig.program import SOUND
from tests.rig.rights import key_of
from tests.rig.talk import words

CLIENTS = {
    "agent": {},
    "guest": {"models": ["complete"], "may_swap": False},
    "crawler": {"priority": "background"},
}
_SHARED_START = words(150, "start")
_LAST_EVENTS = {"/v1/messages": "message_stop", "/v1/responses": "response.completed"}
_ERROR_EVENTS = ("error", "response.failed")


def write_keys(daemon):
    named = "".join(f"key-of-{name} {name}\n" for name in CLIENTS)
    (daemon.folder / "keys").write_text(f"{KEY}\n{named}")
    (daemon.folder / "admin-keys").write_text(f"{KEY}\n")


class Users:
    def __init__(self, daemons, counts, faults, done):
        self._daemons = daemons
        self._counts = counts
        self._faults = faults
        self._done = done

    @property
    def steps(self):
        return [self._talk, self._try_a_restricted_key, self._use_other_models, self._administer]

    def do_every_chore(self):
        """A daemon imports the code for a chore when it first needs it, which must not count as growth."""
        for daemon in self._daemons:
            for chore in self._chores:
                with suppress(httpx.NetworkError, httpx.RemoteProtocolError):
                    chore(daemon)

    @property
    def _chores(self):
        return [self._cancel_a_stream, self._add_and_remove_a_key, self._add_and_remove_a_model]

    def _talk(self, dice):
        """Holds a conversation that begins as all the others do, so that it is saved and restored across swaps."""
        daemon = dice.choice(self._daemons)
        path = dice.choice(list(_LAST_EVENTS))
        model = dice.choice(["coder", "other", "any"])
        headers = key_of(dice.choice(["agent", "agent", "crawler"]))
        turns = [{"role": "system", "content": _SHARED_START}] if path == "/v1/responses" else []
        for _ in range(dice.randrange(2, 6)):
            turns.append({"role": "user", "content": words(30, dice.random())})
            body = {"model": model, "stream": True}
            if path == "/v1/messages":
                body |= {"system": _SHARED_START, "messages": turns, "max_tokens": 40}
            else:
                body |= {"input": turns, "max_output_tokens": 40}
            with suppress(httpx.NetworkError, httpx.RemoteProtocolError):
                self._judge_a_turn(path, daemon.http.post(path, json=body, headers=headers))
            answer = {"role": "assistant", "content": words(10, dice.random())}
            turns.append(answer | {"type": "message"} if path == "/v1/responses" else answer)
            if self._done.wait(dice.uniform(0, 2)):
                return

    def _judge_a_turn(self, path, reply):
        events = [line.removeprefix("event: ") for line in reply.text.split("\n") if line.startswith("event: ")]
        last = events[-1] if events else None
        if last in (_LAST_EVENTS[path], "response.incomplete"):
            self._counts["agents' turns whole"] += 1
        elif reply.status_code == 400:
            self._faults.append(f"a good turn on {path} was refused as a bad one: {reply.text[-400:]}")
        elif reply.is_error or last in _ERROR_EVENTS:
            self._counts["agents' turns with an error"] += 1
        else:
            self._faults.append(f"a turn on {path} ended short with no error: {reply.text[-400:]}")

    def _try_a_restricted_key(self, dice):
        daemon = dice.choice(self._daemons)
        model = dice.choice(["complete", "complete", "coder", "rx/small", "provided"])
        with suppress(httpx.NetworkError, httpx.RemoteProtocolError):
            reply = daemon.chat(model, headers=key_of("guest"))
            self._counts[f"a restricted key got {reply.status_code}"] += 1
            if model != "complete" and reply.status_code != 403:
                self._faults.append(f"a restricted key got {reply.status_code} for {model}")
            history = daemon.http.get("/admin/history", headers=key_of("guest"))
            callers = {each["caller"] for each in history.json()["requests"]} if history.is_success else set()
            if callers - {"guest"}:
                self._faults.append(f"a restricted key saw the requests of {callers}")
        self._done.wait(dice.uniform(1, 5))

    def _use_other_models(self, dice):
        """Asks a model that is kept loaded, and a program that is not llama.cpp."""
        daemon = dice.choice(self._daemons)
        with suppress(httpx.NetworkError, httpx.RemoteProtocolError):
            vectors = daemon.http.post("/v1/embeddings", json={"model": "embed", "input": ["a cat", "a dog"]})
            self._counts["embeddings"] += vectors.is_success
            if vectors.is_success and len(vectors.json()["data"]) != 2:
                self._faults.append(f"two texts did not get two embeddings: {vectors.text[:400]}")
            speech = daemon.http.post("/v1/audio/speech", json={"model": "voice/m", "input": "Hello"})
            self._counts["answers of a program"] += speech.is_success
            if speech.is_success and speech.content != SOUND:
                self._faults.append("a program's answer was changed on its way")
        self._done.wait(dice.uniform(1, 6))

    def _administer(self, dice):
        chore = dice.choice(self._chores)
        with suppress(httpx.NetworkError, httpx.RemoteProtocolError):
            chore(dice.choice(self._daemons))
        self._done.wait(dice.uniform(1, 8))

    def _cancel_a_stream(self, daemon):
        with daemon.http.stream("POST", CHAT_PATH, json=chat_body("other", ENDLESS, stream=True)) as reply:
            request_id = reply.headers.get("X-Request-Id")
            if reply.is_error or not daemon.admin("cancel", id=request_id).is_success:
                return
            last = [line for line in reply.iter_lines() if line.startswith("data: {")][-1]
        self._counts["streams cancelled"] += 1
        if "error" not in json.loads(last.removeprefix("data: ")):
            self._faults.append(f"a cancelled stream ended with no error: {last}")
        self._counts["requests explained"] += daemon.http.get("/admin/explain", params={"name": request_id}).is_success

    def _add_and_remove_a_key(self, daemon):
        """A removal comes first, since a kill may have left the last round's key."""
        daemon.admin("keys/remove", name="visitor")
        added = daemon.admin("keys/add", name="visitor")
        if added.is_error:
            return
        headers = {"Authorization": f"Bearer {added.json()['key']}"}
        if self._holds_at_once(added) and daemon.http.get("/v1/models", headers=headers).status_code == 401:
            self._faults.append("a new key was refused")
        removed = daemon.admin("keys/remove", name="visitor")
        is_removed = removed.is_success and self._holds_at_once(removed)
        if is_removed and daemon.http.get("/v1/models", headers=headers).status_code != 401:
            self._faults.append("a removed key was let in")
        self._counts["keys added and removed"] += is_removed

    def _holds_at_once(self, change):
        """Only a daemon that is stopping, and so closes each connection, may leave a change for its next start."""
        is_reloaded = change.json()["reloaded"]
        if not is_reloaded and change.headers.get("Connection") != "close":
            self._faults.append("a change of keys did not reload a daemon that was running")
        return is_reloaded

    def _add_and_remove_a_model(self, daemon):
        server = "xeon" if daemon.host == "beast" else "rx"
        name = f"added-on-{daemon.host}"
        daemon.admin("remove", name=name)
        if daemon.admin("add", source=str(TINY), name=name, server=server).is_error:
            return
        self._counts["models added that answered"] += daemon.chat(name).is_success
        self._counts["models removed"] += daemon.admin("remove", name=name).is_success
