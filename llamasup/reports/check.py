"""Checks, without a daemon, whether each of a host's models is available and fits. Nothing is changed."""

from collections.abc import Iterator

from llamasup.config.loader import Settings
from llamasup.config.schema import Priority
from llamasup.config.target import Target
from llamasup.config.units import show_size
from llamasup.engine.models import SMALL_BYTES, ModelSet, ModelSpec
from llamasup.errors import Problem
from llamasup.policy.ledger import Holder, fits_beside
from llamasup.policy.vram import Fit
from llamasup.protocol.views.check import DOWN, UNAVAILABLE, CheckedModel
from llamasup.supervisor.sizing import Sizing


def check_models(sizing: Sizing, *, with_advice: bool = True) -> Iterator[CheckedModel]:
    """Yields the verdict on each of the host's models. It blocks.

    `with_advice` adds each model's sizes, its context limits and what would make it fit, which takes much longer.
    """
    for server, models in sizing.model_sets.items():
        down = sizing.why_down(server)
        for model in models.by_name.values():
            if model.unavailable:
                yield CheckedModel(server=server, model=model.name, verdict=UNAVAILABLE, reason=model.unavailable)
            elif down:
                yield CheckedModel(server=server, model=model.name, verdict=DOWN, reason=down)
            elif with_advice:
                yield _check(sizing, server, model)
            else:
                verdict = sizing.verdict(server, model)
                yield CheckedModel(server=server, model=model.name, verdict=verdict.fit, reason=verdict.text)


def hindered_searchers(sizing: Sizing, settings: Settings) -> Iterator[Problem]:
    """Yields warnings about the embedding and reranking models of CPU servers.

    A model gets a warning if its requests would wait for an interactive session to end, or if loading it would evict a
    CPU model of another kind.
    """
    for server, models in sizing.model_sets.items():
        if models.server.device != "cpu" or sizing.why_down(server):
            continue
        for model in models.available.values():
            if model.is_for_search:
                yield from _held_by_its_priority(models, model, settings)
                yield from _evicts_another(sizing, models, model, settings)


def _held_by_its_priority(models: ModelSet, model: ModelSpec, settings: Settings) -> Iterator[Problem]:
    server = models.server_name
    if not any(each.device == "gpu" for each in settings.hosted_servers.values()):
        return
    held = f"{server}/{model.name} waits for as long as an interactive session lasts"
    if models.server.priority is Priority.BACKGROUND:
        text = f"{held}. Take this out, or ask it through a pool with priority: interactive."
        yield settings.document.warning(["servers", server, "priority"], text)
    elif models.default_priority(model) is Priority.BACKGROUND:
        text = f"{held}, since over {show_size(SMALL_BYTES)} its priority is background. Add it to keep_loaded."
        yield settings.document.warning(["servers", server], text)
    for name, pool in settings.config.pools.items():
        names = {Target(each.server, models.real_names.get(each.model, "")) for each in settings.targets_of(name)}
        if pool.priority is Priority.BACKGROUND and Target(server, model.name) in names:
            text = f"asked through this pool, {held}. For searches during a chat, make it interactive."
            yield settings.document.warning(["pools", name, "priority"], text)


def _evicts_another(sizing: Sizing, models: ModelSet, model: ModelSpec, settings: Settings) -> Iterator[Problem]:
    server = models.server_name
    # A kept model evicts nothing, since the verdict on every other model already leaves room for it.
    if model.name in models.kept:
        return
    need = sizing.need(server, model)
    kept = [
        Holder(other.name, sizing.need(name, other).charges)
        for name, each in sizing.model_sets.items()
        for other in each.kept.values()
        if not sizing.why_down(name)
    ]
    evicted = []
    for name, each in sizing.model_sets.items():
        for other in each.available.values():
            if other.is_for_search or other.name in each.kept or each.server.device != "cpu" or sizing.why_down(name):
                continue
            holder = Holder(
                other.name, sizing.need(name, other).charges, each is models and not each.is_companion(model)
            )
            fits = sizing.verdict(name, other).fit is not Fit.TOO_LARGE
            if fits and not fits_beside(need, [*kept, holder], models.server.models_max):
                evicted.append(str(Target(name, other.name)))
    if evicted:
        text = f"{model.name} has no room beside {' or '.join(evicted)}, which it would evict. Add it to keep_loaded."
        yield settings.document.warning(["servers", server], text)


def _check(sizing: Sizing, server: str, model: ModelSpec) -> CheckedModel:
    sizer = sizing.sizer(server)
    estimate = sizing.estimate(server, model)
    verdict = sizing.verdict(server, model)
    # The driver takes memory beyond the engine's estimate, and would take as much with other settings too.
    room_bytes = verdict.usable_bytes - (verdict.estimate.asked.total - estimate.asked.total)
    on_gpu = sizer.uses_a_gpu(model)
    trimmed = None if verdict.fit is Fit.FITS else verdict.estimate.trimmed
    shown = trimmed or verdict.estimate.asked
    limits = model.context_limits(room_bytes, on_gpu=on_gpu, is_trimmed=bool(trimmed))
    needs_a_change = verdict.fit in (Fit.TOO_LARGE, Fit.SPILLS)
    return CheckedModel(
        server=sizer.models.server_name,
        model=model.name,
        verdict=verdict.fit,
        reason=verdict.text,
        source=verdict.estimate.source,
        would_fit=model.what_would_fit(room_bytes, on_gpu=on_gpu) if needs_a_change else [],
        weights_bytes=shown.weights,
        context_bytes=shown.context,
        compute_bytes=shown.compute,
        usable_bytes=verdict.usable_bytes,
        context_length=limits.request_tokens,
        largest_context=limits.largest_request_tokens,
        largest_c=limits.largest_cache_tokens,
        trained_context=limits.trained_tokens,
        slots=limits.slots,
        shares_context=limits.is_shared,
        advice=limits.advice,
        kept=model.name in sizer.models.kept,
    )
