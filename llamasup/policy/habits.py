"""Tracks which conversations of one host are between two turns, and when their next requests are likely to come."""

from collections import defaultdict
from dataclasses import dataclass, field
from math import inf

from llamasup.policy.gaps import LONGEST_GAP_SECONDS, Gaps
from llamasup.policy.recent import Recent
from llamasup.policy.scripts import LOOP_SECONDS, is_a_scripts_pause
from llamasup.policy.waiting import Ticket

KEPT_CONVERSATIONS = 1000
KEPT_CLIENTS = 1000
KEPT_AWAY = 16  # for each model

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
    was_guessed_in_vain: bool = False  # its model was loaded on a guess, and had to make way before it came back

    def chance_within(self, seconds: float, now: float) -> float:
        return self.gaps.chance_within(seconds, elapsed=now - self.since)

    def is_forgotten(self, now: float) -> bool:
        return now - self.since >= LONGEST_GAP_SECONDS


@dataclass(slots=True)
class _Habit:
    after_tool_calls: Gaps = field(default_factory=lambda: Gaps(after_a_tool_call=True))
    after_answers: Gaps = field(default_factory=lambda: Gaps(after_a_tool_call=False))
    away: Away | None = None
    turns: int = 0
    went_on_at_once: bool = False  # whether its last request followed a finished answer as quickly as a script's
    returns_tool_results: bool = False  # whether its last request after a tool call ended with the result


@dataclass(slots=True)
class _FirstTurns:
    """Describes the first turns of all of one client's conversations with one model."""

    gaps: Gaps = field(default_factory=lambda: Gaps(after_a_tool_call=False))
    answered_at: float | None = None  # the latest, or a follow-up to it that came at once
    away: Away | None = None  # the latest that called no tool, until the client opens another conversation


class Habits:
    """Learns how soon each conversation sends its next request.

    A script may start a new conversation for each request, so that no conversation ever shows a gap. The first turns of
    all of a client's conversations with one model therefore share one record of gaps.
    """

    def __init__(self) -> None:
        self._habits: Recent[tuple[str, ...], _Habit] = Recent(KEPT_CONVERSATIONS)
        self._first_turns: Recent[tuple[str, str], _FirstTurns] = Recent(KEPT_CLIENTS)  # by client and model
        # This is keyed by model, and then by conversation and client.
        self._away: defaultdict[str, Recent[tuple[str, str], Away]] = defaultdict(lambda: Recent(KEPT_AWAY))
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
        if _opens_a_conversation(ticket, habit):
            if habit:
                habit.away = None
                habit.turns = 0
            return self._on_opening(ticket, swap_cost)
        away = habit.away if habit else self._take_over_a_tool_call(ticket)
        if not away:
            return False
        self._stop_expecting(away)
        habit = self._habit_of(ticket)
        habit.away = None
        gap = ticket.arrived - away.since
        habit.went_on_at_once = not away.is_on_a_tool_call and gap <= LOOP_SECONDS
        if not away.is_on_a_tool_call:
            return self._on_pause(away.model, away.gaps, gap, swap_cost, is_shared=habit.turns <= 1)
        is_in_a_loop = not _was_interrupted(habit, ticket, gap)
        habit.returns_tool_results = ticket.ends_with_a_tool_result
        away.gaps.on_gap(gap)
        return is_in_a_loop

    def on_models_at_once(self, client: str, now: float) -> None:
        """Notes that `client` has asked one model while another of its requests waits for or runs on another."""
        self._last_at_once.put(client, now)

    def runs_models_at_once(self, client: str, now: float) -> bool:
        """Tells whether `client` has lately had requests for two models at once, and so runs agents side by side."""
        return now - self._last_at_once.get(client, -inf) < SIDE_BY_SIDE_SECONDS

    def on_answer(self, ticket: Ticket, now: float, *, calls_a_tool: bool) -> None:
        habit = self._habit_of(ticket)
        habit.turns += 1
        first_turns = self._first_turns_of(ticket) if habit.turns == 1 else None
        after_answers = first_turns.gaps if first_turns else habit.after_answers
        gaps = habit.after_tool_calls if calls_a_tool else after_answers
        conversation = ticket.conversation or ticket.client
        habit.away = Away(
            ticket.model, conversation, ticket.client, ticket.interactive, now, calls_a_tool, gaps, ticket.may_swap
        )
        if first_turns:
            first_turns.answered_at = now
            first_turns.away = None if calls_a_tool else habit.away
        elif habit.went_on_at_once:  # a script may ask a follow-up before it opens its next conversation
            self._first_turns_of(ticket).answered_at = now
        if calls_a_tool:
            self._loop_gaps[ticket.model] = gaps
        self._away[ticket.model].put((conversation, ticket.client), habit.away)

    def on_wrong_guess(self, model: str) -> None:
        """Notes that `model` was loaded on a guess, and had to make way for a request before it had served any."""
        for away in self.away_from(model):
            away.was_guessed_in_vain = True

    def forget(self, model: str) -> None:
        """Stops expecting a next request from any conversation of this model."""
        self._away.pop(model, None)

    def _on_opening(self, ticket: Ticket, swap_cost: float) -> bool:
        """Records the gap between the client's last first turn and `ticket`, and tells whether it is a script's."""
        first_turns = self._first_turns_of(ticket)
        if first_turns.away:
            self._stop_expecting(first_turns.away)
            first_turns.away = None
        if first_turns.answered_at is None:
            return False
        gap = ticket.arrived - first_turns.answered_at
        return self._on_pause(ticket.model, first_turns.gaps, gap, swap_cost, is_shared=True)

    def _on_pause(self, model: str, gaps: Gaps, gap: float, swap_cost: float, *, is_shared: bool) -> bool:
        """Adds a gap after a finished answer to `gaps`, and tells whether it is a script's.

        `is_shared` says that `gaps` is the record of a client's first turns, and not of one conversation.
        """
        is_a_script = is_a_scripts_pause(gap, gaps, swap_cost, is_shared=is_shared)
        if is_a_script:
            self._loop_gaps.setdefault(model, gaps)
        gaps.on_gap(gap)
        return is_a_script

    def _stop_expecting(self, away: Away) -> None:
        if self._away[away.model].get((away.conversation, away.client)) is away:
            del self._away[away.model][away.conversation, away.client]

    def _take_over_a_tool_call(self, ticket: Ticket) -> Away | None:
        """Returns the record of the latest open tool call of the ticket's client and model, or None if there is none.

        `ticket` returns a tool's result in a conversation that is unknown. Its agent has probably rewritten its first
        messages, which renames a conversation. So the new name also gets the habits that were learnt under the old one.
        """
        own = [away for away in self.away_from(ticket.model) if away.client == ticket.client]
        away = next((away for away in reversed(own) if away.is_on_a_tool_call), None)
        earlier = self._habits.get((away.conversation, away.client)) if away else None
        if earlier:
            earlier.away = None
            habit = self._habit_of(ticket)
            habit.after_tool_calls = earlier.after_tool_calls
            habit.after_answers = earlier.after_answers
            habit.turns = earlier.turns
        return away

    def _first_turns_of(self, ticket: Ticket) -> _FirstTurns:
        return self._first_turns.touch((ticket.client, ticket.model), _FirstTurns)

    def _habit_of(self, ticket: Ticket) -> _Habit:
        return self._habits.touch(_own_key(ticket), _Habit)


def _opens_a_conversation(ticket: Ticket, habit: _Habit | None) -> bool:
    """Tells whether `ticket` starts a conversation, even if that has the name of an earlier one, whose habit is given.

    A script that is run again repeats its prompts, and so its conversations' names. But if the earlier conversation is
    out on a tool call, the ticket is taken for a sub-agent that opens with the same words. And if another model last
    answered it, the ticket goes on with it, as in a script that compares models.
    """
    if not habit:
        return not ticket.ends_with_a_tool_result
    away = habit.away
    if away and (away.is_on_a_tool_call or away.model != ticket.model):
        return False
    return ticket.is_a_first_turn


def _was_interrupted(habit: _Habit, ticket: Ticket, gap: float) -> bool:
    """Tells whether a person has stopped a tool call, and typed something.

    It is taken to be so if a request ends with something else than the result, after a pause. But some agents always
    add a message after the result, so the conversation must have returned a bare result the time before, or
    else the pause must be so long that no result was expected any more.
    """
    longest_gap = LOOP_SECONDS if habit.returns_tool_results else LONGEST_GAP_SECONDS
    return not ticket.ends_with_a_tool_result and gap > longest_gap


def _own_key(ticket: Ticket) -> tuple[str, ...]:
    """Returns the key under which the habits of the ticket's conversation are kept.

    Two clients may be given the same task, so the client is part of the key. Requests that belong to no conversation
    share one key for each client and model.
    """
    return (ticket.conversation, ticket.client) if ticket.conversation else ("", ticket.client, ticket.model)
