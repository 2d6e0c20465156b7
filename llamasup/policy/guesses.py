"""Decides which model an idle server loads before anyone has asked for it.

1. The model of a conversation that is out on a tool call, if that is clearly likelier to be wanted next than the one
   that it would evict. If such a guess has been in a request's way, it is not made again for the same tool call.
2. Or else `idle_load`. If that would evict a model, the load waits until that model has been unused for a while, and
   none of its conversations is expected back from a tool call.
3. A model that was loaded by hand or for a token count, or whose answer was stopped, is about to be used. So no guess
   evicts it until it has been unused for that same while.
"""

from collections.abc import Callable, Collection
from math import inf
from typing import NamedTuple

from llamasup.policy.gaps import EDGES
from llamasup.policy.habits import Away
from llamasup.policy.swap_state import Resident
from llamasup.policy.turns import Turns

HORIZON = 4  # in swap costs: how far ahead the chances are compared
SHORTEST_HORIZON_SECONDS = 10
CLEARLY_LIKELIER = 2
LEAST_CHANCE = 0.05
QUIET = 10  # in swap costs
SHORTEST_QUIET_SECONDS = 5


class Guess(NamedTuple):
    model: str | None
    review_at: float  # when to decide again, even if nothing else has happened


def guess_for(
    turns: Turns,
    is_ours: Callable[[str], bool],
    loaded: Collection[str],
    victim: Resident | None,
    idle_load: str | None,
    now: float,
) -> Guess:
    """Returns the model that the server should load unasked, if any, and the time at which to decide again.

    `is_ours` tells whether a model may be loaded for a conversation that is expected back. `loaded` has the resident
    models. `victim` is the model that the load would evict, or None if there is room. `idle_load` is the server's
    setting of that name.
    """
    out_on_tool_calls = [
        away for away in turns.habits.on_tool_calls() if is_ours(away.model) and not away.is_forgotten(now)
    ]
    absent = (away for away in out_on_tool_calls if away.model not in loaded)
    wanted = [away for away in absent if away.may_swap and not away.was_guessed_in_vain]
    if not wanted and (not idle_load or idle_load in loaded):
        return Guess(None, inf)
    staying = turns.habits.away_from(victim.model) if victim else []
    review_at = min((_next_edge(away, now) for away in (*out_on_tool_calls, *staying)), default=inf)
    for model in _likeliest_first(turns, wanted, now):
        horizon = _horizon(turns, model)
        chance = _chance_of_any([away for away in wanted if away.model == model], horizon, now)
        if chance < max(LEAST_CHANCE, CLEARLY_LIKELIER * _chance_of_any(staying, horizon, now)):
            continue
        if victim and victim.expects_a_follow_up:
            return _once_quiet(turns, model, victim, review_at, now)
        return Guess(model, review_at)
    if not idle_load or idle_load in loaded:
        return Guess(None, review_at)
    if not victim:
        return Guess(idle_load, review_at)
    awaited = [away for away in staying if away.is_on_a_tool_call and not away.is_forgotten(now)]
    if _chance_of_any(awaited, _horizon(turns, victim.model), now) >= LEAST_CHANCE:
        return Guess(None, review_at)
    return _once_quiet(turns, idle_load, victim, review_at, now)


def _once_quiet(turns: Turns, model: str, victim: Resident, review_at: float, now: float) -> Guess:
    """Returns a guess of `model` if `victim` has been unused for long enough, and otherwise when to decide again."""
    quiet_at = victim.last_used + max(SHORTEST_QUIET_SECONDS, QUIET * turns.timings.swap_cost(victim.model, model))
    return Guess(model, review_at) if now >= quiet_at else Guess(None, min(review_at, quiet_at))


def _horizon(turns: Turns, model: str) -> float:
    return max(SHORTEST_HORIZON_SECONDS, HORIZON * turns.timings.own_swap_cost(model))


def _likeliest_first(turns: Turns, wanted: list[Away], now: float) -> list[str]:
    ordered = sorted(wanted, key=lambda away: -away.chance_within(_horizon(turns, away.model), now))
    return list(dict.fromkeys(away.model for away in ordered))


def _chance_of_any(conversations: list[Away], seconds: float, now: float) -> float:
    chance_of_none = 1.0
    for away in conversations:
        chance_of_none *= 1 - away.chance_within(seconds, now)
    return 1 - chance_of_none


def _next_edge(away: Away, now: float) -> float:
    return next((away.since + edge for edge in EDGES if away.since + edge > now), inf)
