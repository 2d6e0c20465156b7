"""Turns the tally and the present state into Prometheus families. docs/monitoring.md lists them."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from llamasup.config.schema import Priority
from llamasup.dispatch.dispatcher import Dispatcher
from llamasup.dispatch.routing import known_as
from llamasup.policy.pause import MANUAL
from llamasup.policy.pools import State
from llamasup.reports.explain import ceiling_of
from llamasup.reports.status import Json
from llamasup.reports.tally import BUCKET_SECONDS, REQUEST_LABELS, Histogram, Tally

# By a label's value, or a tuple of them. A value that is not known is left out.
Values = Mapping[Any, float | None]

_BOUNDS = [*(str(float(seconds)) for seconds in BUCKET_SECONDS), "+Inf"]
_KEY_STATES = ("good", "resting", "rejected")


class Scrape(Collector):
    def __init__(self, dispatcher: Dispatcher, tally: Tally, status: Json) -> None:
        self._dispatcher, self._fleet, self._tally, self._status = dispatcher, dispatcher.fleet, tally, status
        self._now = time.monotonic()
        self._local = [server for server in status["servers"] if server["kind"] == "local"]

    def as_text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        for part in (self._requests, self._queue, self._models, self._memory, self._health, self._pools, self._batches):
            yield from part()
        yield from PROCESS_COLLECTOR.collect()

    def _requests(self) -> Iterator[Metric]:
        series, labels = self._tally.series.items(), REQUEST_LABELS
        ended = {(*key, outcome): count for key, each in series for outcome, count in each.outcomes.items()}
        yield _counter("requests", "Requests that ended.", (*labels, "outcome"), ended)
        yield _histogram("queue", "Time queued or waiting for a swap.", {key: each.queue for key, each in series})
        yield _histogram(
            "first_token", "From arrival to a stream's first event.", {k: s.first_token for k, s in series}
        )
        yield _histogram("request", "From arrival to the end.", {key: each.duration for key, each in series})
        yield _counter("input_tokens", "Prompt tokens, cached or not.", labels, {k: s.input_tokens for k, s in series})
        yield _counter(
            "cached_tokens", "Prompt tokens that were reused.", labels, {k: s.cached_tokens for k, s in series}
        )
        yield _counter("output_tokens", "Generated tokens.", labels, {k: s.output_tokens for k, s in series})
        yield _counter("cost", "Tokens times their server's price.", labels, {k: s.cost for k, s in series})

    def _queue(self) -> Iterator[Metric]:
        running = self._fleet.history.running.values()
        ages = {p: [self._now - t.arrived for t in running if t.why_waiting and t.priority is p] for p in Priority}
        served = {p: sum(t.priority is p for t in running) - len(ages[p]) for p in Priority}
        longest = {priority: max(each, default=0) for priority, each in ages.items()}
        yield _gauge("requests_running", "Requests being served.", ["priority"], served)
        yield _gauge("requests_waiting", "Requests that wait.", ["priority"], {p: len(ages[p]) for p in Priority})
        yield _gauge("longest_wait_seconds", "The age of the oldest request that waits.", ["priority"], longest)
        pause = self._status["pause"]
        causes = {"hand": pause["code"] == MANUAL, "session": pause["paused"] and pause["code"] != MANUAL}
        yield _gauge("paused", "Whether background work is held.", ["by"], causes)
        held = {name: server.controller.paused.total(self._now) for name, server in self._fleet.local.items()}
        yield _counter("paused_seconds", "Time that background work was held.", ["server"], held)

    def _models(self) -> Iterator[Metric]:
        models = {f"{server['name']}/{model['name']}": model for server in self._local for model in server["models"]}
        loaded = {target: model["state"] == "loaded" for target, model in models.items()}
        yield _gauge("model_loaded", "Whether a model is loaded.", ["target"], loaded)
        held = {target: model.get("memory_bytes", 0) for target, model in models.items()}
        yield _gauge("model_memory_bytes", "What a model holds on its server's device.", ["target"], held)
        yield _counter("model_loads", "Loads, and so swaps.", ["target"], self._events("model", "loaded", list(models)))
        failures = self._events("model", "failed", list(models))
        yield _counter("model_failures", "Failed loads and crashes.", ["target"], failures)
        swapping = {name: server.controller.swapping.total(self._now) for name, server in self._fleet.local.items()}
        yield _counter("swap_seconds", "Time spent loading and unloading.", ["server"], swapping)

    def _memory(self) -> Iterator[Metric]:
        meanings = {
            "total": "The memory of a server's device: VRAM, or system RAM.",
            "reserve": "What the guard keeps free.",
            "models": "What the server's models hold.",
            "others": "What other programs hold.",
        }
        for part, meaning in meanings.items():
            values = {(s["name"], s["device"]): s["memory"][f"{part}_bytes"] for s in self._local if s["memory"]}
            yield _gauge(f"memory_{part}_bytes", meaning, ["server", "device"], values)

    def _health(self) -> Iterator[Metric]:
        status, servers = self._status, self._status["servers"]
        yield _gauge("info", "This daemon.", ["host", "version"], {(status["host"], status["version"]): 1})
        builds = {(server["name"], server["build"]): 1 for server in self._local}
        yield _gauge("build_info", "The llama.cpp that a server runs.", ["server", "build"], builds)
        yield _gauge("reload_refused", "Whether the last reload was refused.", [], {(): self._tally.was_reload_refused})
        peers = {host["name"]: host["state"] != "down" for host in status["hosts"]}
        yield _gauge("peer_up", "Whether another host answers.", ["peer"], peers)
        up = {server["name"]: server["state"] != "down" for server in servers if server["kind"] != "peer"}
        yield _gauge("server_up", "Whether a server of this host, or a url server, is usable.", ["server"], up)
        degraded = {server["name"]: server["state"] == "degraded" for server in self._local}
        yield _gauge("server_degraded", "Whether the driver moved a model to system RAM.", ["server"], degraded)
        keys = {s["name"]: [_key_state(key) for key in s["keys"]] for s in servers if s.get("keys")}
        counts = {(name, state): each.count(state) for name, each in keys.items() for state in _KEY_STATES}
        yield _gauge("keys", "A url server's keys.", ["server", "state"], counts)
        ceilings = {s["name"]: ceiling_of(self._fleet, f"{s['name']}/*") for s in servers if s["kind"] == "url"}
        rates = {name: ceiling.per_minute / 60 for name, ceiling in ceilings.items() if ceiling}
        yield _gauge("ceiling_requests_per_second", "The most that a url server's limits allow.", ["server"], rates)

    def _pools(self) -> Iterator[Metric]:
        fleet, pools, standing = self._fleet, self._fleet.settings.config.pools, self._dispatcher.picker.standing
        found = Counter((name, standing(t, self._now).state) for name, pool in pools.items() for t in pool.targets)
        states = {(name, state): found[name, state] for name in pools for state in State}
        yield _gauge("pool_targets", "A pool's targets, by their state.", ["pool", "state"], states)
        moved = self._events("failover", "moved", list(pools))
        yield _counter("failovers", "Requests that moved on after a failed attempt.", ["pool"], moved)
        targets = [target for pool in pools.values() for target in pool.targets]
        is_open = {target: target in self._status["breakers"] for target in targets}
        yield _gauge("breaker_open", "Whether a target's breaker is open.", ["target"], is_open)
        yield _counter(
            "breaker_openings", "Times that it opened.", ["target"], self._events("breaker", "open", targets)
        )
        failed = {known_as(fleet, target): 0 for target in targets} | self._tally.failed_attempts
        yield _counter("failed_attempts", "Attempts that failed, though another may have served.", ["target"], failed)

    def _batches(self) -> Iterator[Metric]:
        unfinished = [batch for batch in self._status["batches"] if batch["ended_at"] is None]
        found = Counter("paused" if b["paused"] else "waiting" if b["reason"] else "running" for b in unfinished)
        states = {state: found[state] for state in ("running", "waiting", "paused")}
        yield _gauge("batches", "Unfinished batches.", ["state"], states)
        left = sum(batch["total"] - batch["completed"] - batch["failed"] for batch in unfinished)
        yield _gauge("batch_lines_left", "Lines that have no result yet.", [], {(): left})

    def _events(self, kind: str, state: str, subjects: Sequence[str]) -> Values:
        """From zero, since `increase` cannot see the step that brings a series into being."""
        return {subject: self._tally.events[kind, state, subject] for subject in subjects}


def _key_state(key: Json) -> str:
    return "rejected" if key["rejected"] else "resting" if key["rests_for"] else "good"


def _gauge(name: str, meaning: str, labels: Sequence[str], values: Values) -> Metric:
    return _filled(GaugeMetricFamily(f"llamasup_{name}", meaning, labels=labels), values)


def _counter(name: str, meaning: str, labels: Sequence[str], values: Values) -> Metric:
    return _filled(CounterMetricFamily(f"llamasup_{name}", meaning, labels=labels), values)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: Values) -> Metric:
    for key, value in values.items():
        if value is not None:
            family.add_metric(key if isinstance(key, tuple) else [key], value)
    return family


def _histogram(name: str, meaning: str, values: Mapping[tuple[str, ...], Histogram]) -> Metric:
    family = HistogramMetricFamily(f"llamasup_{name}_seconds", meaning, labels=REQUEST_LABELS)
    for key, histogram in values.items():
        family.add_metric(key, list(zip(_BOUNDS, accumulate(histogram.counts), strict=True)), histogram.seconds)
    return family
