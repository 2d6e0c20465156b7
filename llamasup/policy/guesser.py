"""Plans the load of a model that nobody has asked for yet, by rule 9 of swaps.py.

guesses.py says which model is likeliest to be wanted. This module checks that loading it would delay no request.
"""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from llamasup.config.schema import Priority
from llamasup.policy.board import Board
from llamasup.policy.guesses import Guess, guess_for
from llamasup.policy.planner import Swap, eviction_order
from llamasup.policy.swap_state import Phase, Resident, Server
from llamasup.policy.waiting import Ticket


class PlannedGuess(NamedTuple):
    model: str
    victims: Sequence[Resident]


class Guesser(Board):
    def _plan_a_guess(self, server: Server, swaps: Sequence[Swap], now: float) -> PlannedGuess | None:
        """Returns the model that an idle server should load next and the models to evict for it, or None."""
        if not server.may_guess or server.is_held or server.closed:
            return None
        if not (server.comes_back or server.rules.idle_load or self.turns.habits.on_tool_calls()):
            return None

        def is_ours(model: str) -> bool:
            seat = self.seat_of(model)
            return seat.server is server and seat.is_counted

        own = [resident for resident in self.residents.values() if is_ours(resident.model)]
        if any(each.leases or each.phase is not Phase.LOADED for each in own) or self.waiting.count(is_ours):
            return None

        def may_be_guessed(model: str) -> bool:
            return is_ours(model) and self._is_in_service(model)

        server.comes_back = [each for each in server.comes_back if may_be_guessed(each) and self._needs_no_victim(each)]
        idle_load = server.rules.idle_load
        if idle_load and not self._is_in_service(idle_load):
            idle_load = None

        def guess_against(victim: Resident | None) -> str | None:
            guess = Guess(server.comes_back[0], inf) if server.comes_back else None
            guess = guess or guess_for(self.turns, may_be_guessed, self.residents, victim, idle_load, now)
            self._reached(guess.review_at, now)
            return guess.model

        is_full = len(own) >= server.rules.models_max
        model = guess_against(min(own, key=eviction_order) if is_full else None)
        if not model:
            return None
        victims = self._victims_of_a_guess(model, swaps, now)
        if victims is None:
            return None
        # A lack of memory may call for different victims than `models_max` does. So the guess is checked again, against
        # the victim that would be evicted last.
        if victims and guess_against(max(victims, key=eviction_order)) != model:
            return None
        return PlannedGuess(model, victims)

    def _needs_no_victim(self, model: str) -> bool:
        return model not in self.residents and self._victims_for(Ticket(model, Priority.INTERACTIVE, 0), [], 0) == []

    def _victims_of_a_guess(self, model: str, swaps: Sequence[Swap], now: float) -> Sequence[Resident] | None:
        """Returns the models that loading `model` on a guess would evict, or None if the load could delay a request."""
        if model in self.failures:
            return None
        if any(self._cannot_load_together(swap.rival.model, model) for swap in swaps):
            return None
        swap = self._swap_for(Ticket(model, Priority.INTERACTIVE, now), swaps, now)
        for victim in swap.victims or ():
            if victim.leases or self.waiting.heads(victim.model) or not self._cannot_load_together(victim.model, model):
                return None
            # Another server's `idle_load` model is not evicted, or two servers on one card would evict each other's
            # models for ever.
            if victim.model == self.rules_of(victim.model).idle_load and not self._share_places(victim.model, model):
                return None
        return None if swap.changing else swap.victims
