"""Plans the load of a model that nobody has asked for yet, by rule 9 of swaps.py.

guesses.py says which model is likeliest to be wanted. This module checks that loading it would delay no request.
"""

from collections.abc import Sequence
from typing import NamedTuple

from llamasup.config.schema import Priority
from llamasup.policy.board import Board
from llamasup.policy.guesses import guess_for
from llamasup.policy.planner import Swap, eviction_order
from llamasup.policy.swap_state import Phase, Resident, Server
from llamasup.policy.waiting import Ticket


class PlannedGuess(NamedTuple):
    model: str
    victims: Sequence[Resident]


class Guesser(Board):
    def _plan_a_guess(self, server: Server, swaps: Sequence[Swap], now: float) -> PlannedGuess | None:
        """Returns the model that an idle server should load unasked, with the models to evict for it.

        The result is None if the server is not idle, or should load nothing. After a loan of the GPU, the models that
        were loaded before the loan come first.
        """
        if server.closed or not (server.comes_back or server.rules.idle_load or self.turns.habits.on_tool_calls()):
            return None

        def is_ours(model: str) -> bool:
            seat = self.seat_of(model)
            return seat.server is server and seat.is_counted

        own = [resident for resident in self.residents.values() if is_ours(resident.model)]
        is_busy = any(each.leases or each.phase is not Phase.LOADED for each in own)
        if is_busy or any(is_ours(head.model) for head in self._heads_within_hours()):
            return None
        server.comes_back = [each for each in server.comes_back if is_ours(each) and self._may_return_from_a_loan(each)]
        if server.comes_back:
            return self._plan_for(server.comes_back[0], swaps, now)
        if not server.may_guess or server.is_held:
            return None

        def is_allowed(model: str) -> bool:
            seat = self.seat_of(model)
            is_room_freed = any(map(seat.shares_a_server_or_card_with, self._freed_by_hand.values()))
            return self._is_in_service(model) and not is_room_freed

        def may_be_guessed(model: str) -> bool:
            return is_ours(model) and is_allowed(model)

        idle_load = server.rules.idle_load
        if idle_load and not is_allowed(idle_load):
            idle_load = None

        def guess_against(victim: Resident | None) -> str | None:
            guess = guess_for(self.turns, may_be_guessed, self.residents, victim, idle_load, now)
            self._reached(guess.review_at, now)
            return guess.model

        is_full = len(own) >= server.rules.models_max
        model = guess_against(min(own, key=eviction_order) if is_full else None)
        plan = self._plan_for(model, swaps, now) if model else None
        # A lack of memory may call for different victims than `models_max` does. So the guess is checked again, against
        # each of them.
        if plan and any(guess_against(victim) != model for victim in plan.victims):
            return None
        return plan

    def _may_return_from_a_loan(self, model: str) -> bool:
        """Tells whether `model`, which was unloaded for a loan of the GPU, should still be loaded again.

        It should not if it is resident already, if an admin has unloaded it or taken it out for maintenance, if its
        last load failed, or if loading it would evict another model.
        """
        if model in self.residents or model in self._sent_away or not self._is_in_service(model):
            return False
        needs_no_victim = self._victims_for(Ticket(model, Priority.INTERACTIVE, 0), [], 0) == []
        return needs_no_victim and not self._has_failed_to_load(model)

    def _has_failed_to_load(self, model: str) -> bool:
        return model in self.failures and not self.failures[model].had_loaded

    def _plan_for(self, model: str, swaps: Sequence[Swap], now: float) -> PlannedGuess | None:
        """Returns the plan for loading `model` on a guess, or None if the load could delay a request or fail again."""
        if self._has_failed_to_load(model) or not self._may_be_loaded(model, now):
            return None
        if any(self._cannot_load_together(swap.rival.model, model) for swap in swaps):
            return None
        spared = [each for each in self.residents.values() if not self._may_go_for_a_guess(each, model, now)]
        earlier = [*swaps, *self._retries_to_come(swaps)]
        swap = self._swap_for(Ticket(model, Priority.INTERACTIVE, now), earlier, now, spared)
        return None if swap.changing or swap.victims is None else PlannedGuess(model, swap.victims)

    def _may_go_for_a_guess(self, resident: Resident, model: str, now: float) -> bool:
        if resident.leases or self._heads_within_hours(resident.model):
            return False
        if resident.awaited_retry and not self._reached(resident.awaited_retry.until, now):
            return False
        if self._share_places(resident.model, model):
            return True
        # Two servers on one card would otherwise evict each other's `idle_load` models for ever.
        is_an_idle_load = resident.model == self.rules_of(resident.model).idle_load
        return self._cannot_load_together(resident.model, model) and not is_an_idle_load

    def _retries_to_come(self, swaps: Sequence[Swap]) -> list[Swap]:
        """Returns a placeholder plan for each kept model that has failed and will be tried again.

        These plans reserve the memory of those models. A model that was loaded into that memory on a guess would only
        be evicted at the next try.
        """
        planned = {swap.rival.model for swap in swaps}
        failed = self._returns.keys() & self.failures.keys()
        absent = failed - planned - self.residents.keys() - self._denials.keys() - self._sent_away.keys()
        return [Swap(self._returns[model], victims=[]) for model in sorted(absent) if self._is_in_service(model)]
