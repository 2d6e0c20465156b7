"""Agents that speak Messages or Responses share a start too, also on a cache that cannot go back to any token."""

import hashlib
import json

import pytest

from tests.rig.agents import CALLS_TOOLS
from tests.rig.small_models import hybrid_model, sliding_model
from tests.rig.talk import Talk, server, swap_away, words

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "depth": {"type": "number", "default": 1.5}}}
READ = {"name": "read", "description": words(400, seed="tool")}
RULES = [words(400, seed) for seed in ("rules", "habits")]
SHARED_WORDS = 1200


def messages_of_an_agent(task):
    return "/v1/messages", {
        "system": [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in RULES],
        "tools": [READ | {"input_schema": SCHEMA}],
        "messages": [{"role": "user", "content": [{"type": "text", "text": task}]}],
        "max_tokens": 1,
    }


def plain_messages(task):
    return "/v1/messages", {
        "system": words(SHARED_WORDS, seed="start"),
        "messages": [{"role": "user", "content": task}],
        "max_tokens": 1,
    }


def responses_of_an_agent(task):
    return "/v1/responses", {
        "instructions": RULES[0],
        "tools": [{"type": "web_search"}, {"type": "function", **READ, "parameters": SCHEMA}],
        "input": [
            {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": RULES[1]}]},
            {"role": "user", "content": task},
        ],
        "max_output_tokens": 1,
    }


def plain_responses(task):
    return "/v1/responses", {"instructions": words(SHARED_WORDS, seed="start"), "input": task, "max_output_tokens": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("request_for", "kind"),
    [
        (messages_of_an_agent, "swa-full"),
        (responses_of_an_agent, "swa-full"),
        (plain_messages, "hybrid"),
        (plain_responses, "hybrid"),
    ],
)
def test_a_new_conversation_reuses_a_start_after_a_swap_and_a_restart(start, current, request_for, kind):
    """Neither model takes a checkpoint where the start ends: one for its template, and one for `swa-full`."""
    kinds = {
        "hybrid": {"model": hybrid_model()},
        "swa-full": {"model": sliding_model(), "swa-full": "true", **CALLS_TOOLS},
    }
    daemon = start(llama_server=current, servers=server(**kinds[kind]))

    def begin(number):
        """Returns the tokens that a new conversation reused, and all of its prompt's."""
        path, body = request_for(f"{number} {words(600, number)}")
        usage = daemon.http.post(path, json={"model": "a", **body}).raise_for_status().json()["usage"]
        if path == "/v1/messages":
            return usage["cache_read_input_tokens"], usage["cache_read_input_tokens"] + usage["input_tokens"]
        return usage["input_tokens_details"]["cached_tokens"], usage["input_tokens"]

    begin(0)
    swap_away(daemon)
    after_a_swap = begin(1)
    daemon.stop()
    daemon.start()
    after_a_restart = begin(2)
    for reused, prompt in (after_a_swap, after_a_restart):
        assert prompt > SHARED_WORDS + 600
        assert reused > 0.95 * (prompt - 600)


def test_a_marked_conversation_is_restored_from_the_file_that_version_1_saved_for_it(start):
    daemon = start(servers=server())
    talk = Talk(daemon)
    content = [{"type": "text", "text": talk.messages[0]["content"], "cache_control": {"type": "ephemeral"}}]
    talk.messages[0]["content"] = content
    talk.turn()
    swap_away(daemon)
    daemon.stop()
    index = daemon.state / "warm/index.json"
    stored = json.loads(index.read_text())
    (snapshot,) = stored["snapshots"]
    del snapshot["start"]
    snapshot["conversation"] = hashlib.sha256(json.dumps(content, separators=(",", ":")).encode()).hexdigest()[:16]
    index.write_text(json.dumps(stored))
    daemon.start()
    assert talk.turn().reused > 0.95
