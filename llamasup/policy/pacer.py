"""Shares a `url` server's API keys among all its models, within each key's limits."""

from dataclasses import dataclass, field
from math import inf

from llamasup.config.schema import UrlServer
from llamasup.config.units import show_duration
from llamasup.policy.pools import Standing, State
from llamasup.policy.reason import Reason, Why, backoff_seconds

LONGEST_REST = 3600.0
# Calls are spaced a little wider than `interval`, since two calls can arrive closer together than they were sent.
_INTERVAL_MARGIN = 1.02
_KEPT_LACKING_MODELS = 100  # for each key, since clients can make up any number of model names


@dataclass(eq=False)
class Key:
    number: int  # its position in the list of keys; logs and status show this, and never the key
    in_flight: int = 0
    last_start: float = -inf
    rests_until: float = -inf
    limited_in_a_row: int = 0
    is_rejected: bool = False
    has_no_credit: bool = False  # its last rest was for lack of credit, and it has served no new call since
    limited_at: float = -inf  # when `limited_in_a_row` last rose
    lacking_models: list[str] = field(default_factory=list)  # the models that the server did not let it use

    def is_in_doubt(self, model: str) -> bool:
        """Tells whether an earlier refusal makes it likely that a call to `model` with this key fails."""
        return self.has_no_credit or self.limited_in_a_row > 0 or model in self.lacking_models


@dataclass(frozen=True)
class Ceiling:
    per_minute: float
    limit: str  # the name of the setting that causes this ceiling
    cause: str
    remedy: str


@dataclass
class Pacer:
    server: UrlServer
    keys: list[Key]

    @property
    def in_flight(self) -> int:
        return sum(key.in_flight for key in self.keys)

    @property
    def good_keys(self) -> list[Key]:
        return [key for key in self.keys if not key.is_rejected]

    @property
    def has_no_credit(self) -> bool:
        """Tells whether every key is either rejected by the server or out of credit."""
        return all(key.has_no_credit for key in self.good_keys)

    @property
    def capacity(self) -> float:
        """Returns the most calls that may be in flight."""
        if not self.good_keys:
            return 0
        of_the_keys = len(self.good_keys) * (self.server.per_key.parallel or inf)
        return min(self.server.parallel or inf, of_the_keys)

    def standing(self, now: float, *, is_probe_waiting: bool = False) -> Standing:
        """Returns the server's standing. The caller must know that some key has not been rejected.

        The server is resting while every key is resting after a 429. It is down instead if the rest outlasts the
        server's longest backoff, or if no key has credit, since waiting is unlikely to bring more credit. While running
        calls fill its limits, the length of the rest does not count.

        `is_probe_waiting` says that a breaker's probe waits for a key. Unless every key is resting, the server then
        counts as busy, so that the probe goes first.
        """
        ready_at = self.ready_at()
        reason = self.why_busy(now) if ready_at > now else None
        if is_probe_waiting and not self.is_resting(now):  # the probe goes first, or steady traffic could starve it
            return Standing(State.BUSY, reason or Reason(Why.PROBING, "a probe goes first"))
        if not reason:
            return Standing(ready_at=ready_at)
        if not self.is_resting(now):
            return Standing(State.BUSY, reason, ready_at=ready_at)
        _, longest_backoff = self.server.backoff
        is_worth_waiting = reason.code is not Why.NO_CREDIT and (ready_at == inf or ready_at - now <= longest_backoff)
        return Standing(State.RESTING if is_worth_waiting else State.DOWN, reason, ready_at=ready_at)

    def ready_at(self) -> float:
        """Returns the time at which a call may start, or infinity if a running call must end first."""
        if self.in_flight >= (self.server.parallel or inf):
            return inf
        return min(map(self._free_at, self.keys), default=inf)

    def take(self, now: float, *, retried_model: str | None = None) -> Key:
        """Starts a call, and returns its key: the free key that has been unused for longest.

        If the request has already failed on this server, `retried_model` names its model. A key that is likely to be
        refused for that model is then taken only if no other key is free. A request's first try may still get such a
        key, which is how the key's recovery is noticed.
        """
        free = [key for key in self.keys if self._free_at(key) <= now]
        if retried_model is not None:
            free = [key for key in free if not key.is_in_doubt(retried_model)] or free
        key = min(free, key=lambda key: key.last_start)
        key.in_flight += 1
        key.last_start = now
        return key

    def on_done(self, key: Key, *, was_limited: bool, started: float = inf) -> None:
        key.in_flight -= 1
        if not was_limited and started >= key.limited_at:
            key.limited_in_a_row = 0

    def on_served(self, key: Key, model: str, started: float) -> None:
        """Records that a call to `model`, which began at `started`, got a good answer."""
        if started >= key.limited_at:
            key.has_no_credit = False
        if model in key.lacking_models:
            key.lacking_models.remove(model)

    def on_limited(
        self, key: Key, retry_after: float | None, now: float, *, has_no_credit: bool = False, started: float = inf
    ) -> None:
        """Rests `key`, because a call that began at `started` was refused for a rate limit or for lack of credit.

        The rest lasts `retry_after` seconds if the server gave that figure, and otherwise doubles with each refusal in
        a row. Calls that were in flight together count as one refusal.
        """
        key.has_no_credit = has_no_credit
        if started >= key.limited_at:
            key.limited_in_a_row += 1
            key.limited_at = now
        rest = backoff_seconds(key.limited_in_a_row, *self.server.backoff) if retry_after is None else retry_after
        key.rests_until = max(key.rests_until, now + min(max(rest, 0.1), LONGEST_REST))
        if has_no_credit and not self.has_no_credit:
            # If the keys with credit are busy, the retry must wait for them, and not go to the next key without any.
            first_backoff, _ = self.server.backoff
            for other in self.keys:
                if other.has_no_credit and other is not key:
                    other.rests_until = max(other.rests_until, now + first_backoff)

    def on_lacking(self, key: Key, model: str) -> None:
        """Records that the server did not let the key use `model`."""
        if model not in key.lacking_models:
            key.lacking_models = [*key.lacking_models, model][-_KEPT_LACKING_MODELS:]

    def may_have_key_for(self, model: str) -> bool:
        """Tells whether some key may still work for `model`.

        Such a key has not been rejected, is not out of credit, and has not been denied the use of `model`.
        """
        return any(not key.has_no_credit and model not in key.lacking_models for key in self.good_keys)

    def is_resting(self, now: float) -> bool:
        return all(now < key.rests_until for key in self.good_keys)

    def why_busy(self, now: float) -> Reason | None:
        ready_at = self.ready_at()
        if ready_at <= now:
            return None
        if self.is_resting(now):
            until = min(key.rests_until for key in self.good_keys)
            if self.has_no_credit:
                return Reason(Why.NO_CREDIT, f"no key has credit; the next try is in {show_duration(until - now)}")
            return Reason(Why.RATE_LIMITED, f"every key rests after a 429, the first for {show_duration(until - now)}")
        if ready_at < inf:
            return Reason(Why.KEYS_BUSY, f"the next key is free in {show_duration(ready_at - now)}")
        return Reason(Why.SLOTS_BUSY, f"{self.in_flight} calls are in flight, as many as its limits allow")

    def ceiling(self, latency: float | None) -> Ceiling | None:
        """Returns the most calls that can start in a minute under the tightest limit, or None if no limit applies.

        `latency` is the seconds that a call takes. Without it, the limits on parallel calls are left out.
        """
        count = len(self.good_keys)
        per_key = self.server.per_key
        keys = "1 key" if count == 1 else f"{count} keys"
        limits = []
        if per_key.interval:
            cause = f"pacing: {keys}, each starting one call every {_to_three_digits(per_key.interval)}"
            remedy = "more keys, or a shorter per_key.interval"
            limits.append(Ceiling(60 * count / per_key.interval, "per_key.interval", cause, remedy))
        if latency and per_key.parallel:
            cause = f"latency: {keys} x {per_key.parallel} in flight / {_to_three_digits(latency)} a call"
            remedy = "more keys, a higher per_key.parallel, or a faster model; a higher weight changes nothing"
            limits.append(Ceiling(60 * count * per_key.parallel / latency, "per_key.parallel", cause, remedy))
        if latency and self.server.parallel:
            limits.append(slots_ceiling(self.server.parallel, latency))
        return min(limits, key=lambda limit: limit.per_minute, default=None)

    def _free_at(self, key: Key) -> float:
        if key.is_rejected or key.in_flight >= (self.server.per_key.parallel or inf):
            return inf
        return max(key.rests_until, key.last_start + self.server.per_key.interval * _INTERVAL_MARGIN)


def slots_ceiling(slots: int, latency: float) -> Ceiling:
    cause = f"latency: {slots} in flight / {_to_three_digits(latency)} a call"
    return Ceiling(60 * slots / latency, "parallel", cause, "a higher parallel, or a faster model")


def _to_three_digits(seconds: float) -> str:
    """Formats a duration in seconds to three significant digits, so that a reader can check the arithmetic."""
    return f"{float(f'{seconds:.3g}'):g}s"
