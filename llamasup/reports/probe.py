"""Probes: what asking a target would set off, and one measured request that sets off only what was agreed to."""

import asyncio
import json
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from enum import StrEnum
from typing import Annotated, Any, Literal

import msgspec

from llamasup.config.schema import Config, OwnedServer, Priority
from llamasup.config.units import MIB, show_duration, show_size
from llamasup.dispatch.dispatcher import Dispatcher
from llamasup.dispatch.picker import Picker
from llamasup.dispatch.routing import Route, diverted, find_target, route_to
from llamasup.errors import Code, Refusal
from llamasup.fleet.fleet import Fleet
from llamasup.policy.pools import Choice, Chooser, Dealer, State
from llamasup.policy.reason import Reason
from llamasup.protocol.body import read_json
from llamasup.protocol.call import Call, Reply, Trace
from llamasup.protocol.usage import Usage
from llamasup.reports.status import Json, server_news

MAX_ANSWER_BYTES = 16 * MIB
KEPT_ERROR_CHARACTERS = 300

Kind = Literal["chat", "embeddings", "rerank"]
_PATHS: dict[Kind, str] = {"chat": "/v1/chat/completions", "embeddings": "/v1/embeddings", "rerank": "/v1/rerank"}
_RESIDENT = ("loading", "loaded")
_LOOK_SECONDS = 0.1


class Effect(StrEnum):
    LOAD = "load"
    EVICT = "evict"
    CLOUD = "cloud"
    STANDBY = "standby"


class Question(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    agreed: dict[str, frozenset[Effect]]  # the only targets that may be asked, and what each may set off
    prompt: str = "ping"
    kind: Kind = "chat"
    max_tokens: Annotated[int, msgspec.Meta(ge=1, le=32768)] = 1
    timeout: Annotated[float, msgspec.Meta(gt=0, le=3600)] = 30


def survey(dispatcher: Dispatcher, name: str | None) -> Json:
    """The targets that a name can lead to, or all of them. It changes nothing."""
    fleet, config = dispatcher.fleet, dispatcher.fleet.settings.config
    if name is None:
        owned = [f"{server}/{model}" for server in config.servers for model in server_news(fleet, server).models]
        targets = [*map(fleet.real_target, _pooled(config)), *owned]
    else:
        targets = _reached_from(fleet, name) if name in config.pools else [_target(fleet, name)]
    return {
        "targets": [_outlook(dispatcher, target) for target in dict.fromkeys(targets)],
        "pools": {pool: _reached_from(fleet, pool) for pool in config.pools},
        "default_for": {path: pool for pool, each in config.pools.items() for path in each.default_for},
    }


async def ask(dispatcher: Dispatcher, question: Question) -> Json:
    fleet, config, answer = dispatcher.fleet, dispatcher.fleet.settings.config, _Answer()
    route = None if question.name in config.pools else route_to(config, _target(fleet, question.name))
    body = read_json(json.dumps(_request(question)).encode(), config.limits.json_depth)
    call = Call(_PATHS[question.kind], body, Trace(client="probe"), linger=0)
    picker = _Fence(dispatcher, question.agreed)
    serving = asyncio.create_task(dispatcher.serve(call, answer.take, route, picker))
    try:
        verdict = await _watch(fleet, serving, call.trace, answer, question.timeout)
    finally:
        serving.cancel()
        await asyncio.wait([serving])
    outcome, reason = verdict or _judge(fleet, serving, call.trace, picker.passed_over, answer)
    return {"outcome": outcome, "reason": reason, "text": answer.text, "finish_reason": answer.ending} | _figures(
        call.trace
    )


def _pooled(config: Config) -> list[str]:
    return [target for pool in config.pools.values() for target in pool.targets]


def _target(fleet: Fleet, name: str) -> str:
    """A cloud target that a pool lists has that pool's allow_cloud. Any other is refused, as it is to a client."""
    return fleet.real_target(name if name in _pooled(fleet.settings.config) else find_target(fleet, name))


def _reached_from(fleet: Fleet, name: str) -> list[str]:
    pools, reached = fleet.settings.config.pools, [name]
    for pool in reached:
        onward = (diverted(fleet, pool), *(rule.pool for rule in pools[pool].redirect))
        reached.extend(each for each in onward if each and each not in reached)
    return [fleet.real_target(target) for pool in reached for target in pools[pool].targets]


def _outlook(dispatcher: Dispatcher, target: str) -> Json:
    fleet, is_down = dispatcher.fleet, dispatcher.picker.standing(target, time.monotonic()).state is State.DOWN
    return {
        "target": target,
        "kind": _kind(fleet, target),
        "effects": sorted(_effects(fleet, target) - ({Effect.LOAD, Effect.EVICT} if is_down else set())),
        "in_the_way": _in_the_way(fleet, target),
    }


def _kind(fleet: Fleet, target: str) -> Kind:
    """By its preset if that is on this host, or else by the routes that its pool is the default for."""
    server, _, name = target.partition("/")
    catalog = fleet.local[server].controller.catalog if server in fleet.local else None
    if catalog and name in catalog.models:
        options = catalog.models[name].options
        switched_on = {key for key, value in options.items() if value == "true"}
        if catalog.build.options.canonical("rerank") in switched_on or options.get("pooling") == "rank":
            return "rerank"
        return "embeddings" if catalog.build.options.canonical("embeddings") in switched_on else "chat"
    pools = [pool for pool in fleet.settings.config.pools.values() if target in map(fleet.real_target, pool.targets)]
    return next((kind for kind, path in _PATHS.items() if any(path in pool.default_for for pool in pools)), "chat")


def _effects(fleet: Fleet, target: str) -> set[Effect]:
    config, (server_name, _, name) = fleet.settings.config, target.partition("/")
    if not isinstance(server := config.servers[server_name], OwnedServer):
        return {Effect.CLOUD} if config.is_cloud(target) else set()
    model = server_news(fleet, server_name).models.get(name)
    holds = {
        Effect.STANDBY: server.standby_for,
        Effect.LOAD: not model or model.state not in _RESIDENT,
        Effect.EVICT: _in_the_way(fleet, target),
    }
    return {effect for effect, is_so in holds.items() if is_so}


def _in_the_way(fleet: Fleet, target: str) -> list[str]:
    """The residents that loading it may evict. Only a host knows its own memory, so on a peer that is all of them."""
    server, _, name = target.partition("/")
    residents = [model for model, news in server_news(fleet, server).models.items() if news.state in _RESIDENT]
    if name in residents or (server in fleet.local and _has_room(fleet, server, name)):
        return []
    return [f"{server}/{model}" for model in residents]


def _has_room(fleet: Fleet, server: str, name: str) -> bool:
    controller = fleet.local[server].controller
    model, residents = controller.catalog.models.get(name), controller.scheduler.residents.values()
    verdict = controller.guard.known_verdict(model) if model else None
    if not verdict or len(residents) >= controller.catalog.server.models_max:
        return False
    return verdict.need_bytes + sum(resident.need_bytes for resident in residents) <= verdict.usable_bytes


class _Fence(Picker):
    """Rules out each target that was not agreed to, or that would by now set off more than was agreed."""

    def __init__(self, dispatcher: Dispatcher, agreed: Mapping[str, frozenset[Effect]]) -> None:
        super().__init__(dispatcher.fleet, dispatcher.breakers)
        self.passed_over: Mapping[str, Reason] = {}
        self._real, self._agreed = dispatcher.picker, agreed

    async def pick(self, route: Route, call: Call, failed: Mapping[str, Reason]) -> Choice:
        if route.pool:  # every pool's targets, since a request that waits is routed afresh
            choice = await self._real.pick(route, call, self._fence(_pooled(self._fleet.settings.config), failed))
        else:
            choice = await self._pick_alone(route, failed)
        self.passed_over = choice.skipped
        return choice

    async def _pick_alone(self, route: Route, failed: Mapping[str, Reason]) -> Choice:
        """Unlike a client, a probe does not sit out a rate limit: that is its finding."""
        while True:
            now, target = time.monotonic(), route.name
            standing = self._real.standing(target, now)
            if standing.reason and standing.state in (State.DOWN, State.RESTING):
                return Choice(skipped={target: standing.reason})
            if reason := self._fence([target], failed).get(target):
                return Choice(skipped={target: reason})
            if (choice := Chooser(route.tiers, {target: standing}, Dealer(), now, now).choose()).target:
                return choice
            await self._fleet.changes.wait(choice.review_at)

    def _fence(self, targets: Sequence[str], failed: Mapping[str, Reason]) -> dict[str, Reason]:
        reasons = {}
        for target in targets:
            real = self._fleet.real_target(target)
            if real not in self._agreed:
                reasons[target] = Reason("not_agreed", f"{target} was left out of this probe")
            elif more := _effects(self._fleet, real) - self._agreed[real]:
                reasons[target] = Reason("not_agreed", f"{target} now needs agreement to: {', '.join(sorted(more))}")
        return {**reasons, **failed}


def _request(question: Question) -> Json:
    if question.kind == "embeddings":
        return {"model": question.name, "input": question.prompt}
    if question.kind == "rerank":
        return {"model": question.name, "query": "ping", "documents": [question.prompt]}
    turn = {"messages": [{"role": "user", "content": question.prompt}], "max_tokens": question.max_tokens}
    return {"model": question.name, **turn, "stream": True, "stream_options": {"include_usage": True}}


class _Answer:
    def __init__(self) -> None:
        self.heard_at = time.monotonic()
        self.events = bytearray()
        self.whole = b""  # from a server that does not stream

    async def take(self, events: bytes) -> None:
        self.heard_at = time.monotonic()
        self.events += events
        if len(self.events) > MAX_ANSWER_BYTES:
            raise Refusal(Code.UPSTREAM_FAILED, f"The answer is longer than {show_size(MAX_ANSWER_BYTES)}.")

    @property
    def text(self) -> str:
        return self._joined("delta", "content") or _dig(self.whole, "choices", 0, "message", "content") or ""

    @property
    def ending(self) -> str | None:
        return self._joined("finish_reason") or None

    def _joined(self, *keys: str) -> str:
        return "".join(filter(None, (_dig(line, "choices", 0, *keys) for line in self.events.splitlines())))


def _dig(data: bytes | bytearray, *keys: str | int) -> str | None:
    """A string in an upstream's JSON, which may have any shape."""
    with suppress(msgspec.DecodeError, UnicodeError, LookupError, TypeError, RecursionError):
        found: Any = msgspec.json.decode(data.removeprefix(b"data:"))
        for key in keys:
            found = found[key]
        return found if isinstance(found, str) else None
    return None


async def _watch(
    fleet: Fleet, serving: asyncio.Task[Reply], trace: Trace, answer: _Answer, patience: float
) -> tuple[str, str] | None:
    """Returns once the request has ended, or with a verdict on its silence. A load has a deadline of its own."""
    stage = None
    while not (await asyncio.wait([serving], timeout=_LOOK_SECONDS))[0]:
        now, waits = time.monotonic(), _why_waiting(fleet, trace)
        if _is_loading(fleet, trace) or stage != (bool(waits), len(trace.attempts)):
            answer.heard_at, stage = now, (bool(waits), len(trace.attempts))
        if now - answer.heard_at > patience:
            spent = show_duration(patience)
            return ("busy", f"waited {spent}: {waits}") if waits else ("dead_air", f"sent nothing for {spent}")
    return None


def _why_waiting(fleet: Fleet, trace: Trace) -> object:
    if trace.why_waiting:
        return trace.why_waiting()
    if not trace.attempts or trace.attempts[-1].seconds is not None:
        return "other calls hold its keys or slots"
    server, _, name = fleet.real_target(trace.attempts[-1].target).partition("/")
    is_background = trace.priority is Priority.BACKGROUND
    if (peer := fleet.peer_with(server)) and peer.news:
        found = peer.find(server, name)
        return (is_background and peer.news.paused) or (found and found[1].is_busy and f"it is busy on {peer.name}")
    return is_background and server in fleet.local and fleet.pauser.why()


def _is_loading(fleet: Fleet, trace: Trace) -> bool:
    server, _, name = fleet.real_target(trace.target or "").partition("/")
    model = server_news(fleet, server).models.get(name)
    state = model.state if model else None
    is_being_vetted = server in fleet.local and state == "unloaded" and not _why_waiting(fleet, trace)
    return state == "loading" or is_being_vetted


def _judge(
    fleet: Fleet, served: asyncio.Task[Reply], trace: Trace, passed_over: Mapping[str, Reason], answer: _Answer
) -> tuple[str, str | None]:
    try:
        reply = served.result()
    except Refusal as refusal:
        asked = trace.target or (None if trace.pool else next(iter(passed_over), None))
        remote = fleet.remote.get((asked or "").partition("/")[0])
        codes = {reason.code for reason in passed_over.values()}
        findings = {
            "skipped": not trace.attempts and codes == {"not_agreed"},
            "bad_key": remote and not fleet.is_in_maintenance(asked or "") and not remote.pacer.good_keys,
            "rate_limited": not trace.attempts and "rate_limited" in codes,
            "dead_air": refusal.message.startswith("dead air"),
            "down": not trace.attempts,
        }
        reason = "; ".join(dict.fromkeys(map(str, passed_over.values()))) if not trace.attempts else None
        return next((name for name, is_so in findings.items() if is_so), "failed"), reason or refusal.message
    if reply.status == 200 and not reply.last_events:
        answer.whole = reply.body or b""
        if reply.body is not None and not reply.body.lstrip().startswith((b"{", b"[")):
            return "failed", "answered 200, but not with JSON; check its url"
        return "alive", None
    lines = (reply.last_events or b"").splitlines() or [reply.body or b""]
    words = next(filter(None, (_dig(line, "error", "message") for line in lines)), lines[-1].decode(errors="replace"))
    outcome = {403: "bad_key", 429: "rate_limited"}.get(reply.status, "failed")
    return outcome, f"answered {reply.status}: {words[:KEPT_ERROR_CHARACTERS]}"


def _figures(trace: Trace) -> Json:
    usage, seconds = trace.usage or Usage(), trace.seconds or 0
    return {
        "request_id": trace.id,
        "pool": trace.pool,
        "target": trace.target,
        "seconds": seconds,
        "first_token": trace.first_token,
        "swapping": trace.swapping,
        "prompt_tokens": usage.input or None,
        "output_tokens": usage.output or None,
        "tokens_per_second": trace.tokens_per_second,
        "retried": [attempt.outcome for attempt in trace.attempts[:-1] if attempt.outcome != "moved"],
    }
