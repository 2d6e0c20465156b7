"""Models whose cache cannot be rewound after a restore: what llama.cpp does with them, and what we make of it."""

import base64

import pytest

from llamasup.policy.warm import STRIKES
from tests.rig.parts import TINY
from tests.rig.small_models import hybrid_model, projector, sliding_model
from tests.rig.talk import Talk, files, server, swap_away, warm, words
from tests.rig.waiting import eventually

KINDS = {"sliding": sliding_model, "recurrent": hybrid_model}
REASONING = 800  # tokens: more than a sliding cache keeps behind its window


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["full", "swa-full"])
def test_a_cache_without_checkpoints_returns_warm_when_the_answer_is_dropped(start, each_build, kind):
    options = {"model": sliding_model(), "swa-full": "true"} if kind == "swa-full" else {"model": TINY}
    daemon = start(llama_server=each_build, servers=server(**options))
    talk = Talk(daemon).turn(REASONING, remembered="Yes.")
    swap_away(daemon)
    assert talk.ask().reused > 0.95


def with_a_picture(talk):
    picture = base64.b64encode(b"P6 2 2 255\n" + bytes(range(12))).decode()
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{picture}"}}
    talk.messages[0]["content"] = [image, {"type": "text", "text": talk.messages[0]["content"]}]
    return talk


@pytest.mark.slow
def test_a_conversation_with_a_picture_returns_warm(start, current):
    daemon = start(llama_server=current, servers=server(model=sliding_model(), mmproj=projector()))
    talk = with_a_picture(Talk(daemon)).turn(remembered="Yes.")
    swap_away(daemon)
    assert talk.ask().reused > 0.95


def test_an_older_build_cannot_save_a_vision_model_and_status_says_so(start, older):
    daemon = start(llama_server=older, servers=server(model=sliding_model(), mmproj=projector()))
    with_a_picture(Talk(daemon)).ask()
    swap_away(daemon)
    assert warm(daemon).items() >= {"saving": False, "code": "unsupported"}.items()
    assert "failed" not in daemon.log


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_turn_that_drops_the_reasoning_of_the_last_still_returns_warm(start, each_build, kind):
    """The older conversation is the one that comes back, which matters where only one can be restored."""
    daemon = start(llama_server=each_build, servers=server(model=KINDS[kind]()))
    talk = Talk(daemon).turn(REASONING, remembered="Yes.")
    other = Talk(daemon, seed=1, length=900).turn(remembered="Yes.")
    swap_away(daemon)
    assert talk.turn().reused > 0.95
    swap_away(daemon)  # now the child has only the checkpoints that it made since the restore
    assert talk.ask().reused > 0.95
    restored = talk.certainty
    computed = talk.ask(cache_prompt=False).certainty
    assert restored == pytest.approx(computed, abs=0.06)
    swap_away(daemon)
    assert other.ask().reused > 0.95
    assert warm(daemon).items() >= {"cache": kind, "hits": 3, "misses": 0}.items()
    assert "could not restore" not in daemon.log


@pytest.mark.slow
def test_repeating_a_prompt_across_swaps_never_aborts_a_hybrid_model(start, each_build):
    """Build 9222 aborts on a prompt that a recurrent state holds exactly, which is what one token of answer leaves."""
    daemon = start(llama_server=each_build, servers=server(model=hybrid_model()))
    talk = Talk(daemon)
    first = talk.ask(1).text
    for _ in range(2):
        swap_away(daemon)
        assert talk.ask(1).reused > 0.95
        assert talk.text == first
    assert "failed" not in daemon.log
    assert "stopped working" not in daemon.log


def rewrite_the_middle(talk, seed):
    """As a client does that trims old tool output: the next turn parts from the last one far from its end."""
    talk.messages[1:] = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": words(900, seed)}]
    return talk.ask()


@pytest.mark.slow
def test_saves_stop_where_nothing_is_reused_and_status_says_why_and_swa_full_cures_it(start, older):
    daemon = start(llama_server=older, servers=server(model=sliding_model(), parallel=1))
    talk = rewrite_the_middle(Talk(daemon, length=1200), seed=0)
    for seed in range(1, STRIKES + 1):
        swap_away(daemon)
        assert rewrite_the_middle(talk, seed).reused == 0
    assert warm(daemon).items() >= {"saving": False, "code": "not_reused", "misses": STRIKES}.items()
    assert daemon.model("gpu/a")["notes"][0].startswith("no warm return: the next turn reused 0 of")
    assert "swa-full = true in its preset would fit" in eventually(lambda: warm(daemon)["advice"])
    swap_away(daemon)
    assert daemon.log.count("gpu/a: saved ") == STRIKES
    assert not files(daemon)

    daemon.reload(servers=server(model=sliding_model(), **{"swa-full": "true"}))
    talk.ask()
    other = Talk(daemon, seed=1).turn()
    swap_away(daemon)
    assert rewrite_the_middle(talk, seed=9).reused > 0.5
    assert other.ask().reused > 0.95
    assert warm(daemon).items() >= {"saving": True, "hits": 2, "advice": None}.items()


@pytest.mark.slow
def test_on_1_0_a_shared_sliding_cache_brings_back_every_conversation_and_swa_full_is_not_advised(start, current):
    daemon = start(llama_server=current, servers=server(model=sliding_model()))
    talks = [Talk(daemon, seed).turn(remembered="Yes.") for seed in range(3)]
    swap_away(daemon)
    assert min(talk.ask().reused for talk in talks) > 0.95
    rewrite_the_middle(talks[0], seed=4)
    swap_away(daemon)
    assert rewrite_the_middle(talks[0], seed=5).reused < 0.95
    assert warm(daemon)["advice"] is None


@pytest.mark.slow
def test_the_fixed_part_of_a_short_file_does_not_keep_a_long_conversation_from_being_saved(start, current):
    daemon = start(llama_server=current, servers=server(model=sliding_model()))
    Talk(daemon, seed=1, length=550).turn()
    swap_away(daemon)
    short_bytes = eventually(lambda: warm(daemon)["bytes"])
    daemon.reload(warm_return={"disk": f"{4 * short_bytes}B"})
    talk = Talk(daemon, length=3000).turn(remembered="Yes.")
    swap_away(daemon)
    assert talk.ask().reused > 0.95


@pytest.mark.slow
def test_on_1_0_one_edited_prompt_does_not_make_a_hybrid_model_rewind(start, current):
    daemon = start(llama_server=current, servers=server(model=hybrid_model()))
    talk = rewrite_the_middle(Talk(daemon, length=300), seed=1)
    swap_away(daemon)
    rewrite_the_middle(talk, seed=2)
    swap_away(daemon)
    assert warm(daemon).items() >= {"misses": 1, "computed_tokens": 0}.items()
    assert talk.ask().reused > 0.95
