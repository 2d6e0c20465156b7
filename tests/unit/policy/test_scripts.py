"""Which callers without tool results count as scripts, and which as people."""

import pytest

from llamasup.config.schema import Priority
from llamasup.policy.habits import Habits
from llamasup.policy.waiting import Ticket


class Caller:
    """One client, on a clock of its own."""

    def __init__(self, swap_cost=30):
        self.habits = Habits()
        self.swap_cost = swap_cost
        self.now = 0

    def ask(self, pause, *conversations, model="a", seconds=1, is_a_first_turn=True, calls_a_tool=False):
        """Sends a request in each conversation at once, and tells whether all of them count as a script's."""
        self.now += pause
        traits = {"client": "one", "is_a_first_turn": is_a_first_turn}
        tickets = [Ticket(model, Priority.INTERACTIVE, self.now, conversation=name, **traits) for name in conversations]
        verdicts = [self.habits.on_request(ticket, self.swap_cost) for ticket in tickets]
        self.now += seconds
        for ticket in tickets:
            self.habits.on_answer(ticket, self.now, calls_a_tool=calls_a_tool)
        return all(verdicts)


@pytest.mark.parametrize(
    ("pauses", "swap_cost", "is_a_script"),
    [
        ([1, 2, 60, 1], 30, True),
        ([1, 2, 1, 1, 60], 30, False),
        ([5, 5.2, 5.4, 5, 5], 30, True),
        ([60, 5, 5.2, 5.4, 5], 30, False),
        ([5, 5, 6, 5, 5], 30, False),
        ([5, 5, 5, 5, 5, 8], 30, False),
        ([12] * 5, 30, False),
        ([5] * 5, 8, False),
    ],
)
def test_a_conversation_is_a_scripts_if_its_pauses_are_mostly_quick_or_all_alike(pauses, swap_cost, is_a_script):
    caller = Caller(swap_cost)
    caller.ask(0, "chat")
    verdicts = [caller.ask(pause, "chat", is_a_first_turn=False) for pause in [1, 1, *pauses]]
    assert verdicts[-1] == is_a_script


@pytest.mark.parametrize("calls_a_tool", [False, True], ids=["plain", "structured"])
@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("pause", [1, 5])
def test_a_script_that_opens_a_conversation_for_each_request_is_learnt(pause, workers, calls_a_tool):
    caller = Caller()
    rounds = [[f"file {number} of {worker}" for worker in range(workers)] for number in range(10)]
    verdicts = [caller.ask(pause, *names, calls_a_tool=calls_a_tool) for names in rounds]
    assert verdicts[0] is False
    assert all(verdicts[5:])


def test_a_script_that_is_run_again_with_the_same_prompts_is_learnt_as_before():
    caller = Caller()
    first_run = [caller.ask(1, f"file {number}") for number in range(10)]
    caller.now += 300
    assert [caller.ask(1, f"file {number}") for number in range(10)] == first_run
    assert first_run[-1]


def test_a_front_ends_requests_for_titles_do_not_make_its_next_question_a_scripts():
    caller = Caller()
    for chat in range(10):
        assert not caller.ask(100, f"search terms for {chat}")
        assert not caller.ask(2.5, f"chat {chat}")
        caller.ask(100, f"another chat {chat}")
        for task in ("follow-ups", "title", "tags"):
            caller.ask(0, f"{task} of {chat}")
        assert not caller.ask(2, f"third chat {chat}")


def test_a_script_that_asks_one_follow_up_in_each_conversation_is_learnt():
    caller = Caller()
    verdicts = [caller.ask(0.1, f"file {n // 2}", seconds=20, is_a_first_turn=n % 2 == 0) for n in range(20)]
    assert all(verdicts[5:])


def test_a_pause_of_a_few_seconds_does_not_make_a_scripts_next_requests_questions():
    caller = Caller()
    verdicts = [caller.ask(pause, f"file {n}") for n, pause in enumerate([1, 1, 1, 1, 1, 1, 4, 1])]
    assert verdicts[-3:] == [True, False, True]


def test_a_script_that_gives_one_prompt_to_two_models_in_turn_is_learnt():
    caller = Caller()
    verdicts = [caller.ask(0.1, "the prompt", model=model, seconds=30) for model in "ab" * 10]
    assert all(verdicts[5:])
