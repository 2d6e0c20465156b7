"""The dashboard in headless Chromium, against the real daemon."""

import re
import signal
import sqlite3
import time
from contextlib import closing

from playwright.sync_api import expect

from tests.rig.batches import create, jsonl, requests, upload
from tests.rig.cuts import kill_child
from tests.rig.daemon import error_of, gpu, presets
from tests.rig.upstream import refuse, stay_silent
from tests.rig.waiting import eventually, in_background

HTML = "<img src=x onerror=window.hacked=1><b>bold"
HTML_MODEL = "<img&src=x><u>model"  # a preset's name has no spaces


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def set_hidden(page, is_hidden):
    """Tells the page that its tab is hidden or shown, since a headless browser never hides one."""
    page.evaluate("value => Object.defineProperty(document, 'hidden', { value, configurable: true })", is_hidden)
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def answer_password_prompts(page, passwords):
    """Answers each of the browser's prompts as a person would, with a password that it takes out of `passwords`."""
    session = page.context.new_cdp_session(page)

    def answer(event):
        given = {"response": "ProvideCredentials", "username": "anyone", "password": passwords.pop(0)}
        session.send("Fetch.continueWithAuth", {"requestId": event["requestId"], "authChallengeResponse": given})

    def let_pass(event):
        session.send("Fetch.continueRequest", {"requestId": event["requestId"]})

    session.on("Fetch.authRequired", answer)
    session.on("Fetch.requestPaused", let_pass)
    session.send("Fetch.enable", {"handleAuthRequests": True})


def test_a_model_is_loaded_used_and_unloaded(start, visit, load_gate):
    gate = load_gate()
    daemon = start(key="the-key", servers={"gpu": gpu(presets(slow=gate.options, a={}))})
    page = visit(daemon, key="the-key")
    expect(page.locator("#servers li").last).to_have_attribute("data-key", "a")  # so its row moves as it loads
    page.get_by_role("button", name="Load gpu/a", exact=True).press("Enter")
    expect(page.get_by_role("img", name=re.compile(r"^a \d+ MiB"))).to_be_visible()
    eventually(lambda: daemon.model("gpu/a")["state"] == "loaded")  # its memory shows while it still loads
    expect(page.locator("#servers li").first.get_by_role("button", name="Unload gpu/a")).to_be_focused()

    request_id = [daemon.chat("a", 20).headers["X-Request-Id"] for _ in range(2)][-1]
    row = page.locator(f'#requests tr[data-key="{request_id}"]')
    expect(row).to_contain_text(re.compile(r"gpu/a.*[1-9]\d%20[1-9].*ok"))  # cache reuse, tokens, tokens/s
    expect(page.locator("#timeline")).to_contain_text("gpu/aInteractive sessions")
    expect(page.locator("#log")).to_contain_text("gpu/a: loaded in")
    row.get_by_role("button").click()
    expect(page.get_by_role("dialog", name=request_id)).to_contain_text("queued")
    page.keyboard.press("Escape")

    waiting = in_background(daemon.chat, "slow")
    expect(page.locator("#queue")).to_contain_text("slow is loading")
    gate.open()
    assert waiting.result().status_code == 200
    press(page, "Unload gpu/slow")
    expect(page.get_by_role("button", name="Load gpu/slow", exact=True)).to_be_visible()
    assert daemon.children() == []


def test_a_loan_is_shown_and_can_be_ended(start, visit, tmp_path):
    (tmp_path / "bad.gguf").write_bytes(b"GGUF, it says")
    servers = {"gpu": gpu(presets("a"), keep_loaded=["a"]), "other": gpu(presets(bad={"model": tmp_path / "bad.gguf"}))}
    daemon = start(servers=servers)
    assert error_of(daemon.chat("bad")) == (502, "load_failed")
    failure = daemon.model("other/bad")["last_failure"]
    page = visit(daemon)
    questions = []
    page.once("dialog", lambda question: (questions.append(question.message), question.dismiss()))
    page.locator('#servers [data-key="other"]').get_by_role("button", name="Lend the GPU").click()
    assert "The models of gpu and other are unloaded" in questions[0]
    daemon.admin("lend", command=HTML).raise_for_status()
    expect(page.locator("#notices")).to_contain_text(f"The GPU is lent to {HTML}")
    expect(page.locator("#notices .bad")).to_contain_text(failure)
    expect(page.locator('#servers [data-key="bad"]')).to_contain_text(failure)
    expect(page.get_by_role("button", name=re.compile("^Load "))).to_have_count(0)
    press(page, "Reclaim")
    expect(page.get_by_role("button", name="Load other/bad")).to_be_visible()
    expect(page.locator("#servers")).to_contain_text("stays loaded · 0/4 slots")


def test_names_that_hold_html_stay_text(start, upstream, visit):
    servers = {"gpu": gpu(presets(HTML_MODEL)), "up": upstream(stay_silent).server(parallel=1)}
    servers["bad"] = upstream(refuse(500)).server()
    daemon = start(servers=servers, pools={HTML: {"use": [f"bad/{HTML}", f"gpu/{HTML_MODEL}"]}})
    page = visit(daemon)
    for _ in range(3):
        daemon.chat(HTML).raise_for_status()
    file = upload(daemon, jsonl(requests(3, f"up/{HTML}")), f"{HTML}.jsonl").json()
    batch_id = create(daemon, file["id"], metadata={"name": f"Named {HTML}"}).json()["id"]

    for panel in ("pools", "requests", "batches", "queue", "running", "timeline", "log"):
        expect(page.locator(f"#{panel}")).to_contain_text(HTML)
    expect(page.locator("#servers")).to_contain_text(HTML_MODEL)
    expect(page.locator("#pools")).to_contain_text("breaker open")
    page.locator("#requests button").first.click()
    expect(page.locator("#details")).to_contain_text(f"bad/{HTML} answered 500")
    press(page, "Close")
    press(page, f"Unload gpu/{HTML_MODEL}")
    expect(page.get_by_role("button", name=f"Load gpu/{HTML_MODEL}", exact=True)).to_be_visible()
    assert (page.locator("img").count(), page.locator("u").count(), page.evaluate("window.hacked")) == (1, 0, None)

    page.once("dialog", lambda question: question.accept())
    press(page, f"Cancel Named {HTML}")
    expect(page.locator("#batches")).to_contain_text("cancelled")
    assert daemon.http.get(f"/v1/batches/{batch_id}").json()["status"] == "cancelled"


def test_it_works_by_keyboard_and_asks_for_an_admin_key(make_daemon, visit):
    daemon = make_daemon(key="reader", admin_keys_file="admin-keys")
    (daemon.folder / "admin-keys").write_text("the-admin\n")
    expect(visit(daemon.start(), key="wrong").locator("body")).to_contain_text("This page needs a key")
    page = visit(daemon, key="reader")
    pause = page.get_by_role("button", name="Pause")
    keys = page.keyboard
    expect(pause).to_be_visible()
    keys.press("Tab")
    expect(pause).to_be_focused()

    keys.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("admin_keys_file")
    expect(page.locator("#wrong-key")).to_be_hidden()
    keys.type("wrong\n")
    expect(page.locator("#wrong-key")).to_be_visible()
    assert not daemon.status()["pause"]["paused"]
    keys.type("the-admin\n")
    expect(page.get_by_role("button", name="Resume")).to_be_focused()  # through every update since the Tab
    expect(page.locator("#overview")).to_contain_text("Paused by hand")
    keys.press("Enter")
    eventually(lambda: not daemon.status()["pause"]["paused"])


def test_the_browser_asks_again_after_a_named_key_that_is_no_admins(make_daemon, visit):
    daemon = make_daemon(key="plain")
    (daemon.folder / "keys").write_text("plain\nlimited editor\n")
    page = visit(daemon.start(), key="limited")
    expect(page.locator("body")).to_contain_text("editor is not an admin")
    assert error_of(daemon.http.get("/", auth=("", "limited"))) == (403, "forbidden")
    foreign = {"Accept": "text/html", "Origin": "http://foreign.invalid"}
    assert daemon.http.get("/", headers=foreign).status_code == 403  # no other key would help

    page = page.context.browser.new_page()
    unused = ["limited", "plain"]
    answer_password_prompts(page, unused)
    page.goto(daemon.url)
    assert unused == []
    expect(page.locator("#connection")).to_have_text("Live")
    page.close()


def test_it_reconnects_after_a_restart_and_says_when_its_key_is_gone(start, upstream, visit):
    daemon = start(key="the-key", env={"KEYS": "k"})
    page = visit(daemon, key="the-key")
    expect(page.locator("#connection")).to_have_text("Live")
    old_id = daemon.chat("unknown").headers["X-Request-Id"]
    assert daemon.stop() == 0
    with closing(sqlite3.connect(daemon.state / "history.sqlite")) as history, history:
        history.execute("UPDATE requests SET ended_at = ended_at - 3 * 86400")
    expect(page.get_by_role("alert")).to_contain_text("out of date")
    daemon.configure(servers={"added": upstream(refuse(402)).server(keys_env="KEYS")})
    daemon.start()
    expect(page.locator("#servers")).to_contain_text("added")
    expect(page.get_by_role("alert")).to_be_hidden()
    new_id = daemon.chat("added/m").headers["X-Request-Id"]
    date = time.strftime("%b %d %H:%M", time.localtime(daemon.http.get(f"/admin/explain?name={old_id}").json()["at"]))
    expect(page.locator(f'#requests [data-key="{old_id}"] button')).to_have_text(date)
    expect(page.locator(f'#requests [data-key="{new_id}"] button')).to_have_text(re.compile(r"^\d\d:\d\d:\d\d$"))
    expect(page.locator("#servers")).to_contain_text("0 of 1 keys good")

    (daemon.folder / "keys").write_text("another\n")
    daemon.hang_up()
    expect(page.get_by_role("alert")).to_contain_text("no longer accepted")


def test_an_explanation_tells_what_the_command_tells_and_stays_current(start, upstream, visit):
    servers = {"gpu": gpu(presets("a", "b"), max_wait="1h"), "bad": upstream(refuse(400)).server()}
    daemon = start(servers=servers)
    refused_id = daemon.chat("bad/m").headers["X-Request-Id"]
    daemon.chat("b")
    answered_id = daemon.chat("a").headers["X-Request-Id"]
    page = visit(daemon)
    details = page.locator("#details")

    def open_explanation(request_id):
        page.keyboard.press("Escape")
        page.locator(f'button.link[data-subject="{request_id}"]').click()
        expect(page.get_by_role("dialog", name=request_id)).to_be_visible()
        return daemon.http.get("/admin/explain", params={"name": request_id}).json()

    refused = open_explanation(refused_id)
    expect(details).to_contain_text(f"client_error: {refused['attempts'][0]['trouble']}")
    answered = open_explanation(answered_id)
    expect(details).to_contain_text(f"Reuse{answered['reuse']['reason']}")

    with daemon.stream("a") as lines:
        in_background(list, lines)
        running_id = daemon.status()["requests"][0]["id"]
        kill_child(daemon, "gpu/a")
        open_explanation(running_id)
        expect(details.locator("table", has_text="Cut and continued")).to_contain_text(re.compile("gpu/a.*crash"))
        with daemon.unread_chat("b"):
            open_explanation(daemon.wait_for_queue(1)[0]["id"])
            expect(details.locator("table", has_text="Attempt").locator("td").last).to_have_text("waiting")
            expect(details).to_contain_text(re.compile("; about .* to go"))

            with page.expect_event("requestfailed"):
                page.route("**/admin/explain?*", lambda call: call.abort(), times=1)
            wait = details.locator("dt:text('Present wait') + dd")
            expect(wait).not_to_have_text(wait.text_content())
            daemon.kill()
    daemon.start()
    expect(details).to_contain_text("no longer knows this request")
    expect(details).not_to_contain_text("waiting")


def test_a_tab_that_is_shown_again_is_not_live_until_it_has_fresh_data(start, visit):
    daemon = start()
    page = visit(daemon)
    connection = page.locator("#connection")
    expect(connection).to_have_text("Live")
    set_hidden(page, True)
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        set_hidden(page, False)
        assert (connection.text_content(), page.locator("body").get_attribute("class")) == ("Connecting", "stale")
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    expect(connection).to_have_text("Live")
    expect(page.locator("body")).not_to_have_class("stale")


def test_it_follows_the_light_or_dark_setting(start, visit):
    page = visit(start())

    def brightness(scheme):
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        return sum(map(int, re.findall(r"\d+", colour))) / 3

    assert brightness("dark") < 60 < 200 < brightness("light")
