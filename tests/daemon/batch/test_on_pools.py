"""Batches on pools with several targets or with redirects, and odd answers in a batch."""

import pytest
from aiohttp import web

from tests.rig.batches import by_prompt, echo, ids_of, prompt_in, request, requests, submit
from tests.rig.upstream import refuse, stay_silent
from tests.rig.waiting import eventually

LONG = "x" * 2000
OVERFLOW = refuse(500, "Context size has been exceeded.")
TWO_TIERS = {"p": {"use": ["usual/m", "other/m"]}}
REDIRECTING = {
    "p": {"use": "short/m", "redirect": [{"when": {"prompt_over": 100}, "pool": "long"}]},
    "long": {"use": "wide/m"},
}


async def chat_only(request, seen):
    if seen.path.endswith("/chat/completions"):
        return await echo(request, seen)
    return web.json_response({"detail": "Not Found"}, status=404)


async def respond(request, seen):
    return web.json_response({"object": "response", "output": []})


def responses(count):
    return [request(f"id-{n}", url="/v1/responses", body={"model": "p", "input": "Hi"}) for n in range(count)]


def says(message):
    async def behaviour(request, seen):
        usage = {"prompt_tokens": 3, "completion_tokens": 1}
        return web.json_response({"choices": [{"index": 0, **message}], "usage": usage})

    return behaviour


def test_a_server_that_is_switched_off_fails_no_line_if_the_fallback_lacks_the_route(start, upstream):
    usual = upstream()
    usual.close()
    daemon = start(servers={"usual": usual.server(), "other": upstream(chat_only).server()}, pools=TWO_TIERS)
    batch = submit(daemon, responses(40), endpoint="/v1/responses")
    summary = eventually(lambda: ((now := batch.summary)["ended_at"] or now["code"] == "upstream_failed") and now)
    assert summary["failed"] == 0


@pytest.mark.parametrize("outage", [refuse(500), refuse(404, "The model m does not exist")], ids=["500", "no_model"])
def test_an_outage_fails_no_line_if_the_fallback_lacks_the_route(start, upstream, outage):
    usual = upstream(outage)
    daemon = start(servers={"usual": usual.server(), "other": upstream(chat_only).server()}, pools=TWO_TIERS)
    batch = submit(daemon, responses(40), endpoint="/v1/responses")
    summary = eventually(lambda: ((now := batch.summary)["ended_at"] or now["code"] == "upstream_failed") and now)
    assert summary["failed"] == 0
    usual.behaviour = respond
    assert batch.wait()["request_counts"] == {"total": 40, "completed": 40, "failed": 0}


@pytest.mark.parametrize("outage", [refuse(402), refuse(429, **{"Retry-After": "3600"})], ids=["402", "long_429"])
def test_a_resting_key_fails_no_line_if_the_fallback_lacks_the_route(start, upstream, outage):
    servers = {"usual": upstream(outage).server(keys_env="KEYS"), "other": upstream(chat_only).server()}
    daemon = start(servers=servers, pools=TWO_TIERS, env={"KEYS": "k1"})
    batch = submit(daemon, responses(40), endpoint="/v1/responses")
    summary = eventually(lambda: ((now := batch.summary)["ended_at"] or now["code"] == "no_target") and now)
    assert summary["failed"] == 0


@pytest.mark.parametrize("switched_off", ["usual", "other"])
def test_a_bad_line_fails_alone_while_another_target_is_switched_off(start, upstream, switched_off):
    ups = {name: upstream(by_prompt({"poison": refuse(500)})) for name in ("usual", "other")}
    ups[switched_off].close()
    daemon = start(servers={name: up.server(parallel=2) for name, up in ups.items()}, pools=TWO_TIERS)
    lines = requests(50, "p")
    batch = submit(daemon, [*lines[:20], request("poison", "p"), *lines[20:]])
    assert batch.wait()["request_counts"] == {"total": 51, "completed": 50, "failed": 1}


def test_a_bad_line_that_is_redirected_fails_alone(start, upstream):
    servers = {"short": upstream(echo).server(parallel=1), "wide": upstream(by_prompt({LONG: refuse(500)})).server()}
    daemon = start(servers=servers, pools=REDIRECTING)
    batch = submit(daemon, [request("poison", "p", prompt=LONG), *requests(50, "p")])
    batch.wait()
    assert ids_of(batch.errors()) == ["poison"]


def test_redirected_lines_fill_the_slots_of_their_own_pool(start, upstream):
    wide = upstream(stay_silent)
    daemon = start(servers={"short": upstream().server(parallel=1), "wide": wide.server(parallel=8)}, pools=REDIRECTING)
    submit(daemon, requests(50, "p", prompt=LONG))
    eventually(lambda: wide.in_flight == 8)


def test_a_waiting_batch_names_the_target_that_failed(start, upstream):
    servers = {"usual": upstream(refuse(503)).server(), "other": upstream(chat_only).server()}
    batch = submit(start(servers=servers, pools=TWO_TIERS), responses(1), endpoint="/v1/responses")
    assert batch.wait_for_reason("upstream_failed")["reason"] == "usual/m answered 503"


@pytest.mark.parametrize("refusal", [refuse(413), OVERFLOW], ids=["413", "overflow"])
def test_a_line_that_is_too_large_for_the_fallback_does_not_hold_up_the_rest(start, upstream, refusal):
    usual = upstream()
    usual.close()
    other = upstream(by_prompt({"large": refusal}))
    daemon = start(servers={"usual": usual.server(), "other": other.server(parallel=1)}, pools=TWO_TIERS)
    batch = submit(daemon, [request("large", "p"), *requests(20, "p")])
    batch.wait()
    assert ids_of(batch.errors()) == ["large"]


@pytest.mark.parametrize(
    "choice",
    [
        {"message": {"content": [{"type": "thinking", "thinking": []}, {"type": "text", "text": "words"}]}},
        {"message": {"content": None, "refusal": "words"}},
        {"message": {"content": "words"}, "text": None},
    ],
    ids=["parts", "refusal", "null_text"],
)
def test_results_as_text_give_the_words_of_an_odd_answer(start, upstream, choice):
    daemon = start(servers={"up": upstream(says(choice)).server()})
    batch = submit(daemon, requests(1))
    batch.wait()
    assert daemon.cli("batch", "results", batch.id, "--text").stdout == "id-0\twords\n"


@pytest.mark.parametrize("refusal", [refuse(503), refuse(413), OVERFLOW], ids=["503", "413", "overflow"])
def test_a_line_that_the_first_target_turns_down_outlasts_an_outage_of_the_second(start, upstream, refusal):
    """The first target passes a one-token probe, but does not take the line."""
    second = upstream(refuse(500))
    servers = {"first": upstream(by_prompt({LONG: refusal})).server(), "second": second.server()}
    daemon = start(servers=servers, pools={"p": {"use": ["first/m", "second/m"]}})
    batch = submit(daemon, requests(1, "p", prompt=LONG))
    eventually(lambda: batch.summary["ended_at"] or [prompt_in(seen) for seen in second.seen].count(LONG) >= 3)
    second.behaviour = echo
    assert batch.wait()["request_counts"] == {"total": 1, "completed": 1, "failed": 0}


def test_a_suspect_on_a_redirects_pool_does_not_stop_a_batch_that_never_goes_there(start, upstream):
    async def crash_and_hang(request, seen):
        return await (refuse(500) if len(wide.seen) == 1 else stay_silent)(request, seen)

    wide = upstream(crash_and_hang)
    daemon = start(servers={"short": upstream(echo).server(), "wide": wide.server()}, pools=REDIRECTING)
    submit(daemon, requests(1, "long"))
    eventually(lambda: len(wide.seen) == 2)
    assert submit(daemon, requests(5, "p")).wait()["request_counts"]["completed"] == 5


def test_a_divert_takes_suspects_away_from_a_target_that_hangs(start, upstream):
    hung = upstream(stay_silent)
    servers = {"hung": hung.server(parallel=8, first_token="1s", timeout="1s"), "good": upstream(echo).server()}
    daemon = start(servers=servers, pools={"p": {"use": "hung/m"}, "q": {"use": "good/m"}})
    batch = submit(daemon, requests(8, "p"))
    eventually(lambda: len(hung.seen) > 8)
    daemon.admin("divert", pool="p", to="q").raise_for_status()
    seen_before = len(hung.seen)
    assert batch.wait()["request_counts"]["completed"] == 8
    assert len(hung.seen) <= seen_before + 1
