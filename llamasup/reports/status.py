"""Reports the state of the whole daemon to an admin, a peer or systemd. Doing so loads and wakes nothing."""

import time

from llamasup import __version__
from llamasup.config.target import Target
from llamasup.dispatch.breakers import Breakers
from llamasup.fleet.fleet import Fleet
from llamasup.fleet.names import diverted_to
from llamasup.protocol.peers import Heartbeat
from llamasup.protocol.views.status import BatchView, StatusView
from llamasup.reports.requests import queue_views, running_views, waiter_view

SHOWN_WAITERS = 50


async def status_view(fleet: Fleet, breakers: Breakers, batches: list[BatchView]) -> StatusView:
    servers = [await backend.view() for backend in list(fleet.backends.values())]
    requests = await running_views(fleet, [trace for trace in fleet.history.running.values() if not trace.is_waiting])
    now = time.monotonic()
    waiting = [trace for trace in fleet.history.running.values() if trace.is_waiting]
    diverts = fleet.overrides.diverts
    return StatusView(
        host=fleet.settings.host,
        version=__version__,
        config=fleet.settings.digest,
        hosts=[peer.view(now) for peer in fleet.peers.values()],
        servers=servers,
        pause=fleet.pauser.view(),
        running=len(fleet.history.running) - len(waiting),
        waiting=len(waiting),
        queue=[waiter_view(trace, now) for trace in waiting[:SHOWN_WAITERS]],
        queues=queue_views(fleet, waiting),
        diverts={pool: onward for pool, onward in diverts.items() if diverted_to(fleet, pool)},
        suspended_diverts={pool: onward for pool, onward in diverts.items() if not diverted_to(fleet, pool)},
        maintenance=sorted(fleet.overrides.maintenance),
        breakers=breakers.open_ones(),
        batches=batches,
        requests=requests,
        actions=fleet.actions.views(),
        refused_reload=fleet.refused_reload,
        loan=fleet.host.lender.view(),
        winding_down=[str(Target(each.name, model)) for each in fleet.winding_down for model in each.residents()],
    )


def heartbeat(fleet: Fleet) -> Heartbeat:
    """Returns what a peer needs to know of this host."""
    paused = fleet.pauser.why()
    return Heartbeat(
        host=fleet.settings.host,
        version=__version__,
        config=fleet.settings.digest,
        paused=paused.text if paused else None,
        servers={name: each.summary_for_peers() for name, each in fleet.supervisors.items()},
    )


def status_line(fleet: Fleet) -> str:
    """Returns the line that `systemctl status` shows."""
    parts = []
    for name, supervisor in fleet.supervisors.items():
        residents = ", ".join(f"{model} {phase}" for model, phase in supervisor.residents().items())
        if supervisor.why_lent():
            parts.append(f"{name}: lent")
        else:
            parts.append(f"{name}: DOWN" if supervisor.engine.down else f"{name}: {residents or 'empty'}")
    parts += [f"{name}: {peer.health.state}" for name, peer in fleet.peers.items()]
    waiting = len([trace for trace in fleet.history.running.values() if trace.is_waiting])
    parts.append(f"{len(fleet.history.running) - waiting} running, {waiting} waiting")
    if fleet.pauser.hold:
        parts.append("background paused")
    return "; ".join(parts)
