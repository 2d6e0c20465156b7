"""Reloads, diverts and pauses that come while a request waits, an answer runs or a batch is under way."""

import threading
from functools import partial

import pytest

from tests.rig.batches import requests, submit
from tests.rig.cuts import kill_child
from tests.rig.daemon import cpu, gpu, presets, served_by
from tests.rig.fleet import started_hosts, two_hosts
from tests.rig.upstream import hold_until, refuse, stay_silent
from tests.rig.waiting import eventually, in_background, throughout


@pytest.fixture
def busy_server(upstream):
    """A stand-in that answers nothing until the test has ended."""
    has_ended = threading.Event()
    yield upstream(hold_until(has_ended))
    has_ended.set()


def test_a_request_behind_another_pools_goes_home_when_its_divert_is_undone(start, upstream, busy_server):
    servers = {"busy": busy_server.server(parallel=1), "idle": upstream().server()}
    daemon = start(servers=servers, pools={"big": {"use": ["busy/m"]}, "small": {"use": ["idle/m"]}})
    daemon.admin("divert", pool="small", to="big")
    with daemon.unread_chat("big"), daemon.unread_chat("big"):
        daemon.wait_for_queue(1)
        diverted = in_background(daemon.chat, "small")
        daemon.wait_for_queue(2)
        daemon.admin("divert", pool="small", to=None)
        assert served_by(diverted.result(10)) == "idle/m"


def test_a_waiting_request_gets_the_fields_that_its_pool_sets_after_a_reload(start, upstream, busy_server):
    new = upstream()
    servers = {"busy": busy_server.server(parallel=1), "new": new.server()}
    daemon = start(servers=servers, pools={"p": {"use": ["busy/m"], "set": {"min_p": 0.1}}})
    with daemon.unread_chat("p"):
        eventually(lambda: busy_server.seen)
        waiter = in_background(daemon.chat, "p")
        daemon.wait_for_queue(1)
        daemon.reload(pools={"p": {"use": ["new/m"], "set": {"store": False}}})
        assert served_by(waiter.result(10)) == "new/m"
    assert new.seen[0].body.keys() & {"min_p", "store"} == {"store"}


@pytest.mark.parametrize("change", ["divert", "rename"])
def test_a_stream_goes_on_after_a_crash_although_its_pool_has_changed(start, upstream, change):
    servers = {"gpu": gpu(presets(a={"c": 8192})), "up": upstream().server()}
    daemon = start(servers=servers, pools={"p": {"use": ["gpu/a"]}, "q": {"use": ["up/m"]}})
    with daemon.stream("p", 4000) as lines:
        if change == "divert":
            daemon.admin("divert", pool="p", to="q").raise_for_status()
        else:
            daemon.reload(pools={"renamed": {"use": ["gpu/a"]}})
        kill_child(daemon, "gpu/a")
        assert list(lines)[-1] == "data: [DONE]"
    assert daemon.loads() == 2


@pytest.mark.parametrize("is_diverted_first", [True, False])
def test_a_background_stream_waits_out_a_loan_although_its_pool_is_diverted(start, upstream, is_diverted_first):
    servers = {"gpu": gpu(presets(a={"c": 8192})), "up": upstream().server()}
    daemon = start(servers=servers, pools={"p": {"use": ["gpu/a"]}, "q": {"use": ["up/m"]}}, drain_timeout="1ms")
    steps = [partial(daemon.admin, "divert", pool="p", to="q"), partial(daemon.admin, "lend")]
    with daemon.stream("p", 4000, headers={"X-Llamasup-Priority": "background"}) as lines:
        for step in steps if is_diverted_first else reversed(steps):
            step().raise_for_status()
        daemon.admin("reclaim").raise_for_status()
        assert list(lines)[-1] == "data: [DONE]"
    assert daemon.loads() == 2


def test_a_reload_of_its_pool_costs_no_request_its_place_in_a_full_queue(start, upstream):
    may_answer = threading.Event()
    up = upstream(hold_until(may_answer))
    daemon = start(servers={"up": up.server(parallel=1)}, pools={"p": {"use": ["up/m"]}}, limits={"queue": 4})
    replies = [in_background(daemon.chat, "p")]
    eventually(lambda: up.seen)
    for waiting, priority in enumerate(["background", "background", "interactive", "interactive"], 1):
        replies.append(in_background(daemon.chat, "p", headers={"X-Llamasup-Priority": priority}))
        daemon.wait_for_queue(waiting)
    daemon.reload(pools={"p": {"use": ["up/m"], "set": {"top_k": 1}}})
    may_answer.set()
    assert [served_by(reply.result(20)) for reply in replies] == ["up/m"] * 5


def test_a_waiting_load_follows_its_server_to_another_device(start):
    daemon = start(servers={"one": gpu(presets("a", "b"))})
    with daemon.stream("a"):
        load = in_background(daemon.admin, "load", model="b")
        eventually(lambda: any(action["reason"] for action in daemon.status()["actions"]))
        daemon.reload(servers={"one": cpu(presets("a", "b"))})
    assert load.result(30).json() == {"loaded": "one/b"}


@pytest.mark.parametrize("trouble", [refuse(429, **{"Retry-After": "3600"}), refuse(500)], ids=["429", "500"])
def test_a_server_starts_afresh_with_a_new_url(start, upstream, trouble):
    def servers(first):
        return {"first": first.server(backoff=["1h", "1h"]), "spare": spare.server()}

    spare = upstream()
    daemon = start(servers=servers(upstream(trouble)), pools={"p": {"use": ["first/m", "spare/m"]}})
    assert {served_by(daemon.chat("p")) for _ in range(5)} == {"spare/m"}
    daemon.reload(servers=servers(upstream()))
    assert served_by(daemon.chat("p")) == "first/m"
    assert not daemon.status()["breakers"]


def test_status_tells_of_a_divert_that_a_reload_has_suspended(start, upstream):
    pools = {"p": {"use": ["up/p"]}, "q": {"use": ["up/q"]}}
    daemon = start(servers={"up": upstream().server()}, pools=pools)
    daemon.admin("divert", pool="p", to="q")
    daemon.reload(pools={"p": pools["p"]})
    assert "The divert of p to q is not in force" in daemon.cli("status").stdout
    daemon.reload(pools=pools)
    status = daemon.status()
    assert (status["diverts"], status["suspended_diverts"]) == ({"p": "q"}, {})


def test_a_batch_does_not_probe_a_server_that_has_left_its_pool(start, upstream):
    broken = upstream(refuse(500))
    servers = {"broken": broken.server(), "good": upstream().server()}
    daemon = start(servers=servers, pools={"p": {"use": ["broken/m"]}})
    batch = submit(daemon, requests(4, "p"))
    eventually(lambda: broken.seen)
    daemon.admin("pause")
    eventually(lambda: not (daemon.status()["running"] or broken.in_flight))
    broken.behaviour = stay_silent
    daemon.reload(pools={"p": {"use": ["good/m"]}})
    daemon.admin("resume")
    assert batch.wait(seconds=20)["request_counts"]["completed"] == 4


@pytest.mark.parametrize("what_goes", ["key", "model"])
def test_a_restricted_keys_batch_waits_while_its_key_or_its_model_is_gone(start, what_goes):
    def set_up(*, keys="key-of-ed ed\n", models=("a", "b")):
        (daemon.folder / "keys").write_text(f"mine\n{keys}")
        clients = {"ed": {"models": ["cpu/a"]}} if what_goes == "model" else {}
        daemon.reload(servers={"cpu": cpu(presets(*models))}, clients=clients)

    daemon = start(key="mine", servers={"cpu": cpu(presets("a", "b"))})
    set_up()
    daemon.admin("pause")
    daemon.http.headers["Authorization"] = "Bearer key-of-ed"
    batch = submit(daemon, requests(6, "a"))
    daemon.http.headers["Authorization"] = "Bearer mine"
    set_up(**{"key": {"keys": ""}, "model": {"models": ["b"]}}[what_goes])
    daemon.admin("resume")
    batch.wait_for_reason("forbidden")
    set_up()
    assert batch.wait()["request_counts"] == {"total": 6, "completed": 6, "failed": 0}


def test_a_paused_batch_starts_no_line_when_its_host_comes_back(make_daemon):
    beast, athena = two_hosts(make_daemon)
    batch = submit(athena.start(), requests(2, "overnight"))
    eventually(lambda: athena.status()["waiting"])
    athena.admin("pause")
    beast.start()
    eventually(lambda: athena.server("xeon")["state"] != "down")
    athena.reload(pools={"overnight": {"use": ["xeon/big"], "set": {"top_k": 1}}})  # which routes the line again
    throughout(lambda: "loading" not in beast.log, 0.5)
    athena.admin("resume")
    assert batch.wait()["request_counts"]["completed"] == 2


def test_a_stream_that_is_cancelled_on_its_peer_counts_as_cancelled_on_both_hosts(make_daemon):
    beast, athena = started_hosts(make_daemon)
    with beast.stream("complete") as lines:
        [running] = athena.status()["requests"]
        athena.admin("cancel", id=running["id"]).raise_for_status()
        assert "request_cancelled" in list(lines)[-1]
    for daemon in (beast, athena):
        assert (
            daemon.http.get("/admin/explain", params={"name": running["id"]}).json()["outcome"] == "request_cancelled"
        )


@pytest.mark.parametrize("change", ["dearer", "removed"])
def test_a_request_costs_what_its_server_charged_when_it_was_sent(start, upstream, change):
    may_answer = threading.Event()
    paid = upstream(hold_until(may_answer))
    other = {"other": upstream().server()}
    daemon = start(servers=other | {"paid": paid.server(price={"input": 2, "output": 10})})
    reply = in_background(daemon.chat, "paid/m")
    eventually(lambda: paid.seen)
    dearer = {"paid": paid.server(price={"input": 20, "output": 100})}
    daemon.reload(servers=other | dearer if change == "dearer" else other)
    may_answer.set()
    usage = reply.result(10).json()["usage"]
    cost = (usage["prompt_tokens"] * 2 + usage["completion_tokens"] * 10) / 1e6
    assert daemon.cli_json("explain", reply.result().headers["X-Request-Id"])["cost"] == pytest.approx(cost)


def test_explain_names_the_host_that_served_a_request_after_its_server_has_moved(make_daemon):
    def on(host):
        return {"xeon": cpu(presets("big"), host=host)}

    beast, athena = started_hosts(make_daemon, servers=on("beast"), pools={})
    own, forwarded = (daemon.chat("big").headers["X-Request-Id"] for daemon in (beast, athena))
    for daemon in (athena, beast):
        daemon.reload(servers=on("athena"))
    athena.stop()  # so that its record comes from the disk
    athena.start()
    assert not beast.cli_json("explain", own).get("peer")
    assert athena.cli_json("explain", forwarded)["peer"]["host"] == "beast"


def test_a_waiting_request_follows_its_alias_although_another_is_ahead(start):
    background = {"X-Llamasup-Priority": "background"}
    daemon = start(servers={"gpu": gpu(presets(a={"alias": "coder"})), "cpu": cpu(presets("b"))})
    daemon.admin("lend").raise_for_status()
    in_background(daemon.chat, "a", headers=background)
    daemon.wait_for_queue(1)
    by_alias = in_background(daemon.chat, "coder", headers=background)
    daemon.wait_for_queue(2)
    daemon.reload(servers={"gpu": gpu(presets("a")), "cpu": cpu(presets(b={"alias": "coder"}))})
    assert served_by(by_alias.result(20)) == "cpu/b"


def test_an_unload_without_waiting_unloads_a_model_whose_namesake_still_winds_down(start):
    daemon = start(servers={"s": cpu(presets("a"), priority="interactive")})
    with daemon.stream("a"):
        daemon.reload(servers={"s": gpu(presets("a"))})
        daemon.admin("unload", model="s/a", wait=False).raise_for_status()
        daemon.admin("load", model="s/a").raise_for_status()
        daemon.admin("unload", model="s/a", wait=False).raise_for_status()
        eventually(lambda: daemon.model("s/a")["state"] == "unloaded")
