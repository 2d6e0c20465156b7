"""llama.cpp's own chat page, through a server's port, in a real browser."""

from tests.rig.daemon import gpu, presets
from tests.rig.parts import CHAT
from tests.rig.ports import free_port


def test_the_chat_page_gets_an_answer_from_a_model_that_is_not_loaded(start, current, browser):
    from playwright.sync_api import expect

    port = free_port()
    models = presets(chat={"model": CHAT, "temp": 0, "n-predict": 12})
    daemon = start(llama_server=current, servers={"gpu": gpu(models, port=port)})
    with browser.new_context(service_workers="block") as context:
        page = context.new_page()
        page.route(lambda url: not url.startswith(f"http://127.0.0.1:{port}/"), lambda route: route.abort())
        page.goto(f"http://127.0.0.1:{port}/?model=chat")
        box = page.get_by_role("textbox")
        box.fill("What is the capital of France?")
        expect(page.get_by_role("button", name="Send")).to_be_enabled()
        box.press("Enter")
        expect(page.get_by_text("Paris").first).to_be_visible()
    assert daemon.loads() == 1
