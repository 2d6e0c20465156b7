"""Tracks which conversations of one host are between two turns, and when their next requests are likely to come."""

from collections import defaultdict
from dataclasses import dataclass, field
from math import inf

from llamasup.policy.gaps import EDGES, Gaps
from llamasup.policy.recent import Recent
from llamasup.policy.waiting import Ticket

KEPT_CONVERSATIONS = 1000
KEPT_CLIENTS = 1000
KEPT_AWAY = 16  # for each model
# A client that usually sends its next request this soon after a finished answer is a script, since a person would read
# the answer first.
LOOP_SECONDS = 3
LOOP_CHANCE = 0.5
# A client with somewhat longer pauses is a script if its latest ones are all alike, since a person's are not.
STEADY_LOOP_SECONDS = 10
STEADY_GAPS = 5
STEADY_SPREAD = 1.1  # the longest of these gaps, as a multiple of the shortest
STEADY_SHARE_OF_A_SWAP = 0.5  # a script with longer pauses would lose the card in each of them anyway

SIDE_BY_SIDE_SECONDS = 1800  # how long a client still counts as running agents side by side


@dataclass(slots=True)
class Away:
    """Describes a conversation between an answer and its next request."""

    model: str
    conversation: str
    client: str
    is_interactive: bool
    since: float
    is_on_a_tool_call: bool
    gaps: Gaps
    may_swap: bool = True  # if not, no guess may swap models on its behalf either

    def chance_within(self, seconds: float, now: float) -> float:
        return self.gaps.chance_within(seconds, elapsed=now - self.since)

    def is_forgotten(self, now: float) -> bool:
        return now - self.since >= EDGES[-1]


@dataclass(slots=True)
class _Habit:
    after_tool_calls: Gaps = field(default_factory=lambda: Gaps(after_a_tool_call=True))
    after_answers: Gaps = field(default_factory=lambda: Gaps(after_a_tool_call=False))
    away: Away | None = None
    turns: int = 0
    returns_tool_results: bool = False  # whether its last request after a tool call ended with the result


class Habits:
    """Learns how soon each conversation sends its next request.

    A script may start a new conversation for each request, so that no conversation ever shows a gap. The first turns of
    all of a client's conversations with one model therefore share one record of gaps.
    """

    def __init__(self) -> None:
        self._habits: Recent[tuple[str, ...], _Habit] = Recent(KEPT_CONVERSATIONS)
        # This is keyed by model, and then by conversation.
        self._away: defaultdict[str, Recent[str, Away]] = defaultdict(lambda: Recent(KEPT_AWAY))
        self._loop_gaps: dict[str, Gaps] = {}  # by model
        self._last_at_once: Recent[str, float] = Recent(KEPT_CLIENTS)  # by client

    def loop_gaps_of(self, model: str) -> Gaps | None:
        """Returns the gaps after tool calls in the conversation that last got a tool call from `model`.

        If `model` has called no tool, these are the gaps of the first script that used it, or None.
        """
        return self._loop_gaps.get(model)

    def away_from(self, model: str) -> list[Away]:
        return list(self._away[model].values()) if model in self._away else []

    def on_tool_calls(self) -> list[Away]:
        """Returns the interactive conversations that are waiting for the result of a tool call."""
        everyone = (away for of_a_model in self._away.values() for away in of_a_model.values())
        return [away for away in everyone if away.is_on_a_tool_call and away.is_interactive]

    def on_request(self, ticket: Ticket, swap_cost: float) -> bool:
        """Records the gap since the conversation's last answer, and tells whether that answer left it in a loop.

        A loop is an agent's series of tool calls, or a script's series of requests. `swap_cost` is the seconds that a
        swap of the ticket's model takes.
        """
        habit = self._habits.get(_own_key(ticket))
        if habit:
            away = habit.away
            habit.away = None
        elif ticket.ends_with_a_tool_result:
            away = self._take_over_a_tool_call(ticket)
        else:
            away = self._take_finished_first_turn(ticket)
        if not away:
            return False
        gap = ticket.arrived - away.since
        if away.is_on_a_tool_call:
            is_in_a_loop = not (habit and _was_interrupted(habit, ticket, gap))
            self._habit(_own_key(ticket)).returns_tool_results = ticket.ends_with_a_tool_result
        else:
            is_in_a_loop = _is_a_scripts_pause(gap, away.gaps, swap_cost)
        if is_in_a_loop and not away.is_on_a_tool_call:
            self._loop_gaps.setdefault(away.model, away.gaps)
        if gap >= 0:  # a request that was put back may be older than its conversation's last answer
            away.gaps.on_gap(gap)
        if self._away[away.model].get(away.conversation) is away:
            del self._away[away.model][away.conversation]
        return is_in_a_loop

    def on_models_at_once(self, client: str, now: float) -> None:
        """Notes that `client` has asked one model while another of its requests waits for or runs on another."""
        self._last_at_once.put(client, now)

    def runs_models_at_once(self, client: str, now: float) -> bool:
        """Tells whether `client` has lately had requests for two models at once, and so runs agents side by side."""
        return now - self._last_at_once.get(client, -inf) < SIDE_BY_SIDE_SECONDS

    def on_answer(self, ticket: Ticket, now: float, *, calls_a_tool: bool) -> None:
        habit = self._habit(_own_key(ticket))
        habit.turns += 1
        shared = self._habit(_key_of_first_turns(ticket)) if habit.turns == 1 and not calls_a_tool else None
        gaps = habit.after_tool_calls if calls_a_tool else (shared or habit).after_answers
        conversation = ticket.conversation or ticket.client
        habit.away = Away(
            ticket.model, conversation, ticket.client, ticket.interactive, now, calls_a_tool, gaps, ticket.may_swap
        )
        if shared:
            shared.away = habit.away
        if calls_a_tool:
            self._loop_gaps[ticket.model] = gaps
        self._away[ticket.model].put(conversation, habit.away)

    def forget(self, model: str) -> None:
        """Stops expecting a next request from any conversation of this model."""
        self._away.pop(model, None)

    def _take_over_a_tool_call(self, ticket: Ticket) -> Away | None:
        """Returns the record of the latest open tool call of the ticket's client and model, or None if there is none.

        `ticket` returns a tool's result in a conversation that is unknown. Its agent has probably rewritten its first
        messages, which renames a conversation. So the new name also gets the habits that were learnt under the old one.
        """
        own = [away for away in self.away_from(ticket.model) if away.client == ticket.client]
        away = next((away for away in reversed(own) if away.is_on_a_tool_call), None)
        earlier = self._habits.get((away.conversation,)) if away else None
        if earlier:
            earlier.away = None
            habit = self._habit(_own_key(ticket))
            habit.after_tool_calls = earlier.after_tool_calls
            habit.after_answers = earlier.after_answers
            habit.turns = earlier.turns
        return away

    def _take_finished_first_turn(self, ticket: Ticket) -> Away | None:
        """Removes and returns the record of the client's last first turn with this model that called no tool.

        `ticket` starts a new conversation, and is treated as the next request after that turn. The result is None if
        there is no such record.
        """
        shared = self._habits.get(_key_of_first_turns(ticket))
        if not shared:
            return None
        away = shared.away
        shared.away = None
        return away

    def _habit(self, key: tuple[str, ...]) -> _Habit:
        habit = self._habits.get(key) or _Habit()
        self._habits.put(key, habit)
        return habit


def _is_a_scripts_pause(gap: float, earlier: Gaps, swap_cost: float) -> bool:
    """Tells whether a request that comes `gap` seconds after a finished answer is a script's, and not a person's."""
    if gap <= LOOP_SECONDS and earlier.chance_within(LOOP_SECONDS) >= LOOP_CHANCE:
        return True
    gaps = [gap, *earlier.latest(STEADY_GAPS - 1)]
    longest = min(STEADY_SPREAD * min(gaps), STEADY_SHARE_OF_A_SWAP * swap_cost, STEADY_LOOP_SECONDS)
    return len(gaps) == STEADY_GAPS and max(gaps) <= longest


def _was_interrupted(habit: _Habit, ticket: Ticket, gap: float) -> bool:
    """Tells whether a person has stopped a tool call, and typed something.

    It is taken to be so if a request ends with something else than the result, after a pause. But some agents always
    add a message after the result, so the conversation must have returned a bare result the time before, or
    else the pause must be so long that no result was expected any more.
    """
    longest_gap = LOOP_SECONDS if habit.returns_tool_results else EDGES[-1]
    return not ticket.ends_with_a_tool_result and gap > longest_gap


def _own_key(ticket: Ticket) -> tuple[str, ...]:
    """Returns the key under which the habits of the ticket's conversation are kept.

    Requests that belong to no conversation share one key for each client and model.
    """
    return (ticket.conversation,) if ticket.conversation else ("", ticket.client, ticket.model)


def _key_of_first_turns(ticket: Ticket) -> tuple[str, ...]:
    return ticket.client, ticket.model
