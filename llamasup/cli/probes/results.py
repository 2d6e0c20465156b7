"""Defines the results of a probe, as `llamasup probe --json` prints them."""

from msgspec import Struct

from llamasup.protocol.views.probe import ProbeOutcome, SampleView

Percentiles = dict[str, float]  # min, p50, p90, p99 and max


class SkippedTarget(Struct, kw_only=True):
    """Describes a target that a check did not ask."""

    target: str
    outcome: str = ProbeOutcome.SKIPPED
    reason: str


CheckedTarget = SampleView | SkippedTarget


class TargetFigures(Struct, kw_only=True):
    """Holds the figures of the answers that one target gave in a run."""

    target: str | None
    answers: int
    share: float
    seconds: Percentiles | None
    first_token: Percentiles | None
    tokens_per_second: Percentiles | None
    prompt_tokens: Percentiles | None
    output_tokens: Percentiles | None


class FailureCount(Struct, kw_only=True):
    outcome: str  # a ProbeOutcome
    reason: str | None
    count: int


class RunFigures(Struct, kw_only=True):
    """Holds the figures of all the requests that measured one pool or target."""

    name: str
    concurrency: int
    requests: int
    answers: int
    wall_seconds: float
    answers_per_minute: float
    output_tokens_per_second: float | None
    waited_for_a_load: int
    seconds: Percentiles | None
    first_token: Percentiles | None
    tokens_per_second: Percentiles | None
    prompt_tokens: Percentiles | None
    output_tokens: Percentiles | None
    targets: list[TargetFigures]
    failures: list[FailureCount]
    retried: dict[str, int]  # how often each cause made the daemon try again


class NamedSample(SampleView):
    """Holds an answer together with the name of the pool or target that was asked."""

    name: str


class Comparison(Struct, kw_only=True):
    prompt: str
    answers: list[NamedSample]
