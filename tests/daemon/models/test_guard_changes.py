"""The memory guard while the config changes, on a real Vulkan device with the counters of a fake card."""

import pytest

from llamasup.config.units import MIB
from tests.daemon.models.test_guard import load_and_have_measured
from tests.rig.daemon import error_of, presets, served_by
from tests.rig.parts import CHAT
from tests.rig.waiting import eventually, in_background


def ask_and_wait_for_memory(daemon):
    """Returns the future answer to a request for `a`, once that request waits for memory."""
    waiting = in_background(daemon.chat, "a", 1)
    eventually(lambda: [waiter["code"] for waiter in daemon.status()["queue"]] == ["memory"])
    return waiting


def chat(context):
    return {"model": CHAT, "c": context, "warmup": "false", "ngl": 99}


@pytest.mark.parametrize("change", ["preset", "reserve"])
def test_a_reload_that_makes_room_serves_the_request_that_waits_for_memory(start, vulkan, card, change):
    def servers(options, reserve):
        return {"gpu": vulkan(presets(a=options), vram_reserve=reserve, vram_wait="30s")}

    before = servers(chat(8192), "0MiB") if change == "preset" else servers({}, "1000MiB")
    daemon = start(servers=before, env=card.env)
    card.set(used_mib=1700)
    waiting = ask_and_wait_for_memory(daemon)
    daemon.reload(servers=servers({}, "0MiB"))
    assert served_by(waiting.result()) == "gpu/a"


def test_a_preset_that_grows_while_it_waits_for_memory_is_judged_again(start, vulkan, card):
    def servers(context):
        return {"gpu": vulkan(presets(a=chat(context)), vram_reserve="0MiB", vram_wait="8s")}

    daemon = start(servers=servers(512), env=card.env)
    card.set(used_mib=2000)
    waiting = ask_and_wait_for_memory(daemon)
    daemon.reload(servers=servers(8192))
    card.set(used_mib=2048 - 330)
    assert error_of(waiting.result()) == (503, "vram_busy")
    assert daemon.need_bytes("a") > 330 * MIB


def test_a_kept_model_that_a_reload_drops_frees_its_room_for_a_waiting_request(start, vulkan, card):
    def servers(kept):
        return {"gpu": vulkan(presets("a", k=chat(512)), vram_reserve="0MiB", vram_wait="30s", keep_loaded=kept)}

    daemon = start(servers=servers(["k"]), env=card.env)
    eventually(lambda: daemon.model("gpu/k")["state"] == "loaded")
    card.hold(daemon.pid("gpu/k"), 200)
    card.set(used_mib=2048)
    waiting = ask_and_wait_for_memory(daemon)
    daemon.reload(servers=servers([]))
    eventually(lambda: daemon.model("gpu/k")["state"] == "unloaded")
    card.set(used_mib=2048 - 200)
    assert served_by(waiting.result()) == "gpu/a"


def test_a_new_reserve_is_checked_against_the_measured_size(start, vulkan, card, load_gate):
    gate = load_gate()
    daemon = start(servers={"gpu": vulkan(presets(a=gate.options))}, env=card.env)
    load_and_have_measured(daemon, card, gate, "a", 900)
    daemon.configure(servers={"gpu": vulkan(presets(a=gate.options), vram_reserve="1500MiB")})
    refused = daemon.admin("reload")
    assert (refused.is_success, "548 MiB is usable" in refused.text) == (False, True)


def test_a_spill_beside_a_model_that_was_kept_is_not_blamed_on_other_programs(start, vulkan, card):
    def servers(kept):
        text = presets("k", a={"model": CHAT, "c": 4096, "warmup": "false"})
        return {"gpu": vulkan(text, vram_reserve="1710MiB", keep_loaded=kept, models_max=2)}

    daemon = start(servers=servers(["k"]), env=card.env)
    daemon.admin("load", model="a").raise_for_status()
    notes = daemon.model("gpu/a")["notes"]
    daemon.reload(servers=servers([]))
    assert daemon.model("gpu/a")["notes"] == notes
    assert "system RAM" in str(notes)
