"""Mixed traffic from several named clients, who count it themselves, and the check of the history against that."""

import itertools
import json
import random
import threading
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass

import httpx

from tests.rig import batches
from tests.rig.daemon import CHAT_PATH, ENDLESS, chat_body, gpu, presets
from tests.rig.rights import as_client
from tests.rig.upstream import refuse
from tests.rig.waiting import eventually, in_background

CLIENTS = ("ada", "bob", "cem", "night")
LOST_SECONDS = 3  # the one second that the manual states, and two for a busy machine
EARLIER_SECONDS = 600  # the checks look back this far before the traffic, since they take time themselves

_LOADS_QUICKLY = {"fit": "off", "no-warmup": "true"}


def settings(upstream):
    """Returns the config of two models that take turns, and of a url server that refuses one prompt.

    The drain is short, because a restart waits it out if it catches an endless stream before its cancel.
    """
    upstream.behaviour = batches.by_prompt({"refused": refuse(400)})
    servers = {"gpu": gpu(presets(a=_LOADS_QUICKLY, b=_LOADS_QUICKLY), max_wait="1s"), "paid": upstream.server()}
    return {"servers": servers, "drain_timeout": "3s"}


@dataclass
class Counted:
    """Holds one request as its client saw it. The times are on the monotonic clock."""

    client: str
    kind: str
    began: float
    id: str | None = None
    ended: float | None = None  # unless the daemon went away under it
    outcome: str = "ok"
    input_tokens: int = 0
    output_tokens: int = 0

    def note(self, body):
        """Notes the tokens or the error in an answer, or in one event of a stream."""
        if body.get("usage"):
            self.input_tokens = body["usage"]["prompt_tokens"]
            self.output_tokens = body["usage"]["completion_tokens"]
        if "error" in body:
            self.outcome = body["error"].get("code") or "client_error"


class Traffic:
    """Sends requests for as long as its block runs. Each client rests for up to `rest_seconds` more between two."""

    def __init__(self, daemon, rest_seconds=0):
        self.counted = []
        self._rest_seconds = rest_seconds
        self._daemon = daemon
        self._is_over = threading.Event()
        self._clients = []

    def __enter__(self):
        self._clients = [
            in_background(self._ask, "ada", 0, (_plain, "a"), (_stream, "a"), (_cancel, "a"), (_leave, "a")),
            in_background(self._ask, "bob", 1, (_stream, "b")),
            in_background(self._ask, "cem", 0.05, (_plain, "paid/m"), (_refused, "paid/m"), (_plain, "nothing")),
            in_background(self._run_batches, "night"),
        ]
        return self

    def __exit__(self, *_):
        self._is_over.set()
        for client in self._clients:
            client.result(90)

    def wait_for_each_kind(self, at_least_seconds=0):
        """Waits for so long, and until requests of every kind have begun and ended from now on."""
        since = time.monotonic()
        wanted = {"ada": 4, "bob": 1, "cem": 3, "night": 1}

        def is_enough():
            for client in self._clients:
                assert not client.done(), client.result()
            new = [each for each in self.counted if each.began > since and each.ended]
            kinds = Counter(client for client, _ in {(each.client, each.kind) for each in new})
            return kinds == wanted

        self._is_over.wait(at_least_seconds)
        eventually(is_enough, seconds=60)

    def _ask(self, name, rest_seconds, *mix):
        client = as_client(self._daemon, name)
        chance = random.Random(name)
        for send, model in itertools.cycle(mix):
            counted = Counted(name, f"{send.__name__} {model}", time.monotonic())
            self.counted.append(counted)
            with suppress(httpx.TransportError):
                send(client, model, counted)
                counted.ended = time.monotonic()
            if self._is_over.wait(rest_seconds + 0.01 + chance.uniform(0, self._rest_seconds)):
                return

    def _run_batches(self, name):
        client = as_client(self._daemon, name)
        while not self._is_over.wait(0.2 + 2 * self._rest_seconds):
            began = time.monotonic()
            file = _patiently(batches.upload, client, batches.jsonl(batches.requests(5, "paid/m"))).json()["id"]
            with suppress(httpx.TransportError):  # the daemon may have made the batch all the same
                batches.create(client, file)
            listed = _patiently(client.http.get, "/v1/batches").json()["data"]
            for batch in (batches.Handle(client, each["id"]) for each in listed if each["input_file_id"] == file):
                _patiently(batch.wait)
                for line in _patiently(batch.outputs):
                    counted = Counted(name, "batch", began, line["response"]["request_id"], time.monotonic())
                    counted.note(line["response"]["body"])
                    self.counted.append(counted)


def run_across_a_crash_and_a_restart(service, seconds=0, rest_seconds=0):
    """Returns what the clients counted, and the moment of the crash. Its three parts last at least `seconds` in all."""
    with Traffic(service, rest_seconds) as traffic:
        traffic.wait_for_each_kind(seconds / 3)
        safe_at = time.monotonic() + LOST_SECONDS
        eventually(lambda: time.monotonic() > safe_at)  # so that the crash may lose none of those
        service.kill()
        crashed_at = time.monotonic()
        service.wait_until_restarted()
        traffic.wait_for_each_kind(seconds / 3)
        service.restart()
        traffic.wait_for_each_kind(seconds / 3)
    return traffic.counted, crashed_at


def check_history_and_usage(daemon, counted, crashed_at):
    """Compares both commands with what the clients counted. Returns the answered requests that the crash lost."""
    since = f"--since={time.monotonic() - counted[0].began + EARLIER_SECONDS:.0f}s"
    kept = {}
    for client in CLIENTS:
        history = daemon.cli_json("history", since, "--client", client, "--limit", 10_000)
        of_the_client = {each["id"]: each for each in history["requests"]}
        assert (history["has_more"], len(of_the_client)) == (False, len(history["requests"]))
        kept |= of_the_client
    failures = daemon.cli_json("history", since, "--failed", "--limit", 10_000)
    assert sum("without a stop" in event["text"] for event in failures["events"]) == 1

    answered = {each.id: each for each in counted if each.ended}
    lost = [each for each in answered.values() if each.id not in kept]
    assert not [each for each in lost if each.ended < crashed_at - LOST_SECONDS or each.began > crashed_at]

    totals = defaultdict(Counter)
    for request_id, record in kept.items():
        tokens = record["tokens"] or {"input": 0, "output": 0}
        figures = record["caller"], record["outcome"], tokens["input"], tokens["output"]
        seen = answered.get(request_id)
        if seen:
            assert figures == (seen.client, seen.outcome, seen.input_tokens, seen.output_tokens), seen
        totals[record["caller"]].update(requests=1, failed=int(record["outcome"] not in ("ok", "cancelled")))
        totals[record["caller"]].update(input_tokens=tokens["input"], output_tokens=tokens["output"])
    rows = {row["name"]: row for row in daemon.cli_json("usage", since)["rows"]}
    assert {name: {key: row[key] for key in totals[name]} for name, row in rows.items()} == totals

    # The lines that are in flight at a crash or a restart run again, and only their last run is in the results.
    unknown = [record["caller"] for request_id, record in kept.items() if request_id not in answered]
    assert set(unknown) <= {"night"} and len(unknown) <= 2 * 5, unknown
    return lost


def _patiently(function, *arguments):
    """Calls it again if the daemon goes away under it. The socket then holds the connection for the next one."""
    for _ in range(3):
        with suppress(httpx.TransportError):
            return function(*arguments)
    return function(*arguments)


def _plain(client, model, counted, prompt="Hello"):
    answer = client.chat(model, prompt=prompt)
    counted.id = answer.headers["X-Request-Id"]
    counted.note(answer.json())


def _refused(client, model, counted):
    _plain(client, model, counted, prompt="refused")


def _stream(client, model, counted):
    for event in _events(client, model, counted, tokens=6):
        counted.note(event)


def _cancel(client, model, counted):
    """Reads on while it cancels, because during a restart the cancel waits in the socket until the stream has ended."""
    events = _events(client, model, counted, ENDLESS)
    counted.note(next(events))
    cancelling = in_background(client.admin, "cancel", id=counted.id)
    for event in events:
        counted.note(event)
    with suppress(httpx.TransportError):  # the stream has ended all the same, and is counted
        cancelling.result(90)


def _leave(client, model, counted):
    events = _events(client, model, counted, ENDLESS)
    counted.outcome = "cancelled"
    counted.note(next(events))
    events.close()


def _events(client, model, counted, tokens):
    body = chat_body(model, tokens, stream=True, stream_options={"include_usage": True})
    with client.http.stream("POST", CHAT_PATH, json=body) as response:
        counted.id = response.headers["X-Request-Id"]
        for line in response.iter_lines():
            if line.startswith(("data: {", "{")):
                yield json.loads(line.removeprefix("data: "))
