"""When a request leaves a model of this host or of a peer for the next tier, and when it stays."""

import pytest

from tests.rig.agents import remember_slow_loads
from tests.rig.daemon import NEVER_CONTINUED, cpu, gpu, presets, served_by
from tests.rig.fleet import started_hosts
from tests.rig.reports import explain
from tests.rig.waiting import eventually, in_background, throughout

PERSON = {"User-Agent": "a person's browser"}
BACKGROUND = {"X-Llamasup-Priority": "background"}
AFTER_A_TOOL_CALL = [
    {"role": "user", "content": "Look"},
    {"role": "assistant", "content": "I look"},
    {"role": "tool", "tool_call_id": "1", "content": "Seen"},
]
QUICK_BEATS = {"recover_after": "1s", "heartbeat": "200ms"}


def spilling(*targets, after="1s"):
    return {"chat": {"use": list(targets), "spill_after": after}}


def test_a_second_request_does_not_spill_because_of_a_load(start, upstream, load_gate):
    gate = load_gate()
    other = upstream()
    servers = {"gpu": gpu(presets(a={"parallel": 4, **gate.options})), "other": other.server()}
    daemon = start(servers=servers, pools=spilling("gpu/a", "other/m", after="0s"))
    answers = [in_background(daemon.chat, "chat", prompt="One")]
    eventually(lambda: daemon.model("gpu/a")["state"] == "loading")
    answers.append(in_background(daemon.chat, "chat", prompt="Two"))
    throughout(lambda: not other.seen, 1.5)
    gate.open()
    assert [served_by(answer.result()) for answer in answers] == ["gpu/a", "gpu/a"]


def test_a_request_does_not_spill_from_a_load_that_it_has_caused_on_a_peer(make_daemon, load_gate):
    gate = load_gate()
    pools = spilling("mi25/coder", "rx/small", after="3s")
    beast, athena = started_hosts(make_daemon, pools=pools, failover=QUICK_BEATS, coder=gate.options)
    with beast.stream("mi25/other"):
        answer = in_background(athena.chat, "chat", headers=PERSON)
        beast.wait_for_queue(1)
    eventually(lambda: beast.model("mi25/coder")["state"] == "loading")
    throughout(lambda: not answer.done(), 4)
    gate.open()
    assert served_by(answer.result()) == "mi25/coder"


def test_a_request_spills_if_the_card_gets_busy_after_it_has_queued(make_daemon, upstream):
    servers = {"gpu": gpu(presets("a", "b")), "other": upstream().server()}
    daemon = remember_slow_loads(make_daemon(servers=servers, pools=spilling("gpu/b", "other/m")), 60).start()
    daemon.chat("a")
    answer = in_background(daemon.chat, "chat", headers=PERSON, prompt="A question")
    daemon.wait_for_queue(1)  # a is kept briefly for a next turn
    with daemon.stream("a", headers=NEVER_CONTINUED):
        assert served_by(answer.result(20)) == "other/m"


def test_a_request_spills_from_a_peer_whose_card_has_become_busy_since_its_heartbeat(make_daemon):
    failover = {"recover_after": "1s", "heartbeat": "3s"}
    _, athena = started_hosts(make_daemon, pools=spilling("mi25/other", "rx/small"), failover=failover)
    with athena.stream("mi25/coder", headers=NEVER_CONTINUED):
        assert served_by(in_background(athena.chat, "chat", headers=PERSON).result(20)) == "rx/small"


def test_a_request_that_cannot_spill_keeps_its_place_on_a_peer(make_daemon):
    pools = spilling("mi25/coder", "spare/coder32")  # the second is a standby
    beast, athena = started_hosts(make_daemon, pools=pools, failover=QUICK_BEATS, coder={"parallel": 1})
    with beast.stream("mi25/coder", headers=NEVER_CONTINUED):
        first = in_background(athena.chat, "chat", prompt="First")
        beast.wait_for_queue(1)
        later = beast.unread_chat("mi25/coder", tokens=100_000, prompt="Later")
        beast.wait_for_queue(2)
        eventually(lambda: "moved" in [each["outcome"] for each in beast.http.get("/admin/history").json()["requests"]])
        beast.wait_for_queue(2)
    with later:
        assert served_by(first.result(20)) == "mi25/coder"


@pytest.mark.parametrize("path", ["/tokenize", "/v1/messages/count_tokens"])
def test_a_token_count_does_not_spill_for_slots_that_it_does_not_need(start, path):
    servers = {"gpu": gpu(presets(a={"parallel": 1})), "cpu": cpu(presets("big"))}
    daemon = start(servers=servers, pools=spilling("gpu/a", "cpu/big", after="0s"))
    body = {"model": "chat", "content": "Hello", "messages": [{"role": "user", "content": "Hello"}]}
    with daemon.stream("a"):
        assert served_by(daemon.http.post(path, json=body)) == "gpu/a"


def test_prefer_loaded_joins_a_model_that_is_about_to_load_on_a_peer(make_daemon):
    def athena_would_choose():
        return explain(athena, "any")["decision"]["target"]

    servers = {"mi25": gpu(presets("a", "b", "c"), host="beast"), "rx": gpu(presets("small"), host="athena")}
    pools = {"any": {"use": [["mi25/a", "mi25/b"]], "prefer": "loaded"}}
    beast, athena = started_hosts(make_daemon, servers=servers, pools=pools, failover=QUICK_BEATS)
    with beast.stream("c"):
        in_background(beast.chat, "b")
        beast.wait_for_queue(1)
        eventually(lambda: athena_would_choose() == "mi25/b")
        answer = in_background(athena.chat, "any", prompt="Another")
        beast.wait_for_queue(2)
    assert served_by(answer.result()) == "mi25/b"


def test_a_token_count_spills_while_another_model_has_the_card(start):
    servers = {"gpu": gpu(presets("a", "b"), max_wait=0), "cpu": cpu(presets("big"))}
    daemon = start(servers=servers, pools=spilling("gpu/b", "cpu/big", after="0s"))
    with daemon.stream("a", headers=NEVER_CONTINUED), daemon.unread_chat("b"):
        daemon.wait_for_queue(1)
        counted = in_background(daemon.http.post, "/tokenize", json={"model": "chat", "content": "Hello"})
        assert served_by(counted.result(20)) == "cpu/big"


def ask_in_turn(daemon, other, count, **options):
    """Sends requests to the pool one after another, each once the last one waits or has reached `other`."""
    for sent in range(1, count + 1):
        in_background(daemon.chat, "chat", prompt=f"Number {sent}", **options)
        eventually(lambda sent=sent: len(other.seen) + daemon.status()["waiting"] == sent)


@pytest.mark.parametrize("slots", [1, 6])
def test_only_the_requests_beyond_the_slots_of_a_first_load_spill(start, upstream, load_gate, slots):
    other = upstream()
    servers = {"gpu": gpu(presets(a={"parallel": slots, **load_gate().options})), "other": other.server()}
    daemon = start(servers=servers, pools=spilling("gpu/a", "other/m", after="0s"), drain_timeout="0s")
    ask_in_turn(daemon, other, slots + 1)
    assert len(other.seen) == 1


def test_paused_background_requests_do_not_spill(start, upstream):
    other = upstream()
    servers = {"cpu": cpu(presets("big")), "other": other.server()}
    daemon = start(servers=servers, pools=spilling("cpu/big", "other/m", after="0s"))
    daemon.admin("pause").raise_for_status()
    ask_in_turn(daemon, other, 8, headers=BACKGROUND)
    throughout(lambda: not other.seen, 1.5)


def test_a_request_spills_while_a_later_question_has_another_model_loaded(start, upstream, load_gate):
    gate = load_gate()
    servers = {"gpu": gpu(presets("a", "b", c=gate.options)), "other": upstream().server()}
    daemon = start(servers=servers, pools=spilling("gpu/b", "other/m", after="4s"), drain_timeout="0s")
    with daemon.stream("a", headers=NEVER_CONTINUED):
        agent = in_background(daemon.chat, "chat", messages=AFTER_A_TOOL_CALL, headers={"User-Agent": "agent"})
        daemon.wait_for_queue(1)
        in_background(daemon.chat, "c", headers=PERSON)
        daemon.wait_for_queue(2)
    eventually(lambda: daemon.model("gpu/c")["state"] == "loading")
    assert served_by(agent.result(30)) == "other/m"


def test_the_first_request_that_waits_for_the_shared_cache_does_not_spill(start, upstream):
    other = upstream()
    servers = {"gpu": gpu(presets(a={"parallel": 4, "kv-unified": "true"})), "other": other.server()}
    daemon = start(servers=servers, pools=spilling("gpu/a", "other/m"))
    with daemon.stream("a", prompt="word " * 1300, headers=NEVER_CONTINUED):
        in_background(daemon.chat, "chat", prompt="first " * 1300)
        eventually(lambda: "cache_full" in str(daemon.status()["queue"]))
        in_background(daemon.chat, "a", prompt="later " * 1300)
        throughout(lambda: not other.seen, 2.5)


def test_prefer_loaded_stays_with_a_peers_loaded_model_whose_turn_goes_on(make_daemon):
    servers = {"mi25": gpu(presets("b", a={"parallel": 1}), host="beast"), "rx": gpu(presets("small"), host="athena")}
    pools = {"any": {"use": [["mi25/b", "mi25/a"]], "prefer": "loaded"}}
    beast, athena = started_hosts(make_daemon, servers=servers, pools=pools, failover=QUICK_BEATS)
    with beast.stream("a", headers=NEVER_CONTINUED):
        in_background(beast.chat, "b", messages=AFTER_A_TOOL_CALL, headers={"User-Agent": "agent"})
        beast.wait_for_queue(1)
        eventually(lambda: explain(athena, "any")["decision"]["target"] == "mi25/a")
        throughout(lambda: explain(athena, "any")["decision"]["target"] == "mi25/a", 1)


def test_a_paused_request_does_not_spill_when_another_model_of_its_server_is_used(start, upstream):
    other = upstream()
    servers = {"cpu": cpu(presets("big", "small")), "other": other.server()}
    daemon = start(servers=servers, pools=spilling("cpu/big", "other/m"))
    daemon.admin("pause").raise_for_status()
    in_background(daemon.chat, "chat", headers=BACKGROUND)
    daemon.wait_for_queue(1)
    with daemon.stream("small", headers=NEVER_CONTINUED | {"X-Llamasup-Priority": "interactive"}):
        throughout(lambda: not other.seen, 2)


def test_a_first_load_on_a_peer_counts_the_slots_of_its_preset(make_daemon, load_gate, upstream):
    other = upstream()
    servers = {"mi25": gpu(presets(a={"parallel": 6, **load_gate().options}), host="beast"), "other": other.server()}
    pools = spilling("mi25/a", "other/m", after="0s")
    beast, athena = started_hosts(make_daemon, servers=servers, pools=pools, failover=QUICK_BEATS, drain_timeout="0s")
    for sent in range(1, 7):
        in_background(athena.chat, "chat", prompt=f"Number {sent}")
        eventually(lambda sent=sent: len(other.seen) + beast.status()["waiting"] == sent)
    assert not other.seen


def test_a_token_count_does_not_spill_from_a_load_whose_slots_are_spoken_for(start, load_gate):
    gate = load_gate()
    servers = {"gpu": gpu(presets(a={"parallel": 1, **gate.options})), "cpu": cpu(presets("big"))}
    daemon = start(servers=servers, pools=spilling("gpu/a", "cpu/big", after="0s"))
    in_background(daemon.chat, "chat")
    eventually(lambda: daemon.model("gpu/a")["state"] == "loading")
    counted = in_background(daemon.http.post, "/tokenize", json={"model": "chat", "content": "Hello"})
    daemon.wait_for_queue(2)
    gate.open()
    assert served_by(counted.result()) == "gpu/a"
