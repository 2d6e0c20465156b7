"""A pool's `set` and `defaults`."""

import json

from tests.rig.agents import CALLS_TOOLS
from tests.rig.cuts import FORCED_CALL, THINKS
from tests.rig.daemon import CHAT_PATH, gpu, presets
from tests.rig.fleet import started_hosts
from tests.rig.parts import CHAT
from tests.rig.waiting import eventually

MESSAGES = [{"role": "user", "content": "Hello"}]
ASKS = {
    CHAT_PATH: ({"messages": MESSAGES}, "max_completion_tokens"),
    "/v1/completions": ({"prompt": "Hello"}, "max_tokens"),
    "/completion": ({"prompt": "Hello"}, "n_predict"),
    "/v1/responses": ({"input": MESSAGES}, "max_output_tokens"),
    "/v1/messages": ({"messages": MESSAGES}, "max_tokens"),
}


def tokens_in(answer):
    assert answer.status_code == 200, answer.text
    body = answer.json()
    usage = body.get("usage", {})
    return body.get("tokens_predicted") or usage.get("completion_tokens") or usage["output_tokens"]


def test_one_loaded_model_has_several_names_on_every_text_route(start, each_build):
    pools = {
        "brief": {"use": "gpu/a", "set": {"max_tokens": 3, "temperature": 0}},
        "usual": {"use": "gpu/a", "defaults": {"max_tokens": 5, "temperature": 0}},
    }
    daemon = start(llama_server=each_build, servers={"gpu": gpu(presets("a"))}, pools=pools)
    for path, (body, limit) in ASKS.items():
        asks = [{"model": "brief", limit: 9}, {"model": "usual"}, {"model": "usual", limit: 7}]
        assert [tokens_in(daemon.http.post(path, json=body | ask)) for ask in asks] == [3, 5, 7], path
    assert daemon.loads() == 1


def test_a_routes_own_spelling_of_a_field_loses_to_set_and_wins_over_defaults(start, each_build, current, tmp_path):
    template = tmp_path / "effort.jinja"
    template.write_text("{{ reasoning_effort }}" + THINKS["chat-template-file"].read_text())
    models = presets(thinks={"model": CHAT, "chat-template-file": template}, calls={"model": CHAT, **CALLS_TOOLS})
    thinking = {"reasoning_effort": "low", "thinking_budget_tokens": 1}
    schema = {"type": "json_schema", "json_schema": {"name": "animal", "schema": {"enum": ["zebra"]}}}
    pools = {
        "set": {"use": "gpu/thinks", "set": thinking},
        "defaults": {"use": "gpu/thinks", "defaults": thinking},
        "zebra": {"use": "gpu/calls", "set": {"response_format": schema}},
        "no-calls": {"use": "gpu/calls", "set": {"tool_choice": "none"}},
    }
    daemon = start(llama_server=each_build, servers={"gpu": gpu(models)}, pools=pools)

    def ask(path, model, **fields):
        body = ASKS[path][0] | {"model": model, "max_tokens": 8, "temperature": 0} | fields
        return daemon.http.post(path, json=body).raise_for_status().json()

    def prompt_tokens(path, model, **fields):
        usage = ask(path, model, max_tokens=1, **fields)["usage"]
        return usage["input_tokens"] + usage.get("cache_read_input_tokens", 0)

    def stops_thinking(path, model, **fields):
        answer = ask(path, model, **fields)
        return "</think>" in json.dumps(answer) or '"type": "text"' in json.dumps(answer)

    budget = {"thinking": {"type": "enabled", "budget_tokens": 100}}
    assert stops_thinking("/v1/messages", "set", **budget)
    assert stops_thinking("/v1/responses", "set", reasoning_budget_tokens=100)
    assert stops_thinking("/v1/messages", "defaults")
    assert not stops_thinking("/v1/messages", "defaults", **budget)
    if each_build == current:  # build 9222 has no efforts
        assert stops_thinking("/v1/messages", "defaults", thinking={"type": "adaptive"})
        for path, holder in {"/v1/responses": "reasoning", "/v1/messages": "output_config"}.items():
            effort = {holder: {"effort": "one two three"}}
            counts = [prompt_tokens(path, model, **effort) for model in ("set", "defaults")]
            low = prompt_tokens(path, "defaults")
            assert counts == [low, low + 2]
        calling = {"tools": [{"name": "visit", "input_schema": {}}], "tool_choice": {"type": "any"}, "max_tokens": 30}
        calling["extra_params"] = FORCED_CALL
        answers = [ask("/v1/messages", model, **calling)["content"] for model in ("calls", "no-calls")]
        assert [any(block["type"] == "tool_use" for block in blocks) for blocks in answers] == [True, False]
    theirs = {"type": "json_schema", "name": "animal", "schema": {"enum": ["lion"]}}
    [item] = ask("/v1/responses", "zebra", text={"format": theirs})["output"]
    assert json.loads(item["content"][0]["text"]) == "zebra"


def test_the_fields_reach_another_host_with_their_types_and_objects_are_merged(make_daemon, upstream):
    theirs = upstream()
    forced = {"max_tokens": 3, "top_p": 0.5, "user": "7", "chat_template_kwargs": {"enable_thinking": False}}
    pools = {"brief": {"use": "mi25/coder", "set": forced}, "seen": {"use": "up/m", "set": forced}}
    servers = {"mi25": gpu(presets("coder"), host="beast"), "up": theirs.server()}
    _, athena = started_hosts(make_daemon, servers=servers, pools=pools)
    eventually(lambda: athena.chat("brief").is_success)
    assert tokens_in(athena.chat("brief", 9)) == 3

    athena.chat("seen", chat_template_kwargs={"enable_thinking": True, "mine": 1}, seed=2**63 + 1)
    merged = {"chat_template_kwargs": {"enable_thinking": False, "mine": 1}, "seed": 2**63 + 1}
    assert theirs.seen[-1].body.items() >= (forced | merged).items()
