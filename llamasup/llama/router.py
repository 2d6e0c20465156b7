"""Runs one llama.cpp router process, on a private port, for one version of a server's presets.

A router is never asked to reload its presets: a reload stops busy models, and older builds cannot reload. A router
whose child has crashed also fails its next load. In both cases the router is *retired*: it keeps its children until
they are unloaded, and a fresh router takes the new loads.
"""

import asyncio
import logging
import secrets
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp

from llamasup.engine import EngineError
from llamasup.llama.catalog import Catalog
from llamasup.llama.presets import drifted_name
from llamasup.llama.router_log import RouterLog
from llamasup.system.files import NO_ROOM, draft_of
from llamasup.system.processes import ProcessGroup, free_port

log = logging.getLogger(__name__)

CONTROL_SECONDS = 10
START_SECONDS = 60
NOTICE_SECONDS = 5  # for a router to notice that a child has exited
# This is llama.cpp's `--timeout`, which a frozen or slow child must never reach. Zero would fail every request.
_SILENCE_SECONDS = 7 * 24 * 3600
_PRESETS = "presets.ini"
# No file can be made behind a link to this. /dev/null would not do, since llama.cpp aborts if a file does not grow.
_NOWHERE = Path("no-such-folder/abandoned")
_SHARED_MEMORY = Path("/dev/shm")


class RouterError(EngineError):
    """Reports that the router itself has died, does not answer, or answers with an error."""


class Router:
    def __init__(self, catalog: Catalog, run_folder: Path, http: aiohttp.ClientSession) -> None:
        self.catalog = catalog
        self.http = http
        self.log = RouterLog(catalog.server_name)
        self.ids: dict[str, str] = {}  # the router's name for each of our models
        self.entries: dict[str, dict[str, Any]] = {}  # the router's /models entry for each model, as of start-up
        self.props: dict[str, Any] = {}
        self.tenants: set[str] = set()  # the models that it has a child for
        self.retired = asyncio.Event()
        self._leaving: set[str] = set()  # the models that it has unloaded, and may still list as loaded
        self._blocked: dict[str, list[Path]] = {}  # the links that `block_file` has made, by model
        key = secrets.token_urlsafe(24)
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.auth = {"Authorization": f"Bearer {key}"}
        folder = _folder_with_presets(catalog, run_folder)
        self.folder = folder
        # LLAMA_CACHE points to a folder without models, since the router would list, and load, every GGUF that it can
        # see.
        env = {**catalog.build.launch_env, "LLAMA_API_KEY": key, "LLAMA_CACHE": str(folder)}
        command = [*catalog.build.server_command, "--host", "127.0.0.1", "--port", str(port)]
        command += ["--models-preset", str(folder / _PRESETS), "--models-max", "0", "--no-models-autoload"]
        command += ["--offline", "--slots", "--timeout", str(_SILENCE_SECONDS)]
        if "metrics" in catalog.build.options:
            command.append("--metrics")
        if "slot-save-path" in catalog.build.options:
            command += ["--slot-save-path", str(folder)]
        try:
            self.group = ProcessGroup(command, env, folder, self.log.on_line)
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self.group.ended.add_done_callback(lambda _: shutil.rmtree(folder, ignore_errors=True))

    @property
    def is_usable(self) -> bool:
        return not self.retired.is_set() and not self.group.leader.exited.is_set()

    async def wait_until_ready(self) -> None:
        deadline = asyncio.get_running_loop().time() + START_SECONDS
        while True:
            try:
                # This call needs our key, so it fails if another program has taken the port.
                self.props = await self.call("GET", "/props")
                self._match_names((await self.call("GET", "/models"))["data"])
                return
            except RouterError:
                if await self.group.leader.exits_within(0.01):
                    await self.group.ended
                    raise RouterError(f"the router exited at start-up: {self.log.last_words()}") from None
                if asyncio.get_running_loop().time() > deadline:
                    raise RouterError(f"the router did not answer within {START_SECONDS} s of its start") from None

    async def call(self, method: str, path: str, body: object = None) -> Any:
        """Returns the JSON of the router's answer, or raises a RouterError."""
        headers = {**self.auth, "Connection": "close"}
        timeout = aiohttp.ClientTimeout(total=CONTROL_SECONDS)
        try:
            async with self.http.request(method, self.url + path, json=body, headers=headers, timeout=timeout) as reply:
                if reply.status != 200:
                    raise RouterError(f"the router answered {path} with {reply.status}: {(await reply.text())[:200]}")
                return await reply.json(content_type=None)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise RouterError(f"the router did not answer {path}: {str(error) or 'timed out'}") from None

    async def load(self, model: str) -> None:
        """Asks the router to start a child for `model`, or raises a RouterError.

        The router notices a child's exit up to 50 ms late, and refuses to load the same model again until then. So if
        `model` was just unloaded, this first waits until the router lists it as unloaded.
        """
        deadline = asyncio.get_running_loop().time() + NOTICE_SECONDS
        while model in self._leaving and (await self.state_of(model)).get("value") != "unloaded":
            if asyncio.get_running_loop().time() > deadline:
                raise RouterError(f"the router has not noticed that {model} was unloaded")
            await asyncio.sleep(0.002)
        self._leaving.discard(model)
        await self.call("POST", "/models/load", {"model": self.ids[model]})

    async def unload(self, model: str) -> None:
        """Asks the router to stop the child of `model`, or raises a RouterError."""
        self._leaving.add(model)
        await self.call("POST", "/models/unload", {"model": self.ids[model]})

    async def state_of(self, model: str) -> dict[str, Any]:
        """Returns the `status` that the router lists for this model."""
        listed = (await self.call("GET", "/models"))["data"]
        return next((dict(entry["status"]) for entry in listed if entry["id"] == self.ids[model]), {})

    def retire(self) -> None:
        """Takes the router out of use for new loads. It is killed as soon as it has no children."""
        self.retired.set()
        if not self.tenants:
            self.group.kill()

    def block_file(self, link: Path, model: str) -> None:
        """Keeps the child of `model` from saving a slot through `link`, a link in the router's folder.

        This is needed because a child still carries out a save after its caller has given up. If `link` were only
        removed, the child would write the conversation to a plain file of that name, which no limit on saved
        conversations covers. So `link` is pointed at a path that cannot be written, and is removed once the child is
        gone.
        """
        self._blocked.setdefault(model, []).append(link)
        with suppress(OSError), draft_of(link) as draft:  # the folder is gone if the router has ended
            draft.symlink_to(_NOWHERE)

    def vacate(self, model: str) -> None:
        """Notes that a model's child is gone. If the router is retired and has no child left, it is killed."""
        self.tenants.discard(model)
        for link in self._blocked.pop(model, ()):
            with suppress(OSError):
                link.unlink()
        if self.retired.is_set():
            self.retire()

    def _match_names(self, listed: list[dict[str, Any]]) -> None:
        """Fills `ids` and `entries` from the router's model list.

        It logs each preset that the router lacks, and each listed model that has no preset.
        """
        by_id = {entry["id"]: entry for entry in listed}
        server = self.catalog.server_name
        for name in self.catalog.available:
            found = next((id_ for id_ in (name, drifted_name(name)) if id_ in by_id), None)
            if found:
                self.ids[name] = found
                self.entries[name] = by_id.pop(found)
            else:
                log.error("%s: the router does not list the preset [%s], so it cannot be loaded", server, name)
        for unknown in by_id:
            log.warning("%s: the router also lists '%s', which no preset names; it stays hidden", server, unknown)


def _folder_with_presets(catalog: Catalog, run_folder: Path) -> Path:
    """Makes a private folder for a router, writes the router's preset file there, and returns the folder's path.

    The folder is made in `run_folder`. If that disk is full, it is made in /dev/shm, or failing that in the system's
    temporary folder.
    """
    text = catalog.router_presets
    try:
        run_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        return _new_folder(run_folder, f"{catalog.server_name}-", text)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
    log.warning("%s: the disk of %s is full, so its router runs from elsewhere", catalog.server_name, run_folder)
    with suppress(OSError):
        return _new_folder(_SHARED_MEMORY, f"llamasup-{catalog.server_name}-", text)
    return _new_folder(None, f"llamasup-{catalog.server_name}-", text)


def _new_folder(parent: Path | None, prefix: str, presets: str) -> Path:
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    try:
        (folder / _PRESETS).write_text(presets, "utf-8")
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder
