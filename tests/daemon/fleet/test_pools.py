"""Routing among `url` servers, and what an admin can change at run time."""

import threading
from collections import Counter

import pytest

from tests.rig import quick
from tests.rig.daemon import CHAT_PATH, error_of, gpu, presets, served_by
from tests.rig.gate import LoadGate
from tests.rig.upstream import answer, hold_until, refuse
from tests.rig.waiting import eventually, in_background, throughout

WITH_A_MODEL = {"gpu": gpu(presets("small"))}


@pytest.fixture
def with_pools(start, upstream):
    """A daemon whose servers `a`, `b` and `cloud` are one upstream."""

    def make(pools, **config):
        up = upstream()
        servers = {"a": up.server(), "b": up.server(), "cloud": up.server(private=False)}
        return start(servers=servers, pools=pools, **config), up

    return make


def test_weights_share_a_tier_and_a_conversation_stays_with_its_cache(with_pools):
    daemon, _ = with_pools({"p": {"use": [{"a/m": 1, "b/m": 3}, "a/later"]}})
    assert Counter(served_by(daemon.chat("p")) for _ in range(40)) == {"a/m": 10, "b/m": 30}
    for number in range(4):
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"Topic {number}"}]
        homes = set()
        for _ in range(5):
            homes.add(served_by(daemon.chat("p", messages=messages)))
            messages += [{"role": "assistant", "content": "fine"}, {"role": "user", "content": "Go on."}]
        assert len(homes) == 1
    assert len({served_by(daemon.chat("p", headers={"x-session-id": "s"}, prompt=str(n))) for n in range(8)}) == 1


def test_redirects_and_the_pool_header(with_pools):
    rules = {"long": {"prompt_over": 1000}, "tools": {"has": "tools"}, "eyes": {"has": "images"}}
    rules["vectors"] = {"path": "/v1/embeddings"}
    pools = {name: {"use": [f"b/{name}"]} for name in rules}
    pools["p"] = {"use": ["a/m"], "redirect": [{"when": when, "pool": name} for name, when in rules.items()]}
    daemon, _ = with_pools(pools, pool_header="x-pool")
    image = [{"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 50_000}}]
    assert served_by(daemon.chat("p", tools=[], prompt='"type": "image_url"')) == "a/m"
    assert served_by(daemon.chat("p", prompt="word " * 1000)) == "b/long"
    assert served_by(daemon.chat("p", tools=[{"type": "function"}])) == "b/tools"
    assert served_by(daemon.http.post(CHAT_PATH, content='{"model": "p", "tools": [ {"max": 1e999}]}')) == "b/tools"
    assert served_by(daemon.chat("p", prompt=image)) == "b/eyes"
    assert served_by(daemon.http.post("/v1/embeddings", json={"model": "p", "input": "a"})) == "b/vectors"
    assert served_by(daemon.chat("anything", headers={"X-Pool": "long"})) == "b/long"
    assert error_of(daemon.chat("p", headers={"X-Pool": "lnog"})) == (404, "model_not_found")


def test_a_busy_tier_is_waited_for_unless_the_pool_spills(start, upstream):
    first = upstream(hold_until(released := threading.Event()))
    second = upstream()
    pools = {"waits": {"use": ["a/m", "b/m"]}, "spills": {"use": ["a/m", "b/m"], "spill_after": "100ms"}}
    daemon = start(servers={"a": first.server(parallel=2), "b": second.server()}, pools=pools)
    held = [in_background(daemon.chat, "waits") for _ in range(5)]
    assert "2 calls are in flight" in daemon.wait_for_queue(3)[0]["reason"]
    assert served_by(daemon.chat("spills")) == "b/m"
    released.set()
    assert {served_by(reply.result()) for reply in held} == {"a/m"}
    assert first.most_in_flight == 2


def test_a_client_that_leaves_the_line_for_a_key_is_never_sent_on(start, upstream):
    up = upstream(hold_until(released := threading.Event()))
    daemon = start(servers={"a": up.server(parallel=1)})
    first = in_background(daemon.chat, "a/m")
    eventually(lambda: up.seen)
    with daemon.unread_chat("a/m", prompt="left"):
        daemon.wait_for_queue(1)
        behind = in_background(daemon.chat, "a/m")
        daemon.wait_for_queue(2)
    daemon.wait_for_queue(1)
    released.set()
    assert served_by(first.result()) == served_by(behind.result()) == "a/m"
    assert len(up.seen) == 2


def test_a_request_in_a_real_queue_spills_too(start, upstream):
    servers = {"gpu": gpu(presets(a={"parallel": 1})), "b": upstream().server()}
    daemon = start(servers=servers, pools={"p": {"use": ["gpu/a", "b/m"], "spill_after": "200ms"}})
    assert served_by(daemon.chat("p")) == "gpu/a"
    with daemon.stream("p"):
        assert served_by(daemon.chat("p")) == "b/m"


def test_a_request_that_found_both_tiers_busy_still_spills_later(start, upstream):
    up = upstream(hold_until(released := threading.Event()))
    servers = {"gpu": gpu(presets(a={"parallel": 1})), "b": up.server(parallel=1)}
    daemon = start(servers=servers, pools={"p": {"use": ["gpu/a", "b/m"], "spill_after": "0s"}})
    with daemon.stream("p"):
        replies = [in_background(daemon.chat, "p") for _ in range(2)]
        daemon.wait_for_queue(1)
        released.set()
        assert [served_by(reply.result(30)) for reply in replies] == ["b/m"] * 2


def test_a_request_that_looks_for_a_free_tier_keeps_its_own_load_going(start, upstream, tmp_path):
    def attempts():
        return len(daemon.http.get("/admin/explain", params={"name": waiting["id"]}).json()["attempts"])

    gate = LoadGate(tmp_path / "gate")
    up = upstream(hold_until(released := threading.Event()))
    servers = {"gpu": gpu(presets("first", "last", slow=gate.options)), "b": up.server(parallel=1)}
    pools = {"p": {"use": ["gpu/slow", "b/m"], "spill_after": "0s"}, "only_b": {"use": "b/m"}}
    daemon = start(servers=servers, pools=pools)
    replies = [in_background(daemon.chat, "only_b")]
    eventually(lambda: up.seen)
    with daemon.stream("first"):
        replies.append(in_background(daemon.chat, "p"))
        (waiting,) = daemon.wait_for_queue(1)
        replies.append(in_background(daemon.chat, "last"))
        daemon.wait_for_queue(2)
    eventually(lambda: daemon.model("gpu/slow")["state"] == "loading")
    before = attempts()
    throughout(lambda: attempts() == before, 2)
    gate.open()
    assert served_by(replies[1].result(30)) == "gpu/slow"
    released.set()
    assert all(reply.result(30).is_success for reply in replies)
    assert "called off" not in daemon.log


def test_nothing_reaches_a_cloud_without_allow_cloud(with_pools):
    pools = {"home": {"use": ["a/m"]}, "hardest": {"use": ["cloud/secret"], "allow_cloud": True}}
    daemon, up = with_pools(pools)
    assert error_of(daemon.chat("cloud/secret")) == (403, "forbidden")
    assert daemon.chat("home", headers={"X-Llamasup-Forward-To": "cloud/secret"}).status_code == 404
    assert error_of(daemon.admin("divert", pool="home", to="hardest")) == (403, "forbidden")
    up.behaviour = refuse(500)
    daemon.chat("home")
    assert [seen.body["model"] for seen in up.seen] == ["m"]
    assert daemon.chat("hardest").headers["X-Llamasup-Target"] == "cloud/secret"


@pytest.mark.parametrize("first_step", ["redirect", "divert"])
def test_a_divert_takes_no_prompt_of_an_earlier_private_pool_to_a_cloud(with_pools, first_step):
    redirects = [{"when": {"path": CHAT_PATH}, "pool": "long"}] if first_step == "redirect" else []
    pools = {
        "private": {"use": ["a/m"], "redirect": redirects},
        "long": {"use": ["b/m"], "allow_cloud": True},
        "hardest": {"use": ["cloud/m"], "allow_cloud": True},
    }
    daemon, _ = with_pools(pools)
    if first_step == "divert":
        daemon.admin("divert", pool="private", to="long").raise_for_status()
    daemon.admin("divert", pool="long", to="hardest").raise_for_status()
    assert [served_by(daemon.chat(pool)) for pool in ("private", "long")] == ["b/m", "cloud/m"]


def test_a_retry_does_not_reach_a_cloud_that_a_reload_has_taken_away(with_pools):
    daemon, up = with_pools({"p": {"use": ["a/m", "cloud/secret"], "allow_cloud": True}})
    up.behaviour = hold_until(reloaded := threading.Event(), refuse(500))
    asking = in_background(daemon.chat, "p")
    eventually(lambda: up.seen)
    daemon.reload(pools={"p": {"use": ["a/m"]}})
    reloaded.set()
    assert (asking.result().status_code, len(up.seen)) == (500, 1)


def test_a_retry_that_waits_for_the_next_tier_holds_up_nobody_else(start, upstream):
    first = upstream(refuse(500))
    second = upstream(hold_until(released := threading.Event()))
    daemon = start(servers={"a": first.server(), "b": second.server(parallel=1)}, pools={"p": {"use": ["a/m", "b/m"]}})
    retries = [in_background(daemon.chat, "p") for _ in range(2)]
    daemon.wait_for_queue(1)
    first.behaviour = answer
    assert served_by(daemon.chat("p")) == "a/m"
    released.set()
    assert [served_by(retry.result()) for retry in retries] == ["b/m"] * 2


def test_a_limit_that_a_reload_adds_counts_the_calls_from_before(start, upstream):
    up = upstream(hold_until(released := threading.Event()))
    daemon = start(servers={"a": up.server()})
    before = in_background(daemon.chat, "a/m")
    eventually(lambda: up.seen)
    daemon.reload(servers={"a": up.server(parallel=1)})
    after = in_background(daemon.chat, "a/m")
    daemon.wait_for_queue(1)
    released.set()
    assert served_by(before.result()) == served_by(after.result(30))


def test_a_divert_lapses_when_a_reload_would_make_it_reach_a_cloud(with_pools):
    daemon, _ = with_pools({"small": {"use": ["a/m"]}, "large": {"use": ["b/m"]}})
    daemon.admin("divert", pool="small", to="large").raise_for_status()
    daemon.reload(pools={"small": {"use": ["a/m"]}, "large": {"use": ["cloud/m"], "allow_cloud": True}})
    assert (served_by(daemon.chat("small")), daemon.status()["diverts"]) == ("a/m", {})
    daemon.reload(
        pools={"large": {"use": ["cloud/m"], "allow_cloud": True}}, servers=WITH_A_MODEL | daemon.config["servers"]
    )
    assert daemon.cli_json("explain", "small")["diverted_to"] is None


def test_a_circle_that_a_reload_made_blocks_no_other_divert(with_pools):
    pools = {name: {"use": [f"a/{name}"]} for name in "pqrs"}
    daemon, _ = with_pools(pools)
    daemon.admin("divert", pool="p", to="q").raise_for_status()
    redirects = [{"when": {"has": "images"}, "pool": "p"}, {"when": {"has": "tools"}, "pool": "s"}]
    daemon.reload(pools=pools | {"q": pools["q"] | {"redirect": redirects}})

    daemon.admin("divert", pool="r", to="p").raise_for_status()
    assert served_by(daemon.chat("r")) == "a/q"
    assert "circle: s -> r -> p -> q -> s." in daemon.admin("divert", pool="s", to="r").text
    assert "circle: s -> s." in daemon.admin("divert", pool="s", to="s").text


def test_divert_and_maintenance_outlive_a_restart_and_can_be_undone(with_pools):
    daemon, _ = with_pools({"small": {"use": ["a/small"]}, "large": {"use": ["b/large", "a/large"]}})
    assert daemon.cli("divert", "small", "large").returncode == 0
    assert "circle" in daemon.cli("divert", "large", "small").stderr
    assert served_by(daemon.chat("small")) == "b/large"
    assert "Did you mean 'b/large'" in daemon.cli("maintenance", "b/lrage").stderr
    assert daemon.cli("maintenance", "b").returncode == 0
    assert "all of b is out" in daemon.admin("maintenance", target="b/large", on=False).text
    daemon.stop()
    assert served_by(daemon.start().chat("small")) == "a/large"
    assert daemon.cli_json("maintenance", "b", "--undo") == {"maintenance": []}
    assert served_by(daemon.chat("small")) == "b/large"
    assert daemon.cli_json("divert", "small", "--undo") == {"diverts": {}}
    assert served_by(daemon.chat("small")) == "a/small"


def test_an_undo_names_what_is_still_out_and_the_history_has_only_changes(with_pools):
    daemon, _ = with_pools({"p": {"use": ["a/m", "a/n"]}})

    def maintenance(*words):
        return quick.run(daemon, "maintenance", *words).stdout.strip()

    maintenance("a/m")
    maintenance("a/m")
    partly_in = "in, except for what is out by its own name: a/m"
    assert maintenance("a", "--undo") == f"a is {partly_in}."
    maintenance("a")
    assert maintenance("a", "--undo") == f"a is {partly_in}."
    maintenance("a")
    assert maintenance("a/m", "--undo") == "a/m is still out, since all of a is out."
    assert maintenance("a", "--undo") == "a is back in."
    daemon.admin("divert", pool="p", to=None).raise_for_status()

    events = [each for each in quick.as_json(daemon, "history")["events"] if each["kind"] in ("maintenance", "divert")]
    assert [each["subject"] for each in events] == ["a/m", "a", "a", "a", "a/m", "a"]
    assert events[2]["text"] == partly_in


def test_a_waiting_request_follows_a_divert_and_gets_the_new_pools_fields(start, upstream):
    first = upstream(hold_until(released := threading.Event()))
    second = upstream()
    pools = {"small": {"use": ["a/m"]}, "large": {"use": ["b/m"], "set": {"max_tokens": 200}}}
    daemon = start(servers={"a": first.server(parallel=1), "b": second.server()}, pools=pools)
    running = in_background(daemon.chat, "small")
    eventually(lambda: first.seen)
    waiting = in_background(daemon.chat, "small")
    daemon.wait_for_queue(1)
    daemon.admin("divert", pool="small", to="large")
    assert (served_by(waiting.result()), second.seen[0].body["max_tokens"]) == ("b/m", 200)
    assert daemon.cli_json("explain", waiting.result().headers["X-Request-Id"])["pool"] == "large"
    released.set()
    assert served_by(running.result()) == "a/m"


def test_a_pool_that_is_down_says_why_in_the_model_list(with_pools):
    daemon, _ = with_pools({"p": {"use": ["a/m"]}})
    daemon.admin("maintenance", target="a", on=True).raise_for_status()
    listed = daemon.http.get("/v1/models/p").json()
    assert (listed["state"], "maintenance" in listed["reason"]) == ("down", True)
