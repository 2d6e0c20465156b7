"""Admission by tokens, on a fake clock, with a real agent's sizes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llamasup.config.schema import Priority
from llamasup.policy.demand import MAX_OVERFLOWS, AnswerLengths, Basis, Demand
from llamasup.policy.shared_cache import CacheSize, SharedCache
from llamasup.policy.swap_state import Count, PutBack, WatchSlots
from llamasup.policy.turns import QUESTION_SECONDS
from llamasup.policy.waiting import Ticket
from tests.rig.world import World

CONTEXT = 32_768
BYTES_PER_TOKEN = 4
AGENTS_LIMIT = 32_000
NOTICE_SECONDS = 1.0  # how long llama.cpp works on for a client that has left


class CacheWorld(World):
    """Knows what each request really takes, and checks that llama.cpp's cache never overflows."""

    def __init__(self, **options):
        super().__init__(shared_cache=CacheSize(CONTEXT, CONTEXT), **options)
        self.real = {}  # by demand: the tokens of its prompt and of its answer
        self.abandoned = {}  # by ticket: until when it still runs
        self.counted = []
        self.most_at_once = 0

    def ask(self, moment, prompt, answer=300, seconds=10.0, limit=AGENTS_LIMIT, **traits):
        demand = Demand(prompt * BYTES_PER_TOKEN, limit)
        self.real[demand] = prompt, answer
        return self.request(moment, "coder", seconds, demand=demand, **traits)

    def batch_line(self, moment, prompt, **options):
        return self.ask(moment, prompt, priority=Priority.BACKGROUND, is_batch=True, **options)

    def keep_full(self, agents):
        """Starts agents that ask without end, and of which only two fit the cache. Returns their tickets."""
        tickets = []

        def ask(moment, name):
            turn = self.ask(moment, 12_000, seconds=5, client=name, conversation=name, ends_with_a_tool_result=True)
            self.when_answered[turn] = lambda: ask(self.now + 1, name)
            tickets.append(turn)

        self.checks_reasons = False
        for number in range(agents):
            ask(number * 0.7, str(number))
        return tickets

    def _leave(self, ticket, outcome):
        if ticket in self.running and outcome != "answered":
            self.abandoned[ticket] = self.now + NOTICE_SECONDS
        return super()._leave(ticket, outcome)

    def _carry_out(self, action):
        match action:
            case Count(ticket):
                self.counted.append(ticket)
                tokens = self.real[ticket.demand][0]
                self.at(self.now + 0.05, lambda: self.scheduler.on_counted(ticket, tokens, self.now, is_exact=True))
            case WatchSlots():
                self.at(self.now + NOTICE_SECONDS, self._look_at_slots)
            case PutBack(ticket):
                assert ticket in self.running
        super()._carry_out(action)

    def _still_abandoned(self):
        return [ticket for ticket, until in self.abandoned.items() if self.now < until]

    def _look_at_slots(self):
        if "coder" not in self.scheduler.residents:
            return []
        return self.scheduler.on_slots_seen("coder", len(self._still_abandoned()), self.now)

    def _check(self):
        super()._check()
        at_work = [*self.running, *self._still_abandoned()][: self.slots]
        sizes = [self.real[ticket.demand] for ticket in at_work]
        assert sum(prompt + answer for prompt, answer in sizes if prompt <= CONTEXT) <= CONTEXT
        self.most_at_once = max(self.most_at_once, len(self.running))


@given(st.randoms(use_true_random=False))
def test_agents_and_a_batch_never_overflow_the_cache_and_all_end_in_order(draw):
    world = CacheWorld()

    def sizes():
        prompt = round(CONTEXT * draw.uniform(0.01, 0.7))
        return {"prompt": prompt, "answer": draw.randint(10, 2000), "seconds": draw.uniform(1, 40)}

    agents = [world.ask(draw.uniform(0, 200), **sizes()) for _ in range(40)]
    for _ in range(10):
        world.batch_line(draw.uniform(0, 200), **sizes())
    for ticket in draw.sample(agents, 5):
        world.cancel(ticket.arrived + draw.uniform(0, 60), ticket)
    world.run()
    assert not world.work
    # Requests that arrive at the very same moment may start in either order.
    by_arrival = sorted((ticket.arrived, world.started[ticket]) for ticket in agents if ticket in world.started)
    starts = [started for _, started in by_arrival]
    assert starts == sorted(starts)
    assert len(world.counted) == len({ticket.demand for ticket in world.counted}), "a prompt was counted twice"
    assert world.scheduler.residents["coder"].cache.reserved_tokens == 0


def test_small_requests_run_side_by_side_and_are_never_counted_whatever_limit_they_ask_for():
    world = CacheWorld()
    for _ in range(12):
        world.ask(0, prompt=1000)
    world.run()
    assert (world.most_at_once, world.counted) == (4, [])


def test_a_request_that_runs_alone_is_never_counted():
    world = CacheWorld()
    for turn in range(3):
        world.ask(turn * 20, prompt=30_000)
    assert world.run().counted == []


def test_two_prompts_that_only_look_too_large_run_together_once_counted():
    world = CacheWorld()
    pair = [world.ask(0, prompt=14_000) for _ in range(2)]
    world.run()
    assert set(world.counted) == set(pair)
    assert world.most_at_once == 2


def test_a_large_request_is_not_starved_by_a_stream_of_small_ones():
    world = CacheWorld()
    for moment in range(0, 600, 4):
        world.ask(moment, prompt=2000)
    large = world.ask(50, prompt=29_000)
    assert world.run().waited(large) < 11


def test_the_reason_gives_the_figures():
    world = CacheWorld()
    world.ask(0, prompt=20_000)
    first = world.ask(1, prompt=15_000, limit=500)
    behind = world.ask(1.5, prompt=100)
    world.run(until=5)
    figures = "15500 tokens (15000 of prompt, 500 kept for the answer), and 22048 of the 32768 that the slots of coder"
    assert world.scheduler.why(first, 5).text == f"it needs {figures} share are taken"
    assert world.scheduler.why(behind, 5).text == f"a request ahead of it needs {figures} share are taken"
    assert world.scheduler.why(behind, 5).code == "cache_full"


def test_a_request_that_needs_no_slot_passes_one_that_waits_for_room():
    world = CacheWorld()
    world.ask(0, prompt=20_000)
    world.ask(1, prompt=20_000)
    world.real[None] = 0, 0
    counting = world.request(3, "coder", needs_slot=False)
    assert world.run().waited(counting) == 0


@pytest.mark.parametrize("makes_way", [False, True], ids=["gpu", "cpu"])
def test_only_as_many_batch_lines_give_way_as_are_in_the_way(makes_way):
    world = CacheWorld(makes_way=makes_way)
    lines = [world.batch_line(moment, prompt=8000, seconds=3600) for moment in range(3)]
    person = world.ask(10, prompt=9000)
    world.run()
    assert world.waited(person) == pytest.approx(NOTICE_SECONDS, abs=0.1)
    assert [world.outcomes[line] for line in lines] == ["answered", "answered", "put back"]


def test_no_batch_line_is_put_back_for_a_request_that_would_still_not_fit():
    world = CacheWorld()
    line = world.batch_line(0, prompt=1000, seconds=15)
    world.ask(3, prompt=20_000, seconds=30)
    world.ask(4, prompt=20_000)
    assert world.run().outcomes[line] == "answered"


@pytest.mark.parametrize("has_a_large_waiter", [False, True])
def test_a_batch_line_gives_way_to_a_stream_that_outgrows_its_room(has_a_large_waiter):
    world = CacheWorld()
    if has_a_large_waiter:
        world.ask(10, prompt=25_000)
    line = world.batch_line(0, prompt=12_000, seconds=100)
    stream = world.ask(3, prompt=14_000, seconds=100)
    world.at(20, lambda: world.scheduler.on_written(stream, 3000, 20))
    world.at(30, lambda: world.scheduler.on_written(stream, 4000, 30))
    world.run()
    assert (world.outcomes[line], world.ended[line]) == ("put back", 30)


@pytest.mark.parametrize("prompt", [5000, 25_000])
def test_a_starving_batch_line_is_not_put_back_for_the_agents_that_keep_the_cache_full(prompt):
    world = CacheWorld(patience=300)
    turns = world.keep_full(agents=6)
    line = world.batch_line(20, prompt, seconds=20)
    world.run(until=400)
    assert world.outcomes[line] == "answered"
    assert world.waited(line) >= 300
    assert max(world.started.get(turn, world.now) - turn.arrived for turn in turns) < 20 + 4 * 5


def test_a_starving_batch_line_is_put_back_for_a_question_that_waits_behind_an_agent():
    world = CacheWorld(patience=300)
    world.keep_full(agents=3)
    line = world.batch_line(20, 25_000, seconds=3600)
    question = world.ask(400, prompt=100, client="person")
    world.run(until=450)
    assert (world.outcomes[line], world.ended[line]) == ("put back", 400)
    assert world.waited(question) < NOTICE_SECONDS + 5 + 1


def test_a_starving_batch_line_does_not_hold_up_a_question_for_another_model():
    world = CacheWorld(patience=300)
    world.keep_full(agents=6)
    world.batch_line(20, 25_000, seconds=3600)
    world.real[None] = 0, 0
    question = world.request(400, "chat", client="person")
    assert world.run(until=450).waited(question) < QUESTION_SECONDS + 5 + world.load_seconds + 1


def test_a_starving_batch_line_gives_way_to_a_stream_that_outgrows_its_room():
    world = CacheWorld(patience=300)
    world.keep_full(agents=6)
    line = world.batch_line(20, 12_000, seconds=3600)
    world.run(until=350)
    (stream,) = world.running - {line}
    world.at(350, lambda: world.scheduler.on_written(stream, 8000, 350))
    assert world.run(until=350).outcomes[line] == "put back"


def test_a_prompt_that_llama_cpp_will_refuse_does_not_wait_for_the_cache_to_empty():
    world = CacheWorld()
    world.ask(0, prompt=20_000, seconds=300)
    too_long = world.ask(5, prompt=40_000, seconds=0.1)
    assert world.run().waited(too_long) < 0.1


def charge(answers=(), **demand):
    lengths = AnswerLengths()
    cache = SharedCache(CacheSize(4 * CONTEXT, CONTEXT), lengths)
    for tokens in answers:
        cache.on_answered(Ticket("coder", Priority.INTERACTIVE, 0, demand=Demand(10, AGENTS_LIMIT)), tokens)
    return cache.tokens_for(Demand(1000, basis=Basis.EXACT, **demand))


def test_room_for_an_answer_follows_the_limit_the_recent_answers_and_overflows():
    assert charge(answer_limit=0) == 1000
    assert charge(answer_limit=700) == 1700
    assert charge(answer_limit=700, sequences=3) == 3100
    assert charge(answer_limit=None) == charge(answer_limit=AGENTS_LIMIT) == 3048
    assert charge([9000, 9000], answer_limit=None) == 3048, "two long answers are outliers"
    assert charge([9000, 8000, 7000], answer_limit=None) == 8000
    assert charge([9000] * 3 + [100] * 20, answer_limit=None) == 3048
    assert charge(answer_limit=20_000, overflows=1) == 21_000
    assert charge(answer_limit=None, overflows=1) == CONTEXT
    assert charge(answer_limit=10, overflows=MAX_OVERFLOWS) == 4 * CONTEXT
