"""Keys, breakers and the failover table, against upstreams that misbehave."""

import asyncio
import ssl
import subprocess
import threading
import time

import pytest

from tests.rig.daemon import error_of, is_whole, served_by
from tests.rig.upstream import answer, begin_stream, chunk, cut_stream, hold_until, refuse, stay_silent
from tests.rig.waiting import eventually, in_background


@pytest.fixture
def two_tiers(start, upstream):
    def make(behaviour, keys="", **settings):
        first = upstream(behaviour)
        second = upstream()
        servers = {"a": first.server(**settings, **({"keys_env": "A_KEYS"} if keys else {})), "b": second.server()}
        pools = {"p": {"use": ["a/m", "b/m"]}}
        return start(servers=servers, pools=pools, env={"A_KEYS": keys}, key="ours"), first, second

    return make


def refuse_key(key, status, **headers):
    async def behaviour(request, seen):
        return await (refuse(status, f"bad key {key}", **headers) if seen.key == key else answer)(request, seen)

    return behaviour


@pytest.mark.parametrize("behaviour", [refuse(500), refuse(503), stay_silent, refuse(302, Location="/elsewhere")])
def test_a_5xx_or_dead_air_goes_to_the_next_target(two_tiers, behaviour):
    daemon, first, _ = two_tiers(behaviour, first_token="1s")
    reply = daemon.chat("p", stream=True)
    assert (served_by(reply), is_whole(reply), len(first.seen)) == ("b/m", True, 1)


def test_dead_air_names_the_limit_that_ran_out(start, upstream):
    async def open_and_stay_silent(request, seen):
        response = await begin_stream(request)
        await response.write(b'data: {"choices":[{"index":0,"delta":{"role":"assistant"}}]}\n\n')
        return await stay_silent(request, seen)

    limits = {"first_token": "1s", "timeout": "2s"}
    servers = {"mute": upstream(stay_silent).server(**limits), "opens": upstream(open_and_stay_silent).server(**limits)}
    daemon = start(servers=servers, pools={name: {"use": f"{name}/m"} for name in servers})
    assert "sent nothing for 1s" in daemon.chat("mute", stream=True).text
    assert "sent nothing for 2s" in daemon.chat("opens", stream=True).text


def test_a_4xx_is_the_clients_and_a_begun_stream_is_not_tried_again(two_tiers):
    daemon, first, second = two_tiers(refuse(400, "yours"))
    assert [daemon.chat("p").json() for _ in range(5)] == [{"error": {"message": "yours"}}] * 5
    first.behaviour = cut_stream
    text = daemon.chat("p", stream=True).text
    assert (text.count("half"), text.count('"error"'), len(first.seen), second.seen) == (1, 1, 6, [])


def test_a_providers_keep_alives_do_not_hide_a_stall_and_a_null_error_is_none(two_tiers):
    async def stall(request, seen):
        response = await begin_stream(request)
        await response.write(chunk("half"))
        while True:
            await asyncio.sleep(0.05)
            await response.write(b": still here\n\n")

    async def null_error(request, seen):
        response = await begin_stream(request)
        await response.write(b'data: {"error":null,"choices":[]}\n\ndata: [DONE]\n\n')
        return response

    daemon, first, _ = two_tiers(stall, timeout="1s")
    assert "dead air" in daemon.chat("p", stream=True).text
    first.behaviour = null_error
    assert {served_by(daemon.chat("p", stream=True)) for _ in range(5)} == {"a/m"}


def test_there_are_at_most_three_attempts(start, upstream):
    up = upstream(refuse(500, "broken"))
    daemon = start(servers={"a": up.server()}, pools={"p": {"use": [f"a/m{n}" for n in range(5)]}})
    assert daemon.chat("p").json() == {"error": {"message": "broken"}}
    assert [seen.body["model"] for seen in up.seen] == ["m0", "m1", "m2"]


@pytest.mark.parametrize("has_traffic", [False, True])
def test_a_breaker_opens_and_closes_by_itself(two_tiers, has_traffic):
    daemon, first, _ = two_tiers(refuse(500), backoff=["200ms", "400ms"])
    for _ in range(10):
        assert served_by(daemon.chat("p", prompt="private")) == "b/m"
    assert sum(b"private" in seen.raw for seen in first.seen) == 3
    eventually(lambda: len(first.seen) > 4)
    first.behaviour = answer
    eventually(lambda: served_by(daemon.chat("p")) == "a/m" if has_traffic else "breaker closed" in daemon.log)
    assert served_by(daemon.chat("p")) == "a/m"


def test_keys_are_paced_across_all_models_of_a_server(start, upstream):
    up = upstream()
    servers = {"a": up.server(keys_env="KEYS", per_key={"parallel": 1, "interval": "500ms"})}
    daemon = start(servers=servers, env={"KEYS": " k1, k2 ,"}, key="ours")
    began = time.monotonic()
    for reply in [in_background(daemon.chat, f"a/m{n % 3}") for n in range(6)]:
        served_by(reply.result())
    assert sorted(seen.key for seen in up.seen) == ["k1"] * 3 + ["k2"] * 3
    assert up.seen[-1].at - began >= 2 * 0.5


def test_a_429_rests_one_key(two_tiers):
    daemon, first, second = two_tiers(refuse_key("k1", 429, **{"Retry-After": "100"}), keys="k1,k2")
    assert {served_by(daemon.chat("p")) for _ in range(4)} == {"a/m"}
    assert [seen.key for seen in first.seen] == ["k1"] + ["k2"] * 4
    assert [key["rests_for"] > 50 for key in daemon.server("a")["keys"]] == [True, False]
    first.behaviour = refuse(429)
    assert served_by(daemon.chat("p")) == "b/m"
    assert second.seen[0].key == ""


def test_many_refused_keys_do_not_use_up_the_attempt_for_the_next_tier(two_tiers):
    daemon, first, _ = two_tiers(refuse(429), keys=",".join(f"k{n}" for n in range(14)))
    assert (served_by(daemon.chat("p")), len(first.seen)) == ("b/m", 2)


def test_keys_without_credit_do_not_use_up_the_attempts_of_a_request(two_tiers):
    async def only_one_has_credit(request, seen):
        return await (answer if seen.key == "good" else refuse(402))(request, seen)

    daemon, first, _ = two_tiers(only_one_has_credit, keys="k1,k2,k3,good", backoff=["200ms", "200ms"])
    eventually(lambda: daemon.chat("a/m").is_success)
    served = set()

    def has_tried_every_key_again():
        if not any(key["rests_for"] for key in daemon.server("a")["keys"]):
            served.add(served_by(daemon.chat("p")))
        return [seen.key for seen in first.seen].count("k3") > 1

    eventually(has_tried_every_key_again)
    assert served == {"a/m"}


def test_overlapping_requests_leave_a_key_that_lacks_the_model_and_open_no_breaker(two_tiers):
    may_refuse = threading.Event()
    may_answer = threading.Event()

    async def behaviour(request, seen):
        held = hold_until(may_refuse, refuse(403)) if seen.key == "lacks" else hold_until(may_answer)
        return await held(request, seen)

    daemon, first, second = two_tiers(behaviour, keys="lacks,has")
    replies = [in_background(daemon.chat, "p") for _ in range(8)]
    eventually(lambda: len(first.seen) == 8)
    may_refuse.set()
    eventually(lambda: len(first.seen) + len(second.seen) >= 12)
    may_answer.set()
    assert [served_by(reply.result()) for reply in replies] == ["a/m"] * 8
    assert "breaker" not in daemon.log
    first.behaviour = refuse(403)
    assert [served_by(daemon.chat("p")) for _ in range(3)] == ["b/m"] * 3
    assert "a/m" in daemon.status()["breakers"]


def test_a_burst_of_429s_counts_as_one(two_tiers):
    release = threading.Event()
    daemon, first, _ = two_tiers(hold_until(release, refuse(429)), keys="k", backoff=["15s", "120s"])
    daemon.reload(pools={"p": {"use": ["a/m", "b/m"], "spill_after": "0s"}})
    replies = [in_background(daemon.chat, "p") for _ in range(4)]
    eventually(lambda: len(first.seen) == 4)
    release.set()
    assert [served_by(reply.result()) for reply in replies] == ["b/m"] * 4
    assert 0 < daemon.server("a")["keys"][0]["rests_for"] <= 15


def test_a_server_without_credit_is_shown_as_down_until_it_answers(two_tiers):
    daemon, first, _ = two_tiers(refuse(402), keys="k", backoff=["300ms", "300ms"])
    assert served_by(daemon.chat("p")) == "b/m"
    assert daemon.server("a")["state"] == "down"
    eventually(lambda: not daemon.server("a")["keys"][0]["rests_for"])
    assert "no key has credit" in daemon.server("a")["reason"]
    assert "0 of 1 keys good" in daemon.cli("status").stdout
    metrics = daemon.http.get("/metrics").text
    assert 'llamasup_server_up{server="a"} 0.0' in metrics
    assert 'llamasup_keys{server="a",state="good"} 0.0' in metrics
    first.behaviour = answer
    eventually(lambda: served_by(daemon.chat("p")) == "a/m")
    assert daemon.server("a")["state"] == "up"


def test_a_probe_that_waits_for_a_resting_key_does_not_stop_failover(two_tiers):
    async def limit_one_model(request, seen):
        behaviour = refuse(429, **{"Retry-After": "3000"}) if seen.body["model"] == "limited" else refuse(500)
        return await behaviour(request, seen)

    daemon, first, _ = two_tiers(refuse(500), keys="k", backoff=["1s", "1s"])
    daemon.reload(pools={name: {"use": [f"a/{name}", "b/m"]} for name in ("broken", "limited")})
    for _ in range(3):
        daemon.chat("broken")
    first.behaviour = limit_one_model
    eventually(lambda: served_by(daemon.chat("limited")) and daemon.server("a")["keys"][0]["rests_for"] > 0)
    eventually(lambda: "being probed" in daemon.status()["breakers"]["a/broken"])
    calls = len(first.seen)
    assert [served_by(daemon.chat("limited")) for _ in range(3)] == ["b/m"] * 3
    assert "being probed" in daemon.status()["breakers"]["a/broken"]
    assert len(first.seen) == calls, "the probe must still be waiting for the key"


def test_a_401_takes_a_key_out_and_says_so_without_showing_it(two_tiers):
    daemon, first, _ = two_tiers(refuse_key("sk-first", 401), keys="sk-first,sk-second")
    assert {served_by(daemon.chat("p")) for _ in range(3)} == {"a/m"}
    assert "key 1 was refused with a 401" in daemon.log
    first.behaviour = refuse_key("sk-second", 403)
    shown = daemon.chat("p").text + daemon.log + daemon.cli("status").stdout + str(daemon.status())
    assert "1 of 2 keys good" in shown
    assert "sk-" not in shown
    first.behaviour = refuse(401)
    daemon.chat("p")
    assert "Correct A_KEYS, and restart" in daemon.server("a")["reason"]


def test_keys_that_resolve_to_nothing_are_an_error_of_that_server_alone(two_tiers):
    daemon, first, _ = two_tiers(answer, keys=" , ")
    assert served_by(daemon.chat("p")) == "b/m"
    assert error_of(daemon.chat("a/m")) == (503, "no_target")
    assert "A_KEYS holds no key" in daemon.server("a")["reason"]
    assert not first.seen


def test_tls_is_verified(start, upstream, tmp_path):
    certificate = tmp_path / "ca.pem"
    key = tmp_path / "key.pem"
    request = "req -x509 -nodes -newkey rsa:2048 -days 1 -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate, key)
    up = upstream(tls=tls)
    daemon = start(servers={"known": up.server(ca_file=str(certificate)), "unknown": up.server()})
    assert "certificate is not trusted" in daemon.chat("unknown/m").text
    assert not up.seen
    assert served_by(daemon.chat("known/m")) == "known/m"
