"""Chooses the model that an admin's load means, by the rules that route requests."""

from dataclasses import replace

from llamasup.config.endpoints import CHAT
from llamasup.config.target import Target
from llamasup.dispatch.dispatcher import no_target
from llamasup.dispatch.picker import Picker
from llamasup.dispatch.routing import endpoint_to_preview, find_route
from llamasup.fleet.admin import own_target, runs_elsewhere
from llamasup.fleet.fleet import Fleet
from llamasup.history.trace import Trace
from llamasup.policy.reason import Reason
from llamasup.protocol.body import Body
from llamasup.protocol.call import Call


def target_to_load(fleet: Fleet, picker: Picker, name: str) -> Target:
    """Returns the target on this host that a load of `name` means, or raises a Refusal.

    For a pool, that is where a small request would go now if the pool had only its targets on this host.
    """
    if name not in fleet.settings.config.pools:
        return own_target(fleet, name)
    call = Call(CHAT, Body(b"{}", name))
    call.endpoint = endpoint_to_preview(fleet, find_route(fleet, call))
    route = find_route(fleet, call)  # a pool may redirect by the path
    others = [target for target in route.targets if target.server not in fleet.supervisors]
    if others == route.targets:
        raise runs_elsewhere(fleet, route.first_target)
    ruled_out = {target: Reason.of(runs_elsewhere(fleet, target)) for target in others}
    choice = picker.preview(route, call, Trace(priority=route.priority), ruled_out)
    if not choice.target:
        own_reasons = {target: reason for target, reason in choice.skipped.items() if target not in ruled_out}
        raise no_target(route, replace(choice, skipped=own_reasons))
    return fleet.real_target(choice.target)
