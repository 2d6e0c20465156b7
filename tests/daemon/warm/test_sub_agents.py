"""A sub-agent may have its parent's session and first messages, and differ from it only in a header."""

import pytest

from tests.rig.daemon import CHAT_PATH
from tests.rig.fleet import started_hosts
from tests.rig.talk import Talk, server, swap_away, words

HEADERS = {
    "codex": lambda agent: {"session-id": "parent", "thread-id": agent},
    "claude-code": lambda agent: {
        "x-claude-code-session-id": "s",
        "x-claude-code-agent-id": agent.removeprefix("parent"),
    },
}


@pytest.mark.slow
@pytest.mark.parametrize(("client", "goes_through_a_peer"), [("codex", True), ("claude-code", False)])
def test_a_parent_and_its_sub_agent_both_come_back_warm(make_daemon, client, goes_through_a_peer):
    def share_reused(agent, *later):
        texts = [words(300, "rules"), "Understood.", words(1500, agent), *later]
        messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
        body = {"model": "gpu/a", "messages": messages, "max_tokens": 1}
        reply = (athena if goes_through_a_peer else beast).http.post(
            CHAT_PATH, json=body, headers=HEADERS[client](agent)
        )
        usage = reply.raise_for_status().json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]

    beast, athena = started_hosts(make_daemon, servers={"gpu": server()["gpu"] | {"host": "beast"}}, pools={})
    for agent in ("parent", "child"):
        share_reused(agent)
    swap_away(beast)
    assert min(share_reused(agent, "Done.", "And?") for agent in ("parent", "child")) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("model_options", [{}, {"parallel": 1}])
def test_a_fork_starts_from_its_parents_file(start, model_options):
    daemon = start(servers=server(**model_options))
    talk = Talk(daemon, length=5)
    talk.messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": words(2000, "history")}]
    talk.turn(headers=HEADERS["claude-code"]("parent"))
    swap_away(daemon)
    assert talk.ask(headers=HEADERS["claude-code"]("fork")).reused > 0.9
