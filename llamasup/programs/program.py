"""Reads a `command` server's settings into what is needed to start it. Reading changes nothing on disk."""

import hashlib
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from llamasup.config.endpoints import ENDPOINT_AT, ModelKind
from llamasup.config.loader import Settings
from llamasup.config.schema import PORT_MARK, CommandServer
from llamasup.engine.models import ModelSet, ModelSpec
from llamasup.llama.environment import driver_caches, server_environment
from llamasup.policy.vram import Estimate, EstimateSource, Footprint
from llamasup.programs.cards import find_memory
from llamasup.protocol.call import Call


@dataclass(frozen=True, eq=False, kw_only=True)
class ProgramSpec(ModelSpec):
    def estimate(self, *, on_gpu: bool) -> Estimate:
        return Estimate(Footprint(self.size_bytes), source=EstimateSource.DECLARED)

    def body_for(self, call: Call) -> bytes:
        """Returns the request's body with `model` set to this model's name.

        The client may have named a pool instead, and programs such as vLLM check the name.
        """
        return call.body.with_model(self.name)


@dataclass(frozen=True)
class Program:
    server_name: str
    server: CommandServer
    config_file: Path
    line: int  # where that file defines the server
    env: dict[str, str]
    llama_server: str  # the llama-server that is asked to list the host's GPUs, if it is installed
    unavailable: str | None

    @property
    def folder(self) -> Path:
        """Returns where the program runs, so that relative paths mean the same as elsewhere in the config file."""
        return self.config_file.parent

    @cached_property
    def models(self) -> ModelSet:
        server = self.server
        kinds = [ENDPOINT_AT[path].kind for path in server.routes]
        facts = server.command, server.stop_command, server.memory, server.health, server.routes, server.parallel
        spec = ProgramSpec(
            name=server.model,
            fingerprint=hashlib.sha256(repr((facts, server.device, server.env)).encode()).hexdigest()[:24],
            unavailable=self.unavailable,
            kind=ModelKind.CHAT if ModelKind.CHAT in kinds else kinds[0],
            context_length=server.context,
            routes=server.routes,
            size_bytes=server.memory or 0,
            memory_is_declared=True,
            may_run_elsewhere=bool(server.stop_command),
            line=self.line,
            label=f"servers.{self.server_name}:",
            slots=server.parallel,
            lacks_a_file=bool(self.unavailable),
        )
        return ModelSet(
            self.server_name,
            server,
            {spec.name: spec},
            server.reserve_bytes,
            lambda: find_memory(server, self.llama_server, self.env),
            file=self.config_file,
            has_one_model=True,
        )

    def env_for(self, port: int) -> dict[str, str]:
        return dict(zip(self.env, with_port(list(self.env.values()), port), strict=True))


def with_port(words: Sequence[str], port: int) -> list[str]:
    return [word.replace(PORT_MARK, str(port)) for word in words]


def read_program(settings: Settings, name: str, server: CommandServer) -> Program:
    """Returns the `Program` for a `command` server, with `unavailable` set if an executable is missing. It blocks."""
    config = settings.config
    env = _cache_folders(name) | driver_caches() | {"HF_HUB_CACHE": str(config.hub_cache)} | server_environment(server)
    document = settings.document
    line = document.line_of(["servers", name])
    return Program(name, server, document.path, line, env, config.llama_server, why_missing(server, env))


def why_missing(server: CommandServer, env: dict[str, str]) -> str | None:
    """Says which executable of `command` or `stop_command` cannot be found, or returns None if both can. It blocks."""
    for program, *_ in filter(None, (server.command, server.stop_command)):
        if not shutil.which(program, path=env.get("PATH")):
            where = "is not an executable file" if "/" in program else "is not on PATH"
            return f"{program} {where}. Install it, or give its full path."
    return None


def _cache_folders(server_name: str) -> dict[str, str]:
    """Returns environment variables that put a program's caches in a folder where the systemd service may write.

    It returns no variables unless systemd has given the daemon a cache folder.
    """
    services_cache = os.environ.get("CACHE_DIRECTORY")
    if not services_cache:
        return {}
    folder = Path(services_cache, "programs", server_name)
    return {
        "XDG_CACHE_HOME": str(folder),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "FLASHINFER_WORKSPACE_BASE": str(folder),
    }
