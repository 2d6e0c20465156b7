"""Works out the figures of a run from its samples."""

from collections import Counter
from collections.abc import Iterable, Sequence

from llamasup.cli.probes.results import FailureCount, Percentiles, RunFigures, TargetFigures
from llamasup.policy.percentile import percentile
from llamasup.protocol.views.probe import ProbeOutcome, SampleView

_RANKS = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def percentiles(values: Iterable[float | None]) -> Percentiles | None:
    """Returns the percentiles of the values that are not None, or None if there are no such values."""
    known = sorted(value for value in values if value is not None)
    if not known:
        return None
    return {name: percentile(known, rank) for name, rank in _RANKS.items()}


def summarise(name: str, concurrency: int, samples: Sequence[SampleView], seconds: float) -> RunFigures:
    """Returns the figures of a run that took `seconds` in all.

    The percentiles cover only the requests that were answered, since quick refusals would make a dead target look fast.
    """
    answers = [sample for sample in samples if sample.outcome == ProbeOutcome.ALIVE]
    tokens = [answer.output_tokens for answer in answers if answer.output_tokens]
    has_all_token_counts = bool(answers) and len(tokens) == len(answers)
    return RunFigures(
        name=name,
        concurrency=concurrency,
        requests=len(samples),
        answers=len(answers),
        wall_seconds=seconds,
        answers_per_minute=60 * len(answers) / seconds,
        output_tokens_per_second=sum(tokens) / seconds if has_all_token_counts else None,
        waited_for_a_load=len([answer for answer in answers if answer.swapping > 0]),
        **_spreads(answers),
        targets=_by_target(answers),
        failures=_failures(samples),
        retried=dict(Counter(cause for sample in samples for cause in sample.retried).most_common()),
    )


def _spreads(answers: Sequence[SampleView]) -> dict[str, Percentiles | None]:
    """Returns the percentiles of each measure, keyed by its field's name in `RunFigures` and `TargetFigures`."""
    return {
        "seconds": percentiles(answer.seconds for answer in answers),
        "first_token": percentiles(answer.first_token for answer in answers),
        "tokens_per_second": percentiles(answer.tokens_per_second for answer in answers),
        "prompt_tokens": percentiles(answer.prompt_tokens for answer in answers),
        "output_tokens": percentiles(answer.output_tokens for answer in answers),
    }


def _by_target(answers: Sequence[SampleView]) -> list[TargetFigures]:
    figures = []
    for target, count in Counter(answer.target for answer in answers).most_common():
        spreads = _spreads([answer for answer in answers if answer.target == target])
        figures.append(TargetFigures(target=target, answers=count, share=count / len(answers), **spreads))
    return figures


def _failures(samples: Sequence[SampleView]) -> list[FailureCount]:
    causes = Counter((sample.outcome, sample.reason) for sample in samples if sample.outcome != ProbeOutcome.ALIVE)
    return [
        FailureCount(outcome=outcome, reason=reason, count=count) for (outcome, reason), count in causes.most_common()
    ]
