"""Replays agents' turns against the real swap scheduler, on a fake clock.

Each agent has a model of its own, and one model fits. An unload takes a second, and prompts survive a swap. The
scheduler learns only what a daemon would: each request when it comes, and each answer when it ends.
"""

import argparse
import csv
import heapq
import itertools
import json
import random
import sys
import zlib
from statistics import mean

from bench.sessions import TURNS, Turn, draw_sessions, read_sessions
from llamasup.config.schema import Priority
from llamasup.config.units import parse_duration
from llamasup.policy.scripts import READING_SECONDS
from llamasup.policy.swap_state import Clearance, Grant, Load, SwapRules, Unload, Vet
from llamasup.policy.swaps import Scheduler
from llamasup.policy.turns import QUESTION_SECONDS
from llamasup.policy.waiting import Ticket

UNLOAD_SECONDS = 1
START_SPACING = 0.5
MOMENT = 0.001
SLOTS = 4
DRAWN_SESSIONS = 300
PERSON = "person"
PERSONS_ANSWER_SECONDS = 10


class Replay:
    def __init__(self, agents, load_seconds, *, max_wait=None, person_every=None, seed=0, estimates=False):
        """`person_every` is the mean of the seconds between a person's questions to one more model.

        With `estimates`, the scheduler is asked how long each request will wait, just after it has joined the queue.
        """
        self.waits = []
        self.persons_waits = []
        self.persons_turn_waits = []  # until the last request that went before the person's had started
        self.expected_and_real_waits = []
        self.loads = 0
        self.now = 0
        self._left = {str(number): list(turns) for number, turns in enumerate(agents)}
        self._load_seconds = load_seconds
        self._person_every = person_every
        self._estimates = estimates
        self._expected = {}
        self._dice = random.Random(seed)
        self._scheduler = Scheduler(SwapRules(max_wait=max_wait))
        self._events = []
        self._order = itertools.count()
        self._loading = None
        self._last_start = 0  # of a request that had not been waiting for its model's load

    def run(self):
        for number, model in enumerate(self._left):
            self._at(number * START_SPACING, self._request, model)
        self._plan_a_question()
        while any(self._left.values()):
            if not self._events or self._scheduler.wake_at < self._events[0][0]:
                self._at(self._scheduler.wake_at, self._scheduler.on_tick, self._scheduler.wake_at)
            self.now, _, step, subject = heapq.heappop(self._events)
            for action in step(subject):
                self._carry_out(action)
        return self

    def figures(self):
        swapping = self.loads * (self._load_seconds + UNLOAD_SECONDS) / self.now
        return {"mean_wait": mean(self.waits), "worst_wait": max(self.waits), "loads": self.loads, "swapping": swapping}

    def _at(self, moment, step, subject):
        heapq.heappush(self._events, (moment, next(self._order), step, subject))

    def _plan_a_question(self):
        if self._person_every:
            self._at(self.now + self._person_every * self._dice.uniform(0.5, 1.5), self._request, PERSON)

    def _turn_of(self, model):
        return Turn(PERSONS_ANSWER_SECONDS, 0, calls_a_tool=False) if model == PERSON else self._left[model][0]

    def _request(self, model):
        ticket = Ticket(model, Priority.INTERACTIVE, self.now, conversation=model, client=model)
        if self._estimates:
            self._at(self.now + MOMENT, self._ask_for_an_estimate, ticket)
        return self._scheduler.on_request(ticket, self.now)

    def _ask_for_an_estimate(self, ticket):
        if ticket in self._scheduler.waiting:
            self._expected[ticket] = self._scheduler.expected_wait(ticket, self.now)
        return []

    def _answered(self, ticket):
        turn = self._turn_of(ticket.model)
        if ticket.model == PERSON:
            self._plan_a_question()
        else:
            self._left[ticket.model].pop(0)
        if self._left.get(ticket.model):
            self._at(self.now + turn.gap_after, self._request, ticket.model)
        return self._scheduler.on_release(ticket, self.now, answered=True, calls_a_tool=turn.calls_a_tool)

    def _cleared(self, model):
        return self._scheduler.on_cleared(model, Clearance(), self.now)

    def _loaded(self, load):
        if load is not self._loading:  # it was called off
            return []
        return self._scheduler.on_loaded(load.model, SLOTS, self.now)

    def _unloaded(self, model):
        return self._scheduler.on_unloaded(model, self.now)

    def _carry_out(self, action):
        match action:
            case Grant(ticket):
                self._on_grant(ticket)
                self._at(self.now + self._turn_of(ticket.model).seconds, self._answered, ticket)
            case Vet(model):
                self._at(self.now, self._cleared, model)
            case Load():
                self.loads += 1
                self._loading = action
                self._at(self.now + self._load_seconds, self._loaded, action)
            case Unload(model, _):
                self._loading = None
                self._at(self.now + UNLOAD_SECONDS, self._unloaded, model)

    def _on_grant(self, ticket):
        expected = self._expected.pop(ticket, None)
        if expected is not None:
            self.expected_and_real_waits.append((expected, self.now - ticket.arrived))
        if ticket.model == PERSON:
            self.persons_waits.append(self.now - ticket.arrived)
            self.persons_turn_waits.append(max(self._last_start - ticket.arrived, 0))
            return
        self.waits.append(self.now - ticket.arrived)
        if ticket.arrived == self.now:
            self._last_start = self.now


def replay(sessions, agents, load, runs, **options):
    """Returns the mean of each figure over the runs. With a person it adds their waits, over all runs."""
    replays = [Replay(random.Random(n).sample(sessions, agents), load, seed=n, **options).run() for n in range(runs)]
    figures = [each.figures() for each in replays]
    result = {name: mean(each[name] for each in figures) for name in figures[0]}
    persons_waits = [wait for each in replays for wait in each.persons_waits]
    if persons_waits:
        result["person_mean_wait"] = mean(persons_waits)
        result["person_worst_wait"] = max(persons_waits)
        result["person_worst_turn_wait"] = max(wait for each in replays for wait in each.persons_turn_waits)
    pairs = [pair for each in replays for pair in each.expected_and_real_waits]
    if pairs:
        result["mean_expected_wait"] = mean(expected for expected, _ in pairs)
        result["mean_real_wait"] = mean(real for _, real in pairs)
        result["within_a_factor_of_two"] = mean(real / 2 <= expected <= 2 * real for expected, real in pairs)
    return {name: round(value, 2) for name, value in result.items()}


def _count(text):
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError("must be a whole number above 0")
    return int(text)


def _seconds(text):
    """Reads a number of seconds, or a duration such as `2m`."""
    try:
        return parse_duration(f"{text}s" if text[-1:].isdigit() else text)
    except ValueError:
        raise argparse.ArgumentTypeError("must be seconds, or a duration such as 30s or 2m") from None


def _load_seconds(text):
    if not _seconds(text):
        raise argparse.ArgumentTypeError("must be more than 0")
    return _seconds(text)


def _max_wait(text):
    return None if text.lower() == "auto" else _seconds(text)


def _seconds_between_questions(text):
    least = 2 * READING_SECONDS  # since a gap is drawn from half of the given seconds on
    if _seconds(text) <= least:
        raise argparse.ArgumentTypeError(f"must be over {least} s, since a quicker caller may count as a script")
    return _seconds(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", metavar="FILE", help="default: sessions drawn from the published figures")
    parser.add_argument("--agents", type=_count, default=3)
    parser.add_argument("--load", type=_load_seconds, default=15, metavar="SECONDS")
    parser.add_argument("--runs", type=_count, default=100)
    parser.add_argument("--max-wait", type=_max_wait, metavar="SECONDS", help="default: auto")
    parser.add_argument(
        "--person-every", type=_seconds_between_questions, metavar="SECONDS", help="adds a person's questions"
    )
    parser.add_argument("--estimates", action="store_true", help="compares expected waits with the real ones")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args()
    try:
        sessions = read_sessions(given.trace) if given.trace is not None else draw_sessions(DRAWN_SESSIONS)
    except (OSError, EOFError, ValueError, csv.Error, zlib.error) as error:
        sys.exit(f"cannot read {given.trace} as a trace: {error}. docs/benchmarks.md has the format.")
    if len(sessions) < given.agents:
        sys.exit(f"only {len(sessions)} sessions have over {TURNS} rows of agent 0, and {given.agents} are needed")
    options = {"max_wait": given.max_wait, "person_every": given.person_every, "estimates": given.estimates}
    result = replay(sessions, given.agents, given.load, given.runs, **options)
    if given.json:
        print(json.dumps(result))
        return
    print(f"A turn waits {result['mean_wait']} s on average, and the worst of a run {result['worst_wait']} s.")
    print(f"A run has {result['loads']} loads, which take {result['swapping']:.0%} of its time.")
    if "person_mean_wait" in result:
        print(
            f"The person waits {result['person_mean_wait']} s on average, and {result['person_worst_wait']} s at worst."
        )
        bound = QUESTION_SECONDS if given.max_wait is None else given.max_wait
        print(f"Turns went on for at most {result['person_worst_turn_wait']} s after a question, of {bound:g}.")
    if "mean_expected_wait" in result:
        print(
            f"A request that queues is told {result['mean_expected_wait']} s, and waits {result['mean_real_wait']} s."
        )
        print(f"{result['within_a_factor_of_two']:.0%} of these estimates are right within a factor of two.")


if __name__ == "__main__":
    main()
