"""Read-only views of the fleet, as JSON. Nothing here loads, wakes or counts as activity."""

import asyncio
import time
from contextlib import suppress
from math import inf
from typing import Any

from llamasup import __version__
from llamasup.backends.local import LocalServer
from llamasup.backends.peer import Heartbeat, ModelNews, Peer, ServerNews
from llamasup.backends.url import RemoteServer
from llamasup.config.schema import OwnedServer
from llamasup.config.units import show_size
from llamasup.errors import Code
from llamasup.fleet.fleet import Fleet
from llamasup.llama.catalog import Model
from llamasup.llama.router_fields import listed_fields
from llamasup.policy.pools import Standing, State
from llamasup.policy.reason import Reason
from llamasup.policy.vram import Fit, has_spilled
from llamasup.protocol.call import Trace
from llamasup.supervisor._controller import Controller
from llamasup.supervisor._guard import Holdings

Json = dict[str, Any]
SHOWN_WAITERS = 50

_STATES = {Code.MODEL_TOO_LARGE: "too_large", Code.LOAD_FAILED: "failed"}


def heartbeat(fleet: Fleet) -> Heartbeat:
    servers = {name: server_news(fleet, name) for name in fleet.local}
    paused = fleet.pauser.why()
    return Heartbeat(fleet.settings.host, __version__, fleet.settings.digest, str(paused) if paused else None, servers)


def server_news(fleet: Fleet, name: str) -> ServerNews:
    """Of a server of ours as it is, and of a peer's as it was last heard of."""
    if server := fleet.local.get(name):
        catalog = server.controller.catalog
        models = {name: _model_news(fleet, server, model) for name, model in catalog.models.items()}
        return ServerNews(server.controller.routers.down, models, catalog.build.name)
    peer = fleet.peer_with(name)
    return peer.news.servers.get(name, ServerNews()) if peer and peer.news else ServerNews()


async def fleet_status(fleet: Fleet) -> Json:
    holdings = {name: await _holdings(server.controller) for name, server in list(fleet.local.items())}
    now, running = time.monotonic(), list(fleet.history.running.values())
    waiting = [trace for trace in running if trace.why_waiting]
    return {
        "host": fleet.settings.host,
        "version": __version__,
        "config": fleet.settings.digest,
        "hosts": [_host(peer, now) for peer in fleet.peers.values()],
        "servers": [_server(fleet, name, holdings.get(name), now) for name in fleet.settings.config.servers],
        "pause": pause_status(fleet),
        "running": len(running) - len(waiting),
        "waiting": len(waiting),
        "queue": [_waiter(trace, now) for trace in waiting[:SHOWN_WAITERS]],
        "diverts": fleet.overrides.diverts,
        "maintenance": sorted(fleet.overrides.maintenance),
    }


def status_line(fleet: Fleet) -> str:
    """For `systemctl status`."""
    parts = []
    for name, server in fleet.local.items():
        residents = [f"{r.model} {r.phase}" for r in server.controller.scheduler.residents.values()]
        parts.append(f"{name}: {'DOWN' if server.controller.routers.down else ', '.join(residents) or 'empty'}")
    parts += [f"{name}: {peer.health.state}" for name, peer in fleet.peers.items()]
    waiting = sum(bool(trace.why_waiting) for trace in fleet.history.running.values())
    parts.append(f"{len(fleet.history.running) - waiting} running, {waiting} waiting")
    return "; ".join([*parts, "background paused"] if fleet.pauser.hold else parts)


def pause_status(fleet: Fleet) -> Json:
    now, reason = time.monotonic(), fleet.pauser.why()
    resumes_in = fleet.pauser.session.resumes_at(now) - now if reason else inf
    return {"paused": bool(reason), **as_why(reason), "resumes_in": None if resumes_in == inf else round(resumes_in, 1)}


def as_why(reason: Reason | None) -> Json:
    return {"code": reason and reason.code, "reason": reason and reason.text}


def _model_news(fleet: Fleet, server: LocalServer, model: Model) -> ModelNews:
    controller = server.controller
    target = f"{controller.name}/{model.name}"
    standing = server.standing(target, time.monotonic())
    if fleet.is_in_maintenance(target):
        standing = Standing(State.DOWN, Reason(Code.NO_TARGET, f"{target} is out for maintenance"))
    down = standing.reason if standing.state is State.DOWN else None
    if resident := controller.scheduler.residents.get(model.name):
        state = str(resident.phase)
    else:
        state = "unavailable" if model.unavailable else _STATES.get(Code(down.code), "down") if down else "unloaded"
    held = fleet.why_held(target) or controller.why_kept_out(model.name)
    return ModelNews(
        state,
        list(model.preset.aliases),
        controller.context_length(model),
        server.capacity(target),
        standing.state is State.BUSY,
        down.code if down else None,
        down.text if down else None,
        held.text if held else None,
        listed_fields(controller, model),
    )


async def _holdings(controller: Controller) -> Holdings | None:
    """Only where reading is cheap: `--list-devices` starts a process, and wakes the card."""
    if controller.guard.memory.is_cheap_to_read:
        with suppress(OSError):
            return await asyncio.to_thread(controller.guard.holdings, controller.tenants)
    return None


def _host(peer: Peer, now: float) -> Json:
    return {
        "name": peer.name,
        "url": peer.url,
        "state": peer.health.state,
        **as_why(peer.health.why_not_up(now)),
        "config_differs": peer.config_differs,
        "version": peer.news and peer.news.version,
        "paused": peer.news and peer.news.paused,
    }


def _server(fleet: Fleet, name: str, holdings: Holdings | None, now: float) -> Json:
    server = fleet.settings.config.servers[name]
    if not isinstance(server, OwnedServer):
        return _url_server(fleet.remote[name], now)
    news, peer, local = server_news(fleet, name), fleet.peer_with(name), fleet.local.get(name)
    down = str((peer and peer.health.why_not_up(now)) or news.down or "") or None
    models = [
        {"name": model, "state": "down" if down and peer else m.state, "reason": m.down}
        | {"context_length": m.context_length, "slots": m.slots}
        | (_own_model(local.controller, model, holdings) if local else {})
        for model, m in news.models.items()
    ]
    is_degraded = any(model.get("spilled") for model in models)
    return {
        "name": name,
        "kind": "local" if local else "peer",
        "host": server.host or fleet.settings.host,
        "device": server.device,
        "port": server.port,
        "standby_for": server.standby_for,
        "build": news.build,
        "build_warning": local.controller.build_warning if local else None,
        "state": "down" if down else "degraded" if is_degraded else "up",
        "reason": down,
        "waiting": len(local.controller.scheduler.waiting) if local else None,
        "memory": _memory(local.controller, holdings) if local and not down else None,
        "models": models,
    }


def _url_server(server: RemoteServer, now: float) -> Json:
    pacer = server.pacer
    keys = [
        {"number": key.number, "in_flight": key.in_flight, "rejected": key.is_rejected}
        | {"rests_for": round(max(0, key.rests_until - now), 1)}
        for key in pacer.keys
    ]
    return {
        "name": server.name,
        "kind": "url",
        "url": pacer.server.url,
        "cloud": not pacer.server.private,
        "state": "down" if server.down else "up",
        "reason": server.down,
        "in_flight": pacer.in_flight,
        "keys": keys if pacer.server.keys_env else [],
        "models": [],
    }


def _memory(controller: Controller, holdings: Holdings | None) -> Json:
    memory = controller.guard.memory
    total = holdings.reading.total_bytes if holdings else sum(device.total_bytes for device in memory.devices)
    ours = holdings.ours_bytes if holdings else sum(expected for _, expected in controller.tenants.values())
    return {
        "device": memory.description,
        "total_bytes": total,
        "reserve_bytes": controller.catalog.reserve_bytes,
        "models_bytes": ours,
        "others_bytes": max(0, total - holdings.free_bytes - ours) if holdings else None,
        "measured": bool(holdings and holdings.is_measured),
        "suspended": bool(holdings and holdings.reading.suspended),
    }


def _own_model(controller: Controller, name: str, holdings: Holdings | None) -> Json:
    fields = _resident(controller, name, holdings)
    if not (model := controller.catalog.available.get(name)):
        return fields
    warmth = controller.warmth
    saved, ledger, why_not = warmth.snapshots(model), warmth.ledger(model), warmth.why_not(model)
    fields["warm"] = {
        "saving": not why_not,
        **as_why(why_not),
        "advice": warmth.advice(model),
        "cache": model.header.cache_kind,
        "conversations": len(saved),
        "tokens": sum(snapshot.tokens for snapshot in saved),
        "bytes": sum(snapshot.bytes for snapshot in saved),
        "hits": ledger.hits,
        "misses": ledger.misses,
        "reused_tokens": ledger.reused_tokens,
    }
    is_news = why_not and why_not.code != "disabled" and (fields.get("pid") or ledger.last_loss)
    if notes := [note for note in (is_news and f"no warm return: {why_not}", warmth.advice(model)) if note]:
        fields["notes"] = [*fields.get("notes", ()), *notes]
    return fields


def _resident(controller: Controller, name: str, holdings: Holdings | None) -> Json:
    child, resident = controller.children.get(name), controller.scheduler.residents.get(name)
    if not (child and resident):
        return {}
    usage, verdict = holdings.ours.get(name) if holdings else None, controller.guard.known_verdict(child.model)
    is_spilled = bool(usage and child.props and has_spilled(usage.bytes, usage.gtt_bytes, resident.need_bytes))
    notes = []
    if usage and is_spilled:
        notes.append(f"the driver moved {show_size(usage.gtt_bytes)} of it to system RAM (GTT), so it is slow")
    if child.context_length and child.context_length < (child.model.context_length or 0):
        notes.append(f"context trimmed from {child.model.context_length} to {child.context_length} to fit")
    if resident.is_off_device:
        notes.append("runs from system RAM")
    if verdict and verdict.fit is Fit.SPILLS:
        notes.append(verdict.text)
    cache = resident.cache
    return {
        "pid": child.process and child.process.pid,
        "running": len(resident.leases),
        "shared_cache": cache and {"tokens": cache.size.tokens, "reserved_tokens": cache.reserved_tokens},
        "frozen": child.frozen.is_running,
        "memory_bytes": usage.bytes if usage else resident.need_bytes,
        "spilled": is_spilled,
        "notes": notes,
    }


def _waiter(trace: Trace, now: float) -> Json:
    return {
        "id": trace.id,
        "model": trace.asked,
        "target": trace.target,
        "priority": trace.priority,
        "seconds": round(now - trace.arrived, 1),
        **as_why(trace.why_waiting() if trace.why_waiting else None),
    }
