"""Turns the tally and the present state into Prometheus text. docs/monitoring.md lists the metrics."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import PROCESS_COLLECTOR, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from llamasup.config.schema import Priority
from llamasup.config.target import Target
from llamasup.dispatch.picker import Picker
from llamasup.fleet.fleet import Fleet
from llamasup.fleet.names import ANY_MODEL, known_as
from llamasup.history.history import Became, Topic
from llamasup.policy.hosts import Health
from llamasup.policy.pause import MANUAL
from llamasup.policy.pools import State
from llamasup.protocol.views.status import (
    BatchView,
    KeyView,
    LocalServerView,
    ModelState,
    ServerState,
    StatusView,
    UrlServerView,
)
from llamasup.reports.figures import ceiling_of
from llamasup.reports.tally import REQUEST_LABELS, Tally

# Maps a label's value, or a tuple of label values, to a sample. A sample of None is unknown, and is not exported.
Values = Mapping[Any, float | None]


class Scrape(Collector):
    def __init__(self, fleet: Fleet, picker: Picker, tally: Tally, status: StatusView) -> None:
        self._fleet = fleet
        self._picker = picker
        self._tally = tally
        self._status = status
        self._now = time.monotonic()
        self._local = [server for server in status.servers if isinstance(server, LocalServerView)]
        self._url = [server for server in status.servers if isinstance(server, UrlServerView)]
        self._spent = {name: supervisor.time_spent(self._now) for name, supervisor in fleet.supervisors.items()}

    def as_text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._requests()
        yield from self._tally.registry.collect()
        yield from self._queue()
        yield from self._models()
        yield from self._memory()
        yield from self._health()
        yield from self._url_servers()
        yield from self._pools()
        yield from self._batches()
        yield from PROCESS_COLLECTOR.collect()

    def _requests(self) -> Iterator[Metric]:
        series = self._tally.series
        ended = {(*each.labels, outcome): count for each in series for outcome, count in each.outcomes.items()}
        yield _counter("requests", "Requests that ended.", [*REQUEST_LABELS, "outcome"], ended)
        read = {each.labels: each.input_tokens for each in series}
        yield _counter("input_tokens", "Prompt tokens, cached or not.", REQUEST_LABELS, read)
        cached = {each.labels: each.cached_tokens for each in series}
        yield _counter("cached_tokens", "Prompt tokens that were reused.", REQUEST_LABELS, cached)
        written = {each.labels: each.output_tokens for each in series}
        yield _counter("output_tokens", "Generated tokens.", REQUEST_LABELS, written)
        costs = {each.labels: each.cost for each in series}
        yield _counter("cost", "Tokens times their server's price.", REQUEST_LABELS, costs)
        cuts = self._tally.continuations
        yield _counter("continuations", "Answers that were cut, to go on.", ["target", "cause"], cuts)

    def _queue(self) -> Iterator[Metric]:
        running = dict.fromkeys(Priority, 0)
        ages: dict[Priority, list[float]] = {priority: [] for priority in Priority}
        for trace in self._fleet.history.running.values():
            if trace.is_waiting:
                ages[trace.priority].append(self._now - trace.arrived)
            else:
                running[trace.priority] += 1
        waiting = {priority: len(each) for priority, each in ages.items()}
        longest = {priority: max(each, default=0) for priority, each in ages.items()}
        yield _gauge("requests_running", "Requests being served.", ["priority"], running)
        yield _gauge("requests_waiting", "Requests that wait.", ["priority"], waiting)
        yield _gauge("longest_wait_seconds", "The age of the oldest request that waits.", ["priority"], longest)
        pause = self._status.pause
        causes = {"hand": pause.code == MANUAL, "session": pause.paused and pause.code != MANUAL}
        yield _gauge("paused", "Whether background work is held.", ["by"], causes)
        held = {name: spent.paused for name, spent in self._spent.items()}
        yield _counter("paused_seconds", "Time that background work was held.", ["server"], held)

    def _models(self) -> Iterator[Metric]:
        models = {str(Target(server.name, model.name)): model for server in self._local for model in server.models}
        loaded = {target: model.state == ModelState.LOADED for target, model in models.items()}
        yield _gauge("model_loaded", "Whether a model is loaded.", ["target"], loaded)
        held = {target: model.memory_bytes or 0 for target, model in models.items()}
        yield _gauge("model_memory_bytes", "What a model holds where it runs: VRAM, or RAM.", ["target"], held)
        loads = self._events(Topic.MODEL, Became.LOADED, models)
        yield _counter("model_loads", "Loads, and so swaps.", ["target"], loads)
        failures = self._events(Topic.MODEL, Became.FAILED, models)
        yield _counter("model_failures", "Failed loads and crashes.", ["target"], failures)
        swapping = {name: spent.swapping for name, spent in self._spent.items()}
        yield _counter("swap_seconds", "Time spent loading and unloading.", ["server"], swapping)

    def _memory(self) -> Iterator[Metric]:
        labels = ["server", "device"]
        memories = {(server.name, server.device): server.memory for server in self._local if server.memory}
        total = {key: memory.total_bytes for key, memory in memories.items()}
        yield _gauge("memory_total_bytes", "The memory of a server's device: VRAM, or system RAM.", labels, total)
        reserve = {key: memory.reserve_bytes for key, memory in memories.items()}
        yield _gauge("memory_reserve_bytes", "What the guard keeps free.", labels, reserve)
        models = {key: memory.models_bytes for key, memory in memories.items()}
        yield _gauge("memory_models_bytes", "What the models of all servers hold there.", labels, models)
        others = {key: memory.others_bytes for key, memory in memories.items()}
        yield _gauge("memory_others_bytes", "What other programs hold.", labels, others)

    def _health(self) -> Iterator[Metric]:
        status = self._status
        yield _gauge("info", "This daemon.", ["host", "version"], {(status.host, status.version): 1})
        builds = {(server.name, server.build): 1 for server in self._local if server.build}
        yield _gauge("build_info", "The llama.cpp that a server runs.", ["server", "build"], builds)
        yield _gauge("reload_refused", "Whether the last reload was refused.", [], {(): bool(status.refused_reload)})
        yield _gauge("gpu_lent", "Whether the GPU is lent.", [], {(): bool(status.loan and status.loan.lent)})
        peers = {host.name: host.state != Health.DOWN for host in status.hosts}
        yield _gauge("peer_up", "Whether another host answers.", ["peer"], peers)
        up = {server.name: server.state != ServerState.DOWN for server in self._local}
        up |= {server.name: server.state != ServerState.DOWN for server in self._url}
        yield _gauge("server_up", "Whether a server of this host, or a url server, is usable.", ["server"], up)
        degraded = {server.name: server.state == ServerState.DEGRADED for server in self._local}
        yield _gauge("server_degraded", "Whether the driver moved a model to system RAM.", ["server"], degraded)

    def _url_servers(self) -> Iterator[Metric]:
        keys: dict[tuple[str, str], int] = {}
        rates = {}
        for server in self._url:
            states = [_state_of_key(key) for key in server.keys]
            if states:
                keys |= {(server.name, state): states.count(state) for state in ("good", "resting", "rejected")}
            is_configured = server.name in self._fleet.backends  # a reload may have come since status was read
            ceiling = ceiling_of(self._fleet, Target(server.name, ANY_MODEL)) if is_configured else None
            if ceiling:
                rates[server.name] = ceiling.per_minute / 60
        yield _gauge("keys", "A url server's keys.", ["server", "state"], keys)
        yield _gauge("ceiling_requests_per_second", "The most that a url server's limits allow.", ["server"], rates)

    def _pools(self) -> Iterator[Metric]:
        settings = self._fleet.settings
        states: dict[tuple[str, State], int] = {}
        for pool in settings.tiers:
            found = Counter(self._picker.standing(target, self._now).state for target in settings.targets_of(pool))
            states |= {(pool, state): found[state] for state in State}
        yield _gauge("pool_targets", "A pool's targets, by their state.", ["pool", "state"], states)
        moved = self._events(Topic.FAILOVER, Became.MOVED, settings.tiers)
        yield _counter("failovers", "Requests that moved on after a failed attempt.", ["pool"], moved)
        targets = list(map(str, settings.pooled_targets))
        is_open = {target: target in self._status.breakers for target in targets}
        yield _gauge("breaker_open", "Whether a target's breaker is open.", ["target"], is_open)
        openings = self._events(Topic.BREAKER, Became.OPEN, targets)
        yield _counter("breaker_openings", "Times that it opened.", ["target"], openings)
        failed = {str(known_as(self._fleet, target)): 0 for target in settings.pooled_targets}
        failed |= {str(target): count for target, count in self._tally.failed_attempts.items()}
        yield _counter("failed_attempts", "Attempts that failed, though another may have served.", ["target"], failed)

    def _batches(self) -> Iterator[Metric]:
        unfinished = [batch for batch in self._status.batches if batch.ended_at is None]
        found = Counter(map(_state_of_batch, unfinished))
        states = {state: found[state] for state in ("running", "waiting", "paused")}
        yield _gauge("batches", "Unfinished batches.", ["state"], states)
        left = sum(batch.total - batch.completed - batch.failed for batch in unfinished)
        yield _gauge("batch_lines_left", "Lines that have no result yet.", [], {(): left})

    def _events(self, topic: Topic, state: Became, subjects: Iterable[str]) -> Values:
        """Returns how many events of `topic` and `state` each of `subjects` has had.

        Subjects with no events are included as zero, because Prometheus's `increase` misses the first event of a series
        that did not exist before.
        """
        return {subject: self._tally.events[topic, state, subject] for subject in subjects}


def _state_of_key(key: KeyView) -> str:
    if key.rejected:
        return "rejected"
    return "resting" if key.rests_for or key.no_credit else "good"


def _state_of_batch(batch: BatchView) -> str:
    if batch.paused:
        return "paused"
    return "waiting" if batch.reason else "running"


def _gauge(name: str, meaning: str, labels: Sequence[str], values: Values) -> Metric:
    return _filled(GaugeMetricFamily(f"llamasup_{name}", meaning, labels=labels), values)


def _counter(name: str, meaning: str, labels: Sequence[str], values: Values) -> Metric:
    return _filled(CounterMetricFamily(f"llamasup_{name}", meaning, labels=labels), values)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, values: Values) -> Metric:
    for key, value in values.items():
        if value is not None:
            family.add_metric(key if isinstance(key, tuple) else [key], value)
    return family
