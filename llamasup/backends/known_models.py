"""Stores each peer's list of models across restarts.

The models of a sleeping host are then reported as down, rather than as unknown.
"""

from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec

from llamasup.protocol.peers import ModelSummary, ServerSummary
from llamasup.system.versioned import BestEffortWriter, read_typed

VERSION = 1


class _Stored(msgspec.Struct):
    hosts: dict[str, dict[str, ServerSummary]] = {}


class KnownModels:
    def __init__(self, state_dir: Path) -> None:
        path = state_dir / "peers.json"
        self._hosts = read_typed(path, VERSION, _Stored).hosts
        self._writer = BestEffortWriter(path, VERSION)

    def of(self, host: str) -> dict[str, ServerSummary]:
        return {name: _lasting_part(server) for name, server in self._hosts.get(host, {}).items()}

    async def record(self, host: str, servers: Mapping[str, ServerSummary], all_hosts: Collection[str]) -> None:
        """Stores the models of `host`, if they have changed.

        Whenever it writes the file, it also drops the stored hosts that are not in `all_hosts`.
        """
        lasting = {name: _lasting_part(server) for name, server in servers.items()}
        if lasting == self._hosts.get(host):
            return
        self._hosts = {name: each for name, each in self._hosts.items() if name in all_hosts} | {host: lasting}
        await self._writer.write(_Stored(self._hosts))


def _lasting_part(server: ServerSummary) -> ServerSummary:
    models = {
        name: ModelSummary(
            aliases=model.aliases,
            context_length=model.context_length,
            kind=model.kind,
            routes=model.routes,
            priority=model.priority,
        )
        for name, model in server.models.items()
    }
    return ServerSummary(models=models, build=server.build)
