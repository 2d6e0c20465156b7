"""Remembers the requests that left a queue unanswered, so that one that comes back keeps the time it has waited.

A client with a timeout gives up and sends its request again, and a pool takes a request out while it chooses a target
again. If the wait began anew each time, a client whose timeout is shorter than a turn would never be served.
"""

from typing import NamedTuple

from llamasup.policy.recent import Recent
from llamasup.policy.scripts import LOOP_SECONDS
from llamasup.policy.waiting import Ticket

KEPT = 1000
RETRY_SECONDS = 60  # this covers the backoff of the usual clients
# A client that leaves sooner has not timed out. An editor, for one, calls off a completion at the next keystroke.
SHORTEST_TIMEOUT_SECONDS = 5


class Retry(NamedTuple):
    """Says what a request takes over from its earlier try."""

    waits_since: float  # when it would have arrived, had it waited all that time without a break
    is_in_a_loop: bool
    was_passed: bool  # an agent has gone before it


class Departure(NamedTuple):
    at: float
    arrived: float
    waited_since: float
    was_in_a_loop: bool
    was_passed: bool
    is_for_its_pool: bool  # its pool is choosing a target again; otherwise its client has left

    def after_a_load_from(self, load_began: float) -> "Departure":
        """Returns what is left of this departure if the request's model has been loading since `load_began`.

        The earlier wait has bought that load, and is used up.
        """
        return self._replace(waited_since=max(self.waited_since, load_began), was_passed=False)


class Retries:
    def __init__(self) -> None:
        self._departures: Recent[tuple[str, str], Departure] = Recent(KEPT)
        self._has_missed_a_load: Recent[tuple[str, str], bool] = Recent(KEPT)

    def on_left(self, ticket: Ticket, departure: Departure, load_began: float | None = None) -> None:
        """Remembers a departure. `load_began` is given if the client gave up while its model was loading.

        The first such load costs the client nothing, since its next try may then have a whole timeout for the load. The
        second uses up its wait. Otherwise clients that give up in every load would keep everyone else from the card.
        """
        key = _key_of(ticket)
        if load_began is not None:
            if self._has_missed_a_load.pop(key, False):
                departure = departure.after_a_load_from(load_began)
            else:
                self._has_missed_a_load.put(key, True)
        self._departures.put(key, departure)

    def take(self, ticket: Ticket) -> Retry | None:
        """Returns what `ticket` takes over from a request of its conversation that left lately, or None.

        The same request takes over everything. A new one takes over the wait only if the earlier one may have timed
        out, and being in mid-loop only if it comes at once. Later, a person may have typed something new.
        """
        key = _key_of(ticket)
        departure = self._departures.pop(key, None)
        if not departure:
            self._has_missed_a_load.pop(key, None)  # its last try was served, so it starts afresh
            return None
        if ticket.arrived == departure.arrived:
            return Retry(departure.waited_since, departure.was_in_a_loop, departure.was_passed)
        away_seconds = max(ticket.arrived - departure.at, 0)
        if away_seconds > RETRY_SECONDS:
            return None
        is_in_a_loop = departure.was_in_a_loop and away_seconds <= LOOP_SECONDS
        # A request that its pool sent elsewhere has been served there.
        if departure.is_for_its_pool or not may_be_a_timeout(departure.arrived, departure.at):
            return Retry(ticket.arrived, is_in_a_loop, was_passed=False)
        waited_seconds = departure.at - departure.waited_since
        return Retry(ticket.arrived - waited_seconds, is_in_a_loop, departure.was_passed)


def may_be_a_timeout(arrived: float, waited_until: float) -> bool:
    return waited_until - arrived >= SHORTEST_TIMEOUT_SECONDS


def _key_of(ticket: Ticket) -> tuple[str, str]:
    return ticket.model, ticket.conversation or ticket.client
