"""Checks, without a daemon, whether each of a server's models is available and fits. Nothing is changed."""

from collections.abc import Iterator

from llamasup.engine import ModelSet, ModelSpec
from llamasup.errors import LlamasupError
from llamasup.policy.vram import Fit
from llamasup.protocol.views.check import DOWN, UNAVAILABLE, CheckedModel
from llamasup.supervisor.measurements import Measurements
from llamasup.supervisor.sizer import Sizer


def check_models(models: ModelSet, measurements: Measurements) -> Iterator[CheckedModel]:
    """Yields the verdict on each of a server's models. It blocks."""
    sizer = None
    down = ""
    try:
        sizer = Sizer.with_devices_found(models, measurements)
    except LlamasupError as error:
        down = str(error)
    for model in models.by_name.values():
        if model.unavailable:
            yield CheckedModel(
                server=models.server_name, model=model.name, verdict=UNAVAILABLE, reason=model.unavailable
            )
        elif not sizer:
            yield CheckedModel(server=models.server_name, model=model.name, verdict=DOWN, reason=down)
        else:
            yield _check(sizer, model)


def _check(sizer: Sizer, model: ModelSpec) -> CheckedModel:
    estimate = sizer.estimate(model)
    verdict = sizer.judge(model, estimate)
    # What the model was measured to take beyond the estimate, it would also take with other settings.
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
    )
