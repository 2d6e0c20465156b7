"""What the dashboard shows is true now, on a phone, a tablet and a desk, in light and dark."""

import re
from itertools import product

import pytest
from playwright.sync_api import expect

from tests.rig import quick
from tests.rig.batches import request, requests, submit
from tests.rig.daemon import ENDLESS, error_of, gpu, presets, run_cli
from tests.rig.fleet import KEY, started_hosts
from tests.rig.parts import TINY
from tests.rig.ports import free_port
from tests.rig.program import program
from tests.rig.upstream import refuse, stay_silent
from tests.rig.waiting import eventually, in_background

LOOKS = list(product((390, 768, 1280), ("light", "dark")))
NAMES = [f"unsloth/a-model-whose-name-goes-on-and-on-120b-GGUF:Q4_K_X{number}" for number in range(40)]


def each_look(page):
    for width, scheme in LOOKS:
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("document.documentElement.scrollWidth") == width
        yield width


def shows(page, panel, text):
    for _ in each_look(page):
        expect(page.locator(panel).get_by_text(text).first).to_be_visible()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_of_forty_models_what_is_loaded_and_what_is_wrong_come_first(start, visit, tmp_path):
    broken = tmp_path / "broken.gguf"
    broken.write_bytes(TINY.read_bytes())
    daemon = start(
        servers={"gpu": gpu(presets(*NAMES, broken={"model": broken, "ctk": "q8_0", "ctv": "q4_1", "fa": "off"}))}
    )
    assert error_of(daemon.chat("broken")) == (502, "load_failed")
    for name in NAMES[-2:]:
        daemon.chat(name).raise_for_status()
    page = visit(daemon)
    rows = page.locator("#servers li")
    expect(rows).to_have_count(5)
    expect(rows.nth(0)).to_contain_text(NAMES[-1])
    expect(rows.nth(1)).to_contain_text(re.compile("broken.*failed"))
    shows(page, "#notices", "gpu/broken")
    shows(page, "#timeline", "loaded, in the model's colour")
    shows(page, "#servers", "llama.cpp ")
    for _ in each_look(page):
        assert page.evaluate(
            "[...document.querySelectorAll('.lane > span')].every(e => e.scrollWidth <= e.clientWidth)"
        )
        assert page.locator("#requests td.model").first.bounding_box()["width"] > 120
    assert len(daemon.cli("status", env={"COLUMNS": "100"}).stdout.splitlines()) <= 24

    colour = rows.first.locator(".swatch").get_attribute("class")
    daemon.chat(NAMES[0])
    daemon.chat(NAMES[-1])
    page.reload()
    expect(rows.first).to_contain_text(NAMES[-1])
    expect(rows.first.locator(".swatch")).to_have_class(colour)
    press(page, "Show all 41 models of gpu")
    expect(rows).to_have_count(41)


def test_the_outcome_of_a_request_is_in_view_without_scrolling_sideways(start, visit):
    daemon = start(servers={"gpu": gpu(presets(NAMES[0]))})
    daemon.chat(NAMES[0]).raise_for_status()
    assert error_of(daemon.chat("missing")) == (404, "model_not_found")
    page = visit(daemon)
    outcomes = page.locator("#requests .chip")
    expect(outcomes).to_have_text(["model not found", "ok"])
    for _ in each_look(page):
        page.locator("#requests").evaluate("panel => panel.scrollIntoView()")
        for outcome in outcomes.all():
            expect(outcome).to_be_in_viewport(ratio=0.99)  # a fraction of a pixel may be cut off


def test_an_action_that_waits_is_shown_outlasts_the_page_and_can_be_called_off(start, visit):
    daemon = start(servers={"gpu": gpu(presets(*"abcdefgh"), max_wait="1h")})
    page = visit(daemon)
    answer = in_background(daemon.chat, "a", ENDLESS)
    shows(page, "#running", re.compile(r"python-httpx · \d+ tokens read · [\d,]+ written"))
    press(page, "Show all 8 models of gpu")
    for name in "bcdefgh":
        press(page, f"Load gpu/{name}")
    press(page, "Pause")
    expect(page.locator("#overview")).to_contain_text("Paused by hand")

    page.reload()
    shows(page, "#notices", re.compile("The load of gpu/b has taken .* a is finishing 1 running"))
    shows(page, "#servers", re.compile("Its turn ends within .* b is next"))
    for name in "bcdefgh":
        press(page, f"Call off the load of gpu/{name}")
    press(page, "Unload gpu/a")
    shows(page, "#servers", "draining")
    press(page, "Call off the unload of gpu/a")
    expect(page.locator("#notices")).to_be_hidden()

    waiter = in_background(daemon.chat, "b")
    page.locator("#queue button").click()
    wait = page.locator("#details dt:text('Present wait') + dd")
    expect(wait).not_to_have_text(wait.text_content())
    press(page, "Close")
    daemon.admin("cancel", id=daemon.status()["queue"][0]["id"])
    waiter.result()

    page.once("dialog", lambda question: question.accept())
    press(page, "Cancel the request of python-httpx to gpu/a")
    assert error_of(answer.result()) == (409, "request_cancelled")
    assert (daemon.chat("a").is_success, daemon.loads()) == (True, 1)
    shows(page, "#usage", "python-httpx")
    expect(page.locator("#usage .plot i").first).to_be_visible()


def test_trouble_stays_at_the_top_until_it_is_over(make_daemon, upstream, visit):
    silent = upstream(stay_silent)
    servers = {"gone": {"url": f"http://127.0.0.1:{free_port()}/v1", "private": True}, "up": silent.server()}
    servers["bad"] = upstream(refuse(400)).server()
    daemon = make_daemon(key="reader", admin_keys_file="admin-keys", servers=servers)
    (daemon.folder / "admin-keys").write_text("the-admin\n")
    page = visit(daemon.start(), key="reader")

    def reload(**changes):
        daemon.configure(**changes)
        daemon.hang_up()

    daemon.chat("gone/m")
    reload(keep_alive="soon")
    shows(page, "#notices", re.compile("The last reload was refused: .*keep_alive"))
    shows(page, "#notices", re.compile("gone is down: its last call, .* ago, found no connection"))
    assert (
        "The last reload was refused"
        in run_cli("status", "--url", daemon.url, env={"LLAMASUP_API_KEY": "reader"}).stdout
    )
    reload(keep_alive="5s")
    expect(page.locator("#notices")).to_be_hidden()

    submit(daemon, b"not JSON\n")
    submit(daemon, requests(2, "bad/m"))
    waiting = submit(daemon, [request("one", "up/m")], metadata={"name": "nightly"})
    shows(page, "#batches", "Line 1: ")
    shows(page, "#batches", "all lines failed")
    questions = []
    page.once("dialog", lambda question: (questions.append(question.message), question.accept()))
    press(page, "Cancel nightly")
    expect(page.get_by_role("dialog")).to_contain_text("This needs an admin key")
    assert (questions[0].startswith("Cancel nightly?"), waiting.get()["status"]) == (True, "in_progress")


def test_maintenance_is_a_notice_and_no_problem_on_every_host(make_daemon, visit):
    beast, athena = started_hosts(make_daemon)
    beast.admin("maintenance", target="mi25").raise_for_status()
    notices = {beast: "Out for maintenance: mi25.", athena: "Out for maintenance on beast: mi25/coder, mi25/other."}
    for daemon, notice in notices.items():
        page = visit(daemon, key=KEY)
        expect(page.locator("#servers .chip.warn", has_text="maintenance")).to_have_count(2)
        expect(page.locator("#notices .warn", has_text="maintenance")).to_have_count(1)
        expect(page.locator("#notices .bad, #servers .chip.bad")).to_have_count(0)
        lines = quick.run(daemon, "status").stdout.splitlines()
        assert [line.strip() for line in lines if "maintenance" in line] == [notice]


def test_a_cards_bar_has_only_what_is_on_that_card_and_it_can_be_lent_after_a_spill(start, visit, vulkan, card):
    servers = {"gpu": vulkan(presets("a", in_ram={"device": "none"}), models_max=2)}
    servers["tts"] = program(device="gpu", memory="300MiB", routes=["/v1/audio/speech"])
    daemon = start(servers=servers, pools={"voice": {"use": "tts/m"}}, llama_server="/nonexistent", env=card.env)
    for model in ("a", "in_ram", "tts/m"):
        daemon.admin("load", model=model).raise_for_status()
    card.hold(daemon.pid("gpu/a"), 500)
    card.set(used_mib=800)
    page = visit(daemon)
    bar = page.locator('#servers [data-key="gpu"] .bar')
    expect(bar).to_have_attribute("aria-label", "a 500 MiB, tts/m 300 MiB")
    expect(page.locator("#pools header")).not_to_contain_text("down")

    card.hold(daemon.pid("gpu/a"), 1, gtt_mib=500)
    header = page.locator('#servers [data-key="gpu"] header')
    expect(header).to_contain_text("degraded")
    page.once("dialog", lambda question: question.accept())
    header.get_by_role("button", name="Lend the GPU").click()
    expect(header).to_contain_text("lent")


@pytest.mark.slow
def test_another_hosts_card_its_waits_and_its_return_are_shown(make_daemon, visit):
    beast, athena = started_hosts(make_daemon, failover={"recover_after": "1h"})
    eventually(lambda: athena.chat("mi25/coder").is_success)
    page = visit(athena, key=KEY)
    card = '#servers [data-key="mi25"]'
    shows(page, card, re.compile(r"\d+ MiB"))
    expect(page.locator("#requests")).to_contain_text("on beast")

    beast.stop()
    shows(page, "#notices", "beast is down")
    beast.start()
    shows(page, card, "recovering")
    expect(page.locator(f"{card} .chip.bad")).to_have_count(0)
