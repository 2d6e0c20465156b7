"""Whatever mix of clients shares a card, a person's wait has a bound, and no agent starves."""

import random

from hypothesis import example, given
from hypothesis import strategies as st

from llamasup.config.schema import Priority
from llamasup.policy.turns import QUESTION_SECONDS, SHORTEST_STARVATION_SECONDS, STARVATION
from tests.rig.host import Host, need

UNLOAD_SECONDS = 2
USUAL_ANSWER_SECONDS = 20  # at most
LONG_ANSWER_SECONDS = 600
LAYOUTS = (
    ("gpu/a", "gpu/b", "gpu/c", "gpu/d"),
    ("gpu/a", "gpu/b", "paint/c", "paint/d"),
    ("p/a", "q/b", "r/c", "s/d"),
)


class Mix:
    """An agent, a person and up to four other clients, drawn from a seed."""

    def __init__(self, seed, patience):
        self.dice = random.Random(seed)
        self.host = self._draw_host(patience)
        self.starves_after = max(SHORTEST_STARVATION_SECONDS, STARVATION * self.host.load_seconds)
        self.end = 3 * self.starves_after
        self.agents = []  # the tickets of each
        self.questions = []
        self.long_answers = 0
        others = [self.agent, self.script, self.sub_agents, self.chatter, self.essay, self.poller, self.poller]
        others += [self.editor, self.spiller, self.batch]
        self.clients = [self.agent, self.person, *self.dice.choices(others, k=self.dice.randint(1, 4))]
        for number, client in enumerate(self.clients):
            traits = {"client": str(number), "conversation": str(number), "linger": 60}
            client(self.dice.randint(1, 100), self.dice.choice(self.models), traits)

    def _draw_host(self, patience):
        self.models = self.dice.choice(LAYOUTS)
        needs = {model: need(mi25=self.dice.choice([13, 13, 7])) for model in self.models}
        load_seconds = self.dice.choice([5, 15])
        slots = self.dice.choice([1, 2, 4])
        max_wait = self.dice.choice([None, QUESTION_SECONDS])
        host = Host(needs, load_seconds=load_seconds, slots=slots, max_wait=max_wait, patience=patience)
        host.unload_seconds = UNLOAD_SECONDS
        host.checks_reasons = False
        return host

    def longest_wait(self, tickets):
        return max(self.host.started.get(ticket, self.end) - ticket.arrived for ticket in tickets)

    def agent(self, start, model, traits):
        gap = self.dice.uniform(0.3, 6)
        self.agents.append(self.host.agent(start, model, 9999, self._answer_seconds(), gap, **traits))

    def sub_agents(self, start, model, traits):
        for number in range(4):
            self.agent(start, model, traits | {"conversation": f"{traits['client']}.{number}"})

    def script(self, start, model, traits):
        self.agents.append(self.host.agent(start, model, 9999, self._answer_seconds(), 1, calls_tools=False, **traits))

    def chatter(self, start, model, traits):
        gap = self.dice.uniform(5, 40)
        self.host.agent(start, model, 9999, self._answer_seconds(), gap, calls_tools=False, **traits)

    def person(self, start, model, traits):
        for moment in range(start + 100, self.end - 300, 300):
            self.questions.append(self.host.request(moment, model, self._answer_seconds(), **traits))

    def essay(self, start, model, traits):
        self.host.request(start, model, LONG_ANSWER_SECONDS, can_continue=True, **traits)
        self.long_answers += 1

    def poller(self, start, model, traits):
        timeout = self.dice.choice([3, 6, 10, 30])
        for moment in range(start, self.end, timeout + self.dice.choice([1, 5, 20])):
            self.host.cancel(moment + timeout, self.host.request(moment, model, 2, **traits))

    def editor(self, start, model, traits):
        for burst in range(start, self.end, 150):
            for moment in range(burst, burst + 20, 2):
                self.host.cancel(moment + 1.9, self.host.request(moment, model, 0.7, **traits))

    def spiller(self, start, model, traits):
        for moment in range(start, self.end, 150):
            ticket = self.host.request(moment, model, self._answer_seconds(), **traits)
            for review_at in range(moment + 10, moment + 80, 10):
                self.host.reconsider(review_at, ticket)

    def batch(self, start, model, traits):
        for _ in range(30):
            self.host.request(start, model, USUAL_ANSWER_SECONDS, Priority.BACKGROUND, is_batch=True)

    def _answer_seconds(self):
        return self.dice.uniform(2, USUAL_ANSWER_SECONDS)


@given(seed=st.integers(0, 10**6), patience=st.sampled_from([1, 1800]))
@example(seed=65, patience=1800)
@example(seed=88, patience=1800)
@example(seed=730, patience=1800)
def test_people_and_agents_wait_for_at_most_one_swap_and_answer_of_each_other_client(seed, patience):
    mix = Mix(seed, patience)
    mix.host.run(until=mix.end)
    swap_and_answer = UNLOAD_SECONDS + mix.host.load_seconds + USUAL_ANSWER_SECONDS
    assert mix.longest_wait(mix.questions) < QUESTION_SECONDS + len(mix.clients) * swap_and_answer
    # Long answers step aside only for people.
    own_bound = mix.starves_after + mix.long_answers * LONG_ANSWER_SECONDS
    for turns in mix.agents:
        assert mix.longest_wait(turns) < own_bound + (len(mix.clients) + len(mix.agents)) * swap_and_answer
