"""Implements `Engine` for llama.cpp, with a router that spawns one llama-server child for each loaded model."""

import asyncio
import logging
from collections.abc import Callable, Collection
from pathlib import Path

import aiohttp

from llamasup.config.target import Target
from llamasup.engine.models import ModelSpec
from llamasup.errors import Code, LlamasupError, Refusal
from llamasup.history.history import History
from llamasup.llama.build import Build
from llamasup.llama.catalog import Catalog, with_current_weights
from llamasup.llama.child import Child
from llamasup.llama.instance import LlamaInstance
from llamasup.llama.router import CONTROL_SECONDS, RouterError
from llamasup.llama.router_fields import LastSeen, context_length_of, listed_fields, props_of
from llamasup.llama.routers import CheckDevices, Routers
from llamasup.llama.spec import model_set_of, spec_of
from llamasup.llama.vectors import vector_warning
from llamasup.protocol.call import Reply
from llamasup.protocol.json import Json
from llamasup.system.own_thread import in_own_thread

log = logging.getLogger(__name__)

_NEVER_SEEN = LastSeen({}, {})
_PAGE_HEADERS = ("Content-Type", "Content-Encoding", "Cross-Origin-Embedder-Policy", "Cross-Origin-Opener-Policy")


class LlamaEngine:
    def __init__(self, catalog: Catalog, run_folder: Path, http: aiohttp.ClientSession, history: History) -> None:
        self.models = model_set_of(catalog)
        self.build_warning: str | None = None
        self._routers = Routers(catalog, run_folder, http, history)
        self._last_seen: dict[str, LastSeen] = {}  # by fingerprint
        self._announced: Build | None = None
        self._linking = asyncio.Lock()

    @property
    def catalog(self) -> Catalog:
        return self._routers.catalog

    @property
    def needed_links(self) -> set[Path]:
        """Returns the links of the scoped cache that the current catalog or a running child needs."""
        return {*self.catalog.links, *self._routers.links_in_use}

    @property
    def down(self) -> str | None:
        return self._routers.down

    @property
    def build(self) -> str:
        return self.catalog.build.name

    def adopt(self, catalog: Catalog) -> None:
        """Switches to a newly read catalog.

        A fresh router takes the next loads if the available models or the server's settings have changed, or if the
        server is down.
        """
        has_changed = self.catalog.fingerprints != catalog.fingerprints or self.catalog.server != catalog.server
        self._routers.catalog = catalog
        self.models = model_set_of(catalog)
        for fingerprint in self._last_seen.keys() - catalog.fingerprints.values():
            del self._last_seen[fingerprint]
        if has_changed or self.down:
            self.restart()

    async def add_links(self, catalog: Catalog, also_kept: Collection[Path] = ()) -> None:
        """Creates the links of `catalog` in its scoped cache, and removes our other links there.

        The links in `needed_links` and in `also_kept` stay. It raises LlamasupError if the links cannot be made.
        """
        async with self._linking:
            kept = frozenset({*self.needed_links, *also_kept})
            await asyncio.to_thread(catalog.cache.update, catalog.links, kept)

    async def tidy_links(self) -> None:
        """Removes the links that no preset or child needs, and warns of stray GGUF files in the scoped cache."""
        catalog = self.catalog
        try:
            await self.add_links(catalog)
            strays = await asyncio.to_thread(catalog.strays)
        except (LlamasupError, OSError) as error:
            log.warning("%s", error)
            return
        for stray in strays:
            log.warning("%s: no preset names %s; it is left alone, and not served", catalog.server_name, stray)

    async def look_at_files(self, names: Collection[str]) -> None:
        before = self.catalog
        try:
            catalog = await in_own_thread(lambda: with_current_weights(before, names))
            # After a reload, the links of the old catalog could point into a hub cache that is no longer used.
            if catalog is not before and self.catalog is before:
                await self.add_links(catalog)
        except (LlamasupError, OSError) as error:
            log.warning("%s: cannot look at its weights: %s", before.server_name, error)
            return
        if catalog is before:
            return
        if self.catalog is before:
            _log_changed_weights(before, catalog)
            self.adopt(catalog)
        else:  # a reload or another model's look has replaced the catalog, and adopting this one would undo that
            await self.look_at_files(names)

    async def announce_build(self) -> str | None:
        """Logs which build of llama.cpp the server runs, unless that build has been announced already.

        For a newly announced build, it returns a warning if the build is slower on this processor than it could be.
        Otherwise it returns None.
        """
        build = self.catalog.build
        if build is self._announced:
            return None
        self._announced = build
        log.info("%s: runs llama.cpp %s, from %s", self.catalog.server_name, build.name, build.binary)
        self.build_warning = await asyncio.to_thread(vector_warning, build)
        return self.build_warning

    async def run(self, check_devices: CheckDevices, on_change: Callable[[], None]) -> None:
        await self._routers.keep_running(check_devices, on_change)

    async def wait_until_ready(self) -> None:
        await self._routers.ready()

    def restart(self) -> None:
        self._routers.replace()

    def rest(self, why: str | None) -> None:
        self._routers.rest(why)

    async def wait_until_at_rest(self) -> None:
        await self._routers.wait_until_at_rest()

    async def start(self, model: str) -> LlamaInstance:
        router = await self._routers.ready()
        catalog = self.catalog
        if model not in catalog.available:
            raise Refusal(Code.MODEL_NOT_FOUND, f"{Target(catalog.server_name, model)} was taken out by a reload.")
        return LlamaInstance(router, spec_of(catalog.available[model], catalog.build), self._remember)

    def context_length(self, model: ModelSpec) -> int | None:
        return context_length_of(self.catalog.models[model.name], self._seen(model))

    def listing(self, model: ModelSpec) -> Json:
        return listed_fields(self.catalog.models[model.name], self._seen(model), self._routers.current)

    def props(self, model: ModelSpec | None) -> Json:
        router = self._routers.current
        if not model:
            return router.props if router else {}
        return props_of(self.catalog.models[model.name], self._seen(model), router)

    async def page(self, path: str) -> Reply:
        """Fetches one file of llama.cpp's own web UI from the router."""
        router = await self._routers.ready()
        headers = {**router.auth, "Connection": "close", "Accept-Encoding": "gzip"}  # older builds need gzip
        timeout = aiohttp.ClientTimeout(total=CONTROL_SECONDS)
        try:
            async with router.http.get(
                router.url + path, headers=headers, timeout=timeout, auto_decompress=False
            ) as got:
                passed = {name: got.headers[name] for name in _PAGE_HEADERS if name in got.headers}
                return Reply(got.status, passed, await got.read())
        except (aiohttp.ClientError, TimeoutError) as error:
            raise RouterError(str(error)) from None

    def _seen(self, model: ModelSpec) -> LastSeen:
        return self._last_seen.get(model.fingerprint, _NEVER_SEEN)

    def _remember(self, child: Child) -> None:
        self._last_seen[child.model.fingerprint] = LastSeen(child.props, child.listed)


def _log_changed_weights(before: Catalog, after: Catalog) -> None:
    found = sorted(after.available.keys() - before.available.keys())
    if found:
        log.info("%s: found the weights of %s", after.server_name, ", ".join(found))
    for name, fingerprint in before.fingerprints.items():
        if name not in after.available:
            log.warning("%s/%s is unavailable: %s", after.server_name, name, after.models[name].unavailable)
        elif after.fingerprints[name] != fingerprint:
            log.info("%s/%s: its weights have changed on disk", after.server_name, name)
