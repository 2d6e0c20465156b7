"""What counts as one conversation, for sticky targets and for saved prompt caches alike."""

import hashlib
import json

import pytest

from llamasup.config.endpoints import CHAT, EMBEDDINGS
from llamasup.config.target import Target
from llamasup.protocol.body import read_json
from llamasup.protocol.call import Call
from llamasup.protocol.conversation import conversation_of


def conversation(*texts, session=None, endpoint=CHAT, forwarded_to=None, sub_agent=None, **fields):
    roles = ("user", "assistant")
    messages = [{"role": roles[index % 2], "content": text} for index, text in enumerate(texts)]
    body = read_json(json.dumps({"messages": messages, **fields}).encode(), 128)
    return conversation_of(Call(endpoint, body, session=session, forwarded_to=forwarded_to, sub_agent=sub_agent))


def test_a_conversation_keeps_its_name_from_turn_to_turn():
    first = conversation("hello")
    later = conversation("hello", "hi", "and now?")
    assert first.name == later.name != conversation("goodbye").name
    assert later.may_be_cached
    assert not first.may_be_cached


def test_two_sessions_that_open_alike_are_two_conversations():
    names = {conversation("hello", session="a").name, conversation("hello", prompt_cache_key="b").name}
    assert len(names | {conversation("hello").name}) == 3


def test_the_sub_agents_of_a_session_are_saved_apart_and_stay_on_one_target():
    one = conversation("read the tests", session="a")
    other = conversation("read the docs", session="a")
    assert one.name != other.name
    assert one.group == other.group


def test_a_request_with_neither_turns_nor_a_session_has_no_conversation():
    assert conversation(endpoint=EMBEDDINGS, input="hello") is None


MARKER = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
BLOCK = {"type": "text", "text": 'Explain {"a": 1, "cache_control": {}}.'}


@pytest.mark.parametrize("marked", [BLOCK | MARKER, MARKER | BLOCK, {"type": "text", **MARKER, **BLOCK}])
def test_a_cache_marker_that_moves_to_the_newest_message_leaves_the_name_as_it_is(marked):
    first = conversation([BLOCK, marked])
    later = conversation([BLOCK, BLOCK], "hi", [marked])
    assert first.name == later.name != conversation([BLOCK, BLOCK | {"text": 'Explain {"a": 1}.'}]).name


def test_a_conversation_also_knows_the_name_that_version_1_saved_it_under():
    def name_in_version_1(content):
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]

    assert conversation([BLOCK]).name == name_in_version_1([BLOCK])
    assert conversation([BLOCK | MARKER]).former_name == name_in_version_1([BLOCK | MARKER])


def test_version_1_saved_a_conversation_without_its_session():
    forwarded = conversation("hello", session="a", forwarded_to=Target("gpu", "m"))
    direct = conversation("hello", session="a")
    assert forwarded.name == direct.name
    assert forwarded.former_name == direct.former_name == conversation("hello").name
    assert conversation("hello").former_name is None


def test_a_sub_agent_that_opens_like_its_parent_is_saved_apart():
    parent = conversation("the project's rules", session="s", sub_agent="s")
    child = conversation("the project's rules", session="s", sub_agent="child")
    assert conversation("the project's rules", session="s").name == parent.name != child.name
    assert parent.group == child.group


@pytest.mark.parametrize("field", ["system", "instructions"])
def test_a_system_prompt_outside_the_messages_tells_conversations_apart_only_without_a_session(field):
    one, other = (conversation("Review it.", **{field: rules}) for rules in ("security", "style"))
    assert one.name != other.name
    assert one.former_name == conversation("Review it.").name
    assert len({conversation("Review it.", session="s", **{field: rules}).name for rules in ("turn 1", "turn 2")}) == 1


def test_the_billing_line_of_claude_code_leaves_the_name_as_it_is():
    def system(turn, rules="Be brief."):
        line = f"x-anthropic-billing-header: cc_version=2.1; cch=a514{turn};"
        return [{"type": "text", "text": line}, {"type": "text", "text": rules}]

    first, later, other = (conversation("Go.", system=each) for each in (system(1), system(2), system(1, "Be long.")))
    assert first.name == later.name != other.name


def test_a_system_prompt_that_changes_keeps_a_conversation_on_its_target():
    assert conversation("Go.", system="It is 9:00.").group == conversation("Go.", system="It is 9:01.").group
