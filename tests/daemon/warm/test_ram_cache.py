"""Conversations that llama.cpp moves to its cache in RAM, as when an agent asks for a title between two turns."""

import random

import pytest

from tests.rig.daemon import text_of
from tests.rig.small_models import hybrid_model, sliding_model
from tests.rig.talk import Talk, server, swap_away, warm, words

SHARED = {"parallel": 4, "kv-unified": "true"}
START = words(700, seed="start")
SHORT_REQUEST = "s"
SWAP = "w"


def options_of(kind):
    return {
        "full": SHARED,
        "room for all": SHARED | {"c": 32768},  # four times the model's context
        "one slot": {"parallel": 1},
        "hybrid": SHARED | {"model": hybrid_model()},
        "sliding": SHARED | {"model": sliding_model()},
        "swa-full": SHARED | {"model": sliding_model(), "swa-full": "true"},
    }[kind]


def least_reused(daemon, steps, *, system=None, lengths=None):
    """Takes `steps`, of which each digit is a turn of that conversation.

    Returns the smallest share of its conversation's previous prompt that any turn reused.
    """
    lengths = lengths or {}
    talks = {}
    shares = []
    for number, step in enumerate(steps):
        if step == SHORT_REQUEST:
            text_of(daemon.chat("a"))
        elif step == SWAP:
            swap_away(daemon)
        elif step not in talks:
            talks[step] = Talk(daemon, step, lengths.get(step, 600), system=system).turn(remembered="Yes.")
        else:
            talk = talks[step]
            previous_tokens = talk.prompt_tokens
            shares.append(talk.turn(remembered="Yes.").cached_tokens / previous_tokens)
        if step in talks:
            talks[step].messages[-1]["content"] = words(200, seed=number)
    assert "could not restore" not in daemon.log
    return min(shares)


@pytest.mark.parametrize(
    "kind", ["full", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("one slot", "room for all"))]
)
@pytest.mark.parametrize(
    "steps",
    ["010s0", "10s0", "0s10"],
    ids=["its own file is older", "only its sibling has a file", "a new sibling comes first"],
)
def test_a_short_request_costs_a_conversation_with_siblings_nothing(start, each_build, kind, steps):
    daemon = start(llama_server=each_build, servers=server(**options_of(kind)))
    assert least_reused(daemon, steps, system=START) > 0.97
    assert warm(daemon)["computed_tokens"] < 50


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["hybrid", "sliding"])
def test_nor_does_it_if_the_cache_cannot_go_back_to_any_token(start, each_build, kind):
    daemon = start(llama_server=each_build, servers=server(**options_of(kind)))
    assert least_reused(daemon, "00s010s0s1", system=START) > 0.95


@pytest.mark.slow
def test_a_conversation_that_does_not_fit_beside_an_idle_slot_comes_back_whole(start, each_build):
    daemon = start(llama_server=each_build, servers=server(**SHARED, c=4096))
    assert least_reused(daemon, "0101", lengths={"0": 2200, "1": 2200}) > 0.97


@pytest.mark.slow
def test_a_rewound_conversation_whose_slot_is_erased_is_not_expected_in_ram(start, current):
    daemon = start(llama_server=current, servers=server(**options_of("swa-full")))
    assert least_reused(daemon, "01w010") > 0.95


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full", "one slot", "sliding"])
def test_no_turn_loses_its_prompt_in_a_random_order_of_turns_short_requests_and_swaps(start, current, kind):
    daemon = start(llama_server=current, servers=server(**options_of(kind)))
    steps = random.Random(kind).choices(3 * "01234" + 6 * SHORT_REQUEST + SWAP, k=40)
    assert least_reused(daemon, steps, system=START) > 0.97


@pytest.mark.slow
def test_a_model_that_cannot_save_keeps_what_llama_cpp_itself_would_keep(start, current):
    daemon = start(llama_server=current, servers=server(**options_of("sliding")), warm_return={"daily_writes": 0})
    assert least_reused(daemon, "01010") > 0.97
    assert warm(daemon)["conversations"] == 0


@pytest.mark.slow
def test_a_large_conversation_that_cannot_be_saved_is_not_erased_for_a_small_one(start):
    daemon = start(servers=server(**SHARED, c=4096), warm_return={"daily_writes": 0})
    small = Talk(daemon, 0, 1200).turn()
    large = Talk(daemon, 1, 2900).turn()
    small.turn()
    text_of(daemon.chat("a"))
    assert large.turn().reused > 0.97


@pytest.mark.slow
def test_rewound_conversations_that_stay_in_ram_are_not_restored_at_every_turn(start, each_build):
    daemon = start(llama_server=each_build, servers=server(**options_of("swa-full") | {"parallel": 1}))
    assert least_reused(daemon, "010101") > 0.95
    assert ": restored " not in daemon.log


@pytest.mark.slow
def test_a_conversation_that_ram_could_not_hold_is_not_computed_for_the_first_save(start):
    daemon = start(servers=server(parallel=1, **{"cache-ram": 1}))
    Talk(daemon, 0, 5000, system=START).turn()
    text_of(daemon.chat("a"))
    Talk(daemon, 1, 50, system=START).turn()
    assert warm(daemon)["computed_tokens"] == 0


@pytest.mark.slow
def test_unrelated_conversations_that_alternate_after_a_swap_are_restored_only_once(start, each_build):
    daemon = start(llama_server=each_build, servers=server(**SHARED))
    assert least_reused(daemon, "01w01010101") > 0.97
    assert daemon.log.count(": restored ") == 2


@pytest.mark.slow
def test_a_file_that_does_not_fit_beside_an_idle_slot_is_restored_all_the_same(start, each_build):
    daemon = start(llama_server=each_build, servers=server(**SHARED, c=4096))
    assert least_reused(daemon, "01w0101", lengths={"0": 2200, "1": 2200}) > 0.97


@pytest.mark.slow
def test_a_turn_that_ran_during_a_siblings_longer_one_is_saved_before_a_stranger_and_comes_back(start, each_build):
    daemon = start(llama_server=each_build, servers=server(parallel=2))
    opening = [{"role": "system", "content": START}, {"role": "user", "content": "Go on for long."}]
    with daemon.stream("a", messages=opening):
        talk = Talk(daemon, 0, 1200, system=START).turn()
    Talk(daemon, "a stranger", 600).turn()
    assert talk.turn().reused > 0.97
