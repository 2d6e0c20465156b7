"""Finds settings that are each valid, but not together."""

from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter

from llamasup.config.document import KeyPath
from llamasup.config.schema import PORT_MARK, CommandServer, Config, HostedServer, OwnedServer, Pool, When
from llamasup.config.target import Target
from llamasup.errors import did_you_mean

Conflicts = Iterator[tuple[KeyPath, str]]


def find_conflicts(config: Config) -> Conflicts:
    """Yields the key path and the error message of each conflict."""
    if not (config.listen.is_loopback or config.api_keys_file or config.allow_anonymous):
        yield ["listen"], f"{config.listen} is open to the network; set api_keys_file, or allow_anonymous: true"
    if config.limits.queued_bytes < config.limits.body:
        yield ["limits", "queued_bytes"], "must be at least limits.body"
    for name, server in config.servers.items():
        if isinstance(server, CommandServer):
            yield from _command_conflicts(name, server)
        if isinstance(server, HostedServer):
            yield from _host_conflicts(config, name, server)
        elif server.backoff[0] > server.backoff[1]:
            yield ["servers", name, "backoff"], "write the shorter time first"
    for name, pool in config.pools.items():
        yield from _target_conflicts(config, name, pool)
        yield from _redirect_conflicts(config, name, pool)
    yield from _port_and_cache_conflicts(config)
    yield from _default_pool_conflicts(config)
    cycle = find_cycle({name: [rule.pool for rule in pool.redirect] for name, pool in config.pools.items()})
    if cycle:
        yield ["pools", cycle[0], "redirect"], f"goes round in a circle: {' -> '.join(cycle)}; remove one step"


def find_cycle(successors: Mapping[str, list[str]]) -> list[str] | None:
    """Returns the names along one cycle of the graph, with the first repeated at the end, or None if there is none."""
    try:
        TopologicalSorter(successors).prepare()
    except CycleError as error:
        return list(reversed(error.args[1]))
    return None


def _host_conflicts(config: Config, name: str, server: HostedServer) -> Conflicts:
    for key, host in (("host", server.host), ("standby_for", server.standby_for)):
        if host and host not in config.hosts:
            yield ["servers", name, key], f"'{host}' is not under `hosts`.{did_you_mean(host, config.hosts)}"
    if config.hosts and not server.host:
        yield ["servers", name], f"say which machine runs it, with host: one of {', '.join(config.hosts)}"
    if server.standby_for and server.standby_for == server.host:
        yield ["servers", name, "standby_for"], "a server cannot stand by for its own host"


def _command_conflicts(name: str, server: CommandServer) -> Conflicts:
    if not any(PORT_MARK in word for word in (*server.command, *server.env.values())):
        yield ["servers", name, "command"], f'write "{PORT_MARK}" where the program takes its port, here or in env'
    if server.device == "gpu" and server.memory is None:
        yield ["servers", name], "say how much of the card it takes, as in memory: 2GiB"


def _port_and_cache_conflicts(config: Config) -> Conflicts:
    """Finds a port or an `hf_cache` that is used twice on one host."""
    users: dict[object, str] = {}
    for name, server in config.servers.items():
        if not isinstance(server, HostedServer):
            continue
        if server.port == config.listen.port:
            yield ["servers", name, "port"], f"{server.port} is already used by listen; choose another"
        cache = server.hf_cache if isinstance(server, OwnedServer) else None
        for key, value in (("port", server.port), ("hf_cache", cache)):
            if not value:
                continue
            user = users.setdefault((server.host, value), name)
            if user != name:
                yield ["servers", name, key], f"{value} is already used by servers.{user}; choose another"


def _target_conflicts(config: Config, name: str, pool: Pool) -> Conflicts:
    if not name.strip() or not name.isprintable():
        yield ["pools", name], "a pool needs a printable name"
    seen = set()
    for index, tier in enumerate(pool.use):
        for target in tier:
            keys: KeyPath = ["pools", name, "use", index]
            server, model = Target.parse(target)
            if not model:
                yield keys, f"'{target}' is not a target; write it as server/model"
            elif server not in config.servers:
                yield keys, f"there is no server '{server}'.{did_you_mean(server, config.servers)}"
            elif config.is_cloud(target) and not pool.allow_cloud:
                yield keys, f"{server} is a cloud server; set allow_cloud: true here, or private: true on the server"
            elif target in seen:
                yield keys, f"{target} is in this pool twice; keep one"
            seen.add(target)


def _redirect_conflicts(config: Config, name: str, pool: Pool) -> Conflicts:
    for index, rule in enumerate(pool.redirect):
        keys: KeyPath = ["pools", name, "redirect", index]
        if rule.when == When():
            yield keys, "`when` needs prompt_over, has or path"
        if rule.pool not in config.pools:
            yield keys, f"there is no pool '{rule.pool}'.{did_you_mean(rule.pool, config.pools)}"
        elif not pool.allow_cloud and can_reach_cloud(config, rule.pool):
            yield keys, f"{rule.pool} can reach a cloud server; set allow_cloud: true on {name} too"


def can_reach_cloud(config: Config, name: str) -> bool:
    """Tells whether a request to this pool can end on a cloud server, directly or through redirects."""
    reached = set()
    frontier = [name]
    while frontier:
        current = frontier.pop()
        if current not in reached and current in config.pools:
            reached.add(current)
            frontier += [rule.pool for rule in config.pools[current].redirect]
    return any(config.is_cloud(target) for pool in reached for target in config.pools[pool].targets)


def _default_pool_conflicts(config: Config) -> Conflicts:
    """Finds a path for which two pools claim to be the default."""
    owners: dict[str, str] = {}
    for name, pool in config.pools.items():
        for path in pool.default_for:
            owner = owners.setdefault(path, name)
            if owner != name:
                yield ["pools", name, "default_for"], f"{owner} is already the default for {path}; keep one"
