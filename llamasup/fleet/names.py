"""Finds the target or the pool that a name stands for."""

from collections.abc import Sequence
from contextlib import suppress

from llamasup.config.conflicts import can_reach_cloud
from llamasup.config.target import Target
from llamasup.errors import Code, Refusal, did_you_mean
from llamasup.fleet.fleet import Fleet
from llamasup.policy.rights import ANYTHING, Rights

MAX_NAME_CHARACTERS = 500
ANY_MODEL = "*"


def find_target(fleet: Fleet, name: str) -> Target:
    """Returns the target for a model's name, an alias or `server/model`, or raises a Refusal.

    Where several servers have the name, this host's come first, and standbys last.
    """
    having = [backend for backend in fleet.backends.values() if name in backend.real_names]
    if having:
        best = min(having, key=lambda backend: (bool(backend.rules.standby_for), backend.name not in fleet.supervisors))
        return Target(best.name, best.real_names[name])
    target = Target.parse(name)
    if not target.model or target.server not in fleet.backends or len(name) > MAX_NAME_CHARACTERS:
        raise _not_found(fleet, name)
    return fleet.backends[target.server].resolve(target.model)


def name_on_own_port(fleet: Fleet, server: str | None, name: str) -> str:
    """Returns the model name to use for a request that asks for `name` on the own port of `server`.

    That is the server's `default_model` if one is set and the server has no model called `name`. Otherwise it is
    `name`, as it always is on the main port, where `server` is None.
    """
    settings = fleet.settings.own_servers.get(server or "")
    if not (server and settings and settings.default_model):
        return name
    known = fleet.supervisor(server).models.real_names
    return name if name in known or name.removeprefix(f"{server}/") in known else settings.default_model


def known_as(fleet: Fleet, target: Target) -> Target:
    """Returns the target under which the statistics of `target` are recorded.

    Aliases are resolved. A `url` server accepts any model name, and clients could make up any number of them. So
    unlisted models that are in no pool are all recorded as `server/*`.
    """
    backend = fleet.backends.get(target.server)
    real_name = backend.real_names.get(target.model) if backend else None
    if real_name:
        return Target(target.server, real_name)
    return target if target in fleet.settings.pooled_targets else Target(target.server, ANY_MODEL)


def may_use_pool(rights: Rights, pool: str) -> bool:
    return rights.models is None or pool in rights.models


def may_use_target(fleet: Fleet, rights: Rights, target: Target) -> bool:
    """Tells whether a client with `rights` may ask for `target` directly, and not through a pool.

    The right to use a pool does not include the right to ask for the pool's targets directly.
    """
    if rights.models is None:
        return True
    for name in rights.models:
        with suppress(Refusal):
            if name not in fleet.settings.config.pools and find_target(fleet, name) == target:
                return True
    return False


def diverted_to(fleet: Fleet, pool: str, earlier_pools: Sequence[str] = ()) -> str | None:
    """Returns the pool to which an admin has diverted `pool`, or None if no divert applies.

    A divert does not apply if either of its two pools has left the config. `earlier_pools` are the pools that the
    request passed through before it reached `pool`. A divert that can lead to a cloud server applies only if `pool` and
    all of `earlier_pools` have `allow_cloud`.
    """
    config = fleet.settings.config
    onward = fleet.overrides.diverts.get(pool)
    if onward not in config.pools or pool not in config.pools:
        return None
    allows_cloud = all(config.pools[name].allow_cloud for name in (*earlier_pools, pool))
    return onward if allows_cloud or not can_reach_cloud(config, onward) else None


def targets_reached_from(fleet: Fleet, name: str, rights: Rights = ANYTHING) -> list[Target]:
    """Returns the targets of the pool `name`, and of every pool that its diverts and redirects can lead to.

    A divert or a redirect is followed only if `rights` allows the pool that it leads to.
    """
    pools = fleet.settings.config.pools
    reached = [name]
    for pool in reached:
        onward = (diverted_to(fleet, pool), *(redirect.pool for redirect in pools[pool].redirect))
        reached.extend(each for each in onward if each and each not in reached and may_use_pool(rights, each))
    return [fleet.real_target(target) for pool in reached for target in fleet.settings.targets_of(pool)]


def _not_found(fleet: Fleet, name: str) -> Refusal:
    known = [
        *fleet.settings.config.pools,
        *(each for backend in fleet.backends.values() for each in backend.real_names),
    ]
    hint = did_you_mean(name, known) or " /v1/models lists them."
    text = f"There is no model or pool '{name[:200]}'.{hint}"
    unseen = [peer.name for peer in fleet.peers.values() if peer.is_down and not peer.servers]
    if unseen:
        text += f" The models of {', '.join(unseen)} are unknown, as it has never answered."
    return Refusal(Code.MODEL_NOT_FOUND, text)
