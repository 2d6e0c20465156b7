"""Stores each peer's list of models across restarts.

The models of a sleeping host are then reported as down, rather than as unknown.
"""

import asyncio
import logging
from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec

from llamasup.errors import LlamasupError
from llamasup.protocol.peers import ModelSummary, ServerSummary
from llamasup.system.versioned import read_typed, write_versioned

log = logging.getLogger(__name__)

VERSION = 1


class _Stored(msgspec.Struct):
    hosts: dict[str, dict[str, ServerSummary]] = {}


class KnownModels:
    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / "peers.json"
        self._hosts = read_typed(self._path, VERSION, _Stored).hosts
        self._writing = asyncio.Lock()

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
        async with self._writing:
            try:
                await asyncio.to_thread(write_versioned, self._path, VERSION, msgspec.to_builtins(_Stored(self._hosts)))
            except LlamasupError as error:
                log.warning("%s", error)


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
