"""Describes llama.cpp's presets to the supervisor, which knows none of their options."""

from dataclasses import dataclass, replace
from functools import partial

from llamasup.config.endpoints import ENDPOINTS, ModelKind
from llamasup.engine.models import Advice, ContextLimits, ModelSet, ModelSpec
from llamasup.errors import LlamasupError, Problem
from llamasup.llama.build import Build
from llamasup.llama.catalog import Catalog, Model, identity_now
from llamasup.llama.devices import Memory, find_gpus, placement_of
from llamasup.llama.fit import estimate_memory, fixes_placement, largest_cache, side_devices_of, what_would_fit
from llamasup.llama.options import Values
from llamasup.llama.other_builds import bypasses_page_cache, maps_weights
from llamasup.llama.prompts import demand_of, demand_of_upload, size_if_short
from llamasup.llama.ram_cache import IDLE_SLOTS_OPTION
from llamasup.llama.slots import keeps_only_a_window, why_unsupported
from llamasup.policy.demand import Demand
from llamasup.policy.vram import Estimate
from llamasup.policy.waiting import Size
from llamasup.policy.warm import Ledger
from llamasup.protocol.body import JSON
from llamasup.protocol.call import Call
from llamasup.system.big_files import sampled_digest

# All routes but the image routes are offered. If a build lacks one, its own error tells the client.
_ROUTES = tuple(endpoint.path for endpoint in ENDPOINTS if endpoint.kind is not ModelKind.IMAGES)
_ALL_LAYERS = 99


@dataclass(frozen=True, eq=False, kw_only=True)
class LlamaSpec(ModelSpec):
    """Implements `ModelSpec` for one preset."""

    model: Model
    build: Build
    # These have the files' real paths, so that the files can be read before the scoped cache's links exist.
    options: Values

    def estimate(self, *, on_gpu: bool) -> Estimate:
        return estimate_memory(self.build, self.options, on_gpu=on_gpu)

    def what_would_fit(self, room_bytes: int, *, on_gpu: bool) -> list[str]:
        return list(what_would_fit(self.build, self.options, room_bytes, on_gpu=on_gpu))

    def context_limits(self, room_bytes: int, *, on_gpu: bool, is_trimmed: bool) -> ContextLimits:
        context = self.model.context
        largest = largest_cache(self.build, self.options, room_bytes, on_gpu=on_gpu)
        cache_tokens = max(largest, context.least_cache_tokens) if is_trimmed else context.cache_tokens
        request_tokens = context.request_tokens_with(cache_tokens)
        advice = None
        if request_tokens and context.slots > 1 and not context.is_shared:
            advice = f"parallel = {context.slots} divides c, which kv-unified = true would share"
        return ContextLimits(
            request_tokens=request_tokens or None,
            largest_request_tokens=context.request_tokens_with(largest) or None,
            largest_cache_tokens=largest or None,
            trained_tokens=context.trained_tokens or None,
            slots=context.slots,
            is_shared=context.is_shared,
            advice=advice,
        )

    def demand_of(self, call: Call) -> Demand | None:
        context = self.model.context
        if not call.endpoint.needs_slot or not context.is_shared or context.slots == 1:
            return None
        if call.body.content_type != JSON:
            return demand_of_upload(call.body.raw)
        return demand_of(call.endpoint, call.body, context.slots, takes_media=self.model.takes_media)

    def size_if_short(self, call: Call) -> Size | None:
        return size_if_short(call.endpoint, call.body)

    def why_not_saved(self) -> str | None:
        return why_unsupported(self.model, self.build, saves_media=self.build.saves_media)

    def identity_now(self) -> str:
        return identity_now(self.model, self.build)

    def weights_now(self) -> str:
        try:
            return sampled_digest(path for path in self.files if path.is_file())
        except OSError:
            return ""

    def advice_on_saving(self, ledger: Ledger) -> Advice | None:
        # llama.cpp 1.0 saves only the last window even with swa-full, so that option is advised only for older builds.
        if keeps_only_a_window(self.model) and not ledger.files_hold_checkpoints:
            changed = replace(self, options=self.options | {"swa-full": "true"})
            return Advice("swa-full = true in its preset would fit, and bring more conversations back", changed)
        if ledger.has_recomputed_from_ram and IDLE_SLOTS_OPTION in self.build.options:
            return Advice("cache-idle-slots = false in its preset would keep conversations that run at once", self)
        return None


def model_set_of(catalog: Catalog) -> ModelSet:
    return ModelSet(
        server_name=catalog.server_name,
        server=catalog.server,
        by_name={name: spec_of(model, catalog.build) for name, model in catalog.models.items()},
        reserve_bytes=catalog.reserve_bytes,
        find_memory=partial(_find_memory, catalog),
        file=catalog.server.presets,
        noun="preset",
        find_errors=partial(_find_errors, catalog),
    )


def spec_of(model: Model, build: Build) -> LlamaSpec:
    options = model.options
    layers = options.get(build.options.canonical("ngl"), "")
    return LlamaSpec(
        name=model.name,
        aliases=model.preset.aliases,
        fingerprint=model.fingerprint,
        measured_as=model.measured_as,
        unavailable=model.unavailable,
        kind=_kind_of(options, build),
        context_length=model.context_length,
        cache_kind=model.header.cache_kind,
        routes=_ROUTES,
        continues_answers=True,
        files=tuple(model.weights.files),
        size_bytes=model.size_bytes,
        maps_weights=maps_weights(options),
        placement=placement_of(options),
        side_devices=side_devices_of(build, model.weights.source_options),
        keeps_weights_in_ram=fixes_placement(options) or (layers.isdigit() and int(layers) < _ALL_LAYERS),
        # With `numa`, each thread must be the first to read its pages. A read-ahead would put them all on one NUMA
        # node.
        gains_by_read_ahead=not bypasses_page_cache(options) and "numa" not in options,
        loads_on_startup=model.preset.load_on_startup,
        line=model.preset.line,
        label=f"[{model.name}]",
        slots=model.context.slots,
        lacks_a_file=bool(model.weights.missing),
        model=model,
        build=build,
        options=model.weights.source_options,
    )


def _kind_of(options: Values, build: Build) -> ModelKind:
    if options.get(build.options.canonical("rerank")) == "true" or options.get("pooling") == "rank":
        return ModelKind.RERANK
    if options.get(build.options.canonical("embeddings")) == "true":
        return ModelKind.EMBEDDINGS
    return ModelKind.CHAT


def _find_errors(catalog: Catalog) -> list[Problem]:
    complaint = catalog.build.complaint_about_presets(catalog.router_presets)
    return [Problem(catalog.server.presets, None, f"the router refuses this file: {complaint}")] if complaint else []


def _find_memory(catalog: Catalog) -> Memory:
    if catalog.server.device != "gpu":
        return Memory()
    memory = find_gpus(catalog.build)
    if catalog.server.require_gpu and not memory.devices:
        fix = "Check the driver and the user's groups, or set require_gpu: false."
        raise LlamasupError(f"{catalog.build.binary} lists no GPU. {fix}")
    return memory
