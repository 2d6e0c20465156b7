"""A pool's `set` and `defaults`."""

from tests.rig.daemon import CHAT_PATH, gpu, presets
from tests.rig.fleet import started_hosts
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
