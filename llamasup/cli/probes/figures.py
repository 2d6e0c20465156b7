"""From the samples of a run to its figures."""

from collections import Counter
from collections.abc import Iterable, Sequence
from math import ceil

from llamasup.cli.probes.agreement import Json

_MEASURES = ("seconds", "first_token", "tokens_per_second", "prompt_tokens", "output_tokens")
_RANKS = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def percentiles(values: Iterable[float | None]) -> dict[str, float] | None:
    """By nearest rank, so that each is a value that was really seen."""
    known = sorted(value for value in values if value is not None)
    return {name: known[max(ceil(len(known) * rank / 100), 1) - 1] for name, rank in _RANKS.items()} if known else None


def summarise(samples: Sequence[Json], seconds: float) -> Json:
    """Only answers are timed: a quick refusal would make a dead target look fast."""
    answers = _answers(samples)
    failures = Counter((sample["outcome"], sample["reason"]) for sample in samples if sample["outcome"] != "alive")
    tokens = [answer["output_tokens"] for answer in answers]
    return {
        "requests": len(samples),
        "answers": len(answers),
        "wall_seconds": seconds,
        "answers_per_minute": 60 * len(answers) / seconds,
        "output_tokens_per_second": sum(tokens) / seconds if tokens and all(tokens) else None,
        "waited_for_a_load": sum(answer["swapping"] > 0 for answer in answers),
        **_spreads(answers),
        "targets": _mix(answers),
        "failures": [{"outcome": o, "reason": reason, "count": count} for (o, reason), count in failures.most_common()],
        "retried": dict(Counter(cause for sample in samples for cause in sample["retried"]).most_common()),
    }


def _answers(samples: Iterable[Json]) -> list[Json]:
    return [sample for sample in samples if sample["outcome"] == "alive"]


def _spreads(answers: Sequence[Json]) -> Json:
    return {measure: percentiles(answer[measure] for answer in answers) for measure in _MEASURES}


def _mix(answers: Sequence[Json]) -> list[Json]:
    return [
        {"target": target, "answers": count, "share": count / len(answers)}
        | _spreads([answer for answer in answers if answer["target"] == target])
        for target, count in Counter(answer["target"] for answer in answers).most_common()
    ]
