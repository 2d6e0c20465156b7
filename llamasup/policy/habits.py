"""Tracks which conversations of one host are between two turns, and when their next requests are likely to come."""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field

from llamasup.policy.gaps import EDGES, Gaps
from llamasup.policy.waiting import Ticket

KEPT_CONVERSATIONS = 1000
KEPT_AWAY = 16  # for each model
# A client that usually sends its next request this soon after a finished answer is a script, since a person would read
# the answer first.
LOOP_SECONDS = 3
LOOP_CHANCE = 0.5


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
    left_its_loop_at: float | None = None  # when a request in mid-loop left the queue, until the next request


class Habits:
    """Learns how soon each conversation sends its next request.

    A script may start a new conversation for each request, so that no conversation ever shows a gap. The first turns of
    all of a client's conversations with one model therefore share one record of gaps.
    """

    def __init__(self) -> None:
        self._habits: OrderedDict[tuple[str, ...], _Habit] = OrderedDict()
        self._away: defaultdict[str, dict[str, Away]] = defaultdict(dict)  # by model and conversation
        self._loop_gaps: dict[str, Gaps] = {}  # by model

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

    def on_request(self, ticket: Ticket) -> bool:
        """Records the gap since the conversation's last answer, and tells whether the request continues a loop.

        A loop is an agent's series of tool calls, or a script's series of requests. Any other request counts as a
        person's new question.
        """
        habit = self._habits.get(_own_key(ticket))
        if habit and habit.left_its_loop_at is not None:
            is_the_same_request = ticket.arrived - habit.left_its_loop_at <= LOOP_SECONDS
            habit.left_its_loop_at = None
            if not habit.away:
                return is_the_same_request
        if habit:
            away = habit.away
            habit.away = None
        else:
            away = self._take_finished_first_turn(ticket)
        if not away:
            return False
        gap = ticket.arrived - away.since
        is_in_a_loop = away.is_on_a_tool_call or (
            gap <= LOOP_SECONDS and away.gaps.chance_within(LOOP_SECONDS) >= LOOP_CHANCE
        )
        if is_in_a_loop and not away.is_on_a_tool_call:
            self._loop_gaps.setdefault(away.model, away.gaps)
        if gap >= 0:  # a request that was put back may be older than its conversation's last answer
            away.gaps.on_gap(gap)
        if self._away[away.model].get(away.conversation) is away:
            del self._away[away.model][away.conversation]
        return is_in_a_loop

    def on_left_in_a_loop(self, ticket: Ticket, now: float) -> None:
        """Notes that a request in mid-loop has left the queue without an answer.

        If the same conversation sends a request again at once, the client has retried, or a pool has chosen this target
        again. That request then counts as in mid-loop too.
        """
        self._habit(_own_key(ticket)).left_its_loop_at = now

    def on_answer(self, ticket: Ticket, now: float, *, calls_a_tool: bool) -> None:
        habit = self._habit(_own_key(ticket))
        habit.turns += 1
        shared = self._habit(_key_of_first_turns(ticket)) if habit.turns == 1 and not calls_a_tool else None
        gaps = habit.after_tool_calls if calls_a_tool else (shared or habit).after_answers
        conversation = ticket.conversation or ticket.client
        habit.away = Away(ticket.model, conversation, ticket.client, ticket.interactive, now, calls_a_tool, gaps)
        if shared:
            shared.away = habit.away
        if calls_a_tool:
            self._loop_gaps[ticket.model] = gaps
        of_the_model = self._away[ticket.model]
        of_the_model.pop(conversation, None)
        of_the_model[conversation] = habit.away
        if len(of_the_model) > KEPT_AWAY:
            del of_the_model[next(iter(of_the_model))]

    def forget(self, model: str) -> None:
        """Stops expecting a next request from any conversation of this model."""
        self._away.pop(model, None)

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
        if key not in self._habits:
            self._habits[key] = _Habit()
            if len(self._habits) > KEPT_CONVERSATIONS:
                self._habits.popitem(last=False)
        self._habits.move_to_end(key)
        return self._habits[key]


def _own_key(ticket: Ticket) -> tuple[str, ...]:
    """Returns the key under which the habits of the ticket's conversation are kept.

    Requests that belong to no conversation share one key for each client and model.
    """
    return (ticket.conversation,) if ticket.conversation else ("", ticket.client, ticket.model)


def _key_of_first_turns(ticket: Ticket) -> tuple[str, ...]:
    return ticket.client, ticket.model
