"""Defines the requests and the answers of `/admin/probe`."""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from llamasup.config.endpoints import ModelKind


class Effect(StrEnum):
    """Names the side effects that a probe may have. The user must agree to each of them."""

    LOAD = "load"
    EVICT = "evict"
    CLOUD = "cloud"
    STANDBY = "standby"


class ProbeOutcome(StrEnum):
    ALIVE = "alive"
    BAD_KEY = "bad_key"
    BUSY = "busy"
    DEAD_AIR = "dead_air"
    DOWN = "down"
    FAILED = "failed"
    RATE_LIMITED = "rate_limited"
    SKIPPED = "skipped"


class OutlookView(Struct, kw_only=True):
    """Says which side effects probing one target would have."""

    target: str
    kind: str  # a ModelKind
    effects: list[str]  # each an Effect
    in_the_way: list[str]  # the targets that its load may evict


class SurveyView(Struct, kw_only=True):
    targets: list[OutlookView]
    pools: dict[str, list[str]]  # every target that each pool can lead to
    default_for: dict[str, str]  # the pool for each path


class Question(Struct, forbid_unknown_fields=True):
    name: str
    agreed: dict[str, frozenset[Effect]]  # the only targets that may be probed, with the effects allowed for each
    prompt: str = "ping"
    kind: ModelKind = ModelKind.CHAT
    max_tokens: Annotated[int, Meta(ge=1, le=32768)] = 1
    timeout: Annotated[float, Meta(gt=0, le=3600)] = 30


class SampleView(Struct, kw_only=True):
    """Describes how one probe's request went."""

    outcome: str  # a ProbeOutcome
    reason: str | None
    text: str
    finish_reason: str | None
    request_id: str
    pool: str | None
    target: str | None
    seconds: float
    first_token: float | None
    swapping: float
    prompt_tokens: int | None
    output_tokens: int | None
    tokens_per_second: float | None
    retried: list[str]  # what went wrong in each earlier attempt
