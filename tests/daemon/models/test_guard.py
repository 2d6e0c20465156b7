"""The memory guard, on a real Vulkan device. Its counters are those of a fake card."""

import json
import re

import psutil
import pytest

from llamasup.config.units import MIB
from llamasup.llama.build import find_build
from tests.rig.cards import put
from tests.rig.daemon import cpu, error_of, gpu, presets, served_by
from tests.rig.parts import CHAT, TINY, VULKAN, conda_llama_server, llama_server
from tests.rig.waiting import eventually, in_background, throughout

CHAT_4K = {"model": CHAT, "c": 4096}


def test_a_model_that_cannot_fit_is_refused_and_evicts_nothing(start, vulkan):
    daemon = start(servers={"gpu": vulkan(presets("tiny", chat=CHAT_4K), vram_reserve="1850MiB")})
    assert served_by(daemon.chat("tiny", 1)) == "gpu/tiny"
    pid = daemon.pid("gpu/tiny")
    reply = daemon.chat("chat")
    assert error_of(reply) == (422, "model_too_large")
    assert re.search(r"needs 3\d\d MiB, and 198 MiB is usable", reply.text)
    assert (daemon.pid("gpu/tiny"), daemon.model("gpu/chat")["state"]) == (pid, "too_large")
    command = daemon.children()[0].cmdline()
    assert command[command.index("--fit-target") + 1] == "1850"


def test_what_check_suggests_does_fit(make_daemon, vulkan):
    def check(**options):
        chat = {"model": CHAT, "c": 8192, "ngl": 99} | options
        daemon.configure(servers={"gpu": vulkan(presets(chat=chat), vram_reserve="1720MiB")})
        result = daemon.cli("check", "--json")
        return result.returncode, json.loads(result.stdout)["models"][0]

    daemon = make_daemon()
    status, row = check()
    assert (status, row["verdict"], row["usable_bytes"]) == (1, "too_large", 328 * MIB)
    assert [text.split()[0] for text in row["would_fit"]] == ["c", "ctk", "ngl"]
    for suggestion in row["would_fit"]:
        status, better = check(**dict(re.findall(r"(\w+) = (\w+)", suggestion)))
        assert (status, better["verdict"]) == (0, "fits")
    assert re.search(r"gpu/chat +\d+ MiB +\d+ MiB +\d+ MiB +328 MiB +fits", daemon.cli("check").stdout)
    assert not daemon.state.exists()


def test_a_trimmed_context_is_fine_and_shown(start, vulkan):
    daemon = start(servers={"gpu": vulkan(f"[chat]\nmodel = {CHAT}\nwarmup = false\n", vram_reserve="1700MiB")})
    assert daemon.admin("load", model="chat").status_code == 200
    model = daemon.model("gpu/chat")
    assert model["context_length"] < 8192
    assert model["notes"] == [f"context trimmed from 8192 to {model['context_length']} to fit"]


def test_memory_held_by_another_program_is_named_and_nothing_is_evicted(start, vulkan, card):
    daemon = start(servers={"gpu": vulkan(presets("tiny", chat=CHAT_4K), vram_wait="200ms")}, env=card.env)
    daemon.admin("load", model="tiny").raise_for_status()
    card.set(used_mib=1900)
    card.hold(4242, 1800, name="blender")
    pid = daemon.pid("gpu/tiny")
    reply = daemon.chat("chat")
    assert error_of(reply) == (503, "vram_busy")
    assert "blender (pid 4242, 1800 MiB)" in reply.text
    assert daemon.pid("gpu/tiny") == pid


def test_a_spill_that_another_program_causes_is_shown_until_the_next_load(start, vulkan, card):
    chat = CHAT_4K | {"warmup": "false"}
    daemon = start(servers={"gpu": vulkan(presets(chat=chat), vram_reserve="100MiB")}, env=card.env)
    card.set(used_mib=2048 - 100 - daemon.need_bytes("chat") // MIB + 11)  # which is 5% of its weights and cache
    daemon.admin("load", model="chat").raise_for_status()
    assert "up to 5% of it is in system RAM" in daemon.cli("status").stdout
    card.set(used_mib=0)
    daemon.admin("unload", model="chat").raise_for_status()
    daemon.admin("load", model="chat").raise_for_status()
    assert daemon.model("gpu/chat")["notes"] == []


def test_a_client_that_leaves_while_memory_is_awaited_causes_no_load(start, vulkan, card):
    daemon = start(servers={"gpu": vulkan(presets("a", "b"), vram_wait="1m")}, env=card.env)
    card.set(used_mib=2048)
    with daemon.unread_chat("a"):
        eventually(lambda: [waiter["code"] for waiter in daemon.status()["queue"]] == ["memory"])
    daemon.wait_for_queue(0)
    card.set(used_mib=0)
    daemon.admin("load", model="b").raise_for_status()
    assert "gpu/a: loading" not in daemon.log


def load_and_have_measured(daemon, card, gate, model, size_mib):
    """Loads a model that waits at `gate`, and returns once the daemon has measured it at `size_mib`."""
    loading = in_background(daemon.admin, "load", model=model)
    card.hold(eventually(lambda: daemon.pid(f"gpu/{model}")), size_mib)
    gate.open()
    loading.result().raise_for_status()
    eventually((daemon.state / "measurements.json").exists)


def test_a_load_waits_for_late_memory_to_reach_a_level(start, vulkan, card, load_gate):
    gate = load_gate()
    models = presets("b", "c", a=gate.options)
    daemon = start(servers={"gpu": vulkan(models, vram_reserve="100MiB", vram_wait="100ms")}, env=card.env)
    # The daemon measures a model just after its load, and must not take the 2000 MiB below for the model's size.
    load_and_have_measured(daemon, card, gate, "a", 300)
    card.hold(daemon.pid("gpu/a"), 2000)
    card.set(used_mib=2000)
    loading = in_background(daemon.admin, "load", model="b")
    eventually(lambda: daemon.model("gpu/a")["state"] == "unloaded")
    throughout(lambda: not daemon.children(), 1)
    card.set(used_mib=1000)  # above where it began, and enough
    assert loading.result().json() == {"loaded": "gpu/b"}
    assert daemon.admin("load", model="c").status_code == 200  # with no change at all


def test_a_suspended_card_only_looks_empty_and_a_spill_is_shown(start, vulkan, card):
    daemon = start(servers={"gpu": vulkan(presets("a"))}, env=card.env)
    daemon.admin("load", model="a").raise_for_status()
    pid = daemon.pid("gpu/a")
    expected = daemon.model("gpu/a")["memory_bytes"]
    card.hold(pid, 1, gtt_mib=100)
    card.set(used_mib=5, power="suspended")
    server = daemon.server("gpu")
    assert (server["state"], server["memory"]["suspended"], server["memory"]["models_bytes"]) == ("up", True, expected)
    card.set(used_mib=5)
    assert daemon.server("gpu")["state"] == "degraded"
    assert "100 MiB of it to system RAM" in daemon.cli("status").stdout


def test_measured_use_corrects_the_estimate_and_outlives_a_restart(start, vulkan, card, load_gate):
    gate = load_gate()
    daemon = start(servers={"gpu": vulkan(presets(a=gate.options))}, env=card.env)
    load_and_have_measured(daemon, card, gate, "a", 1500)
    daemon.stop()
    reply = daemon.start().chat("a")
    assert error_of(reply) == (422, "model_too_large")
    assert "needs 1500 MiB" in reply.text


def test_a_model_that_fit_would_shrink_gets_its_reserve_and_is_not_measured_without_it(start, vulkan, card, load_gate):
    gate = load_gate()
    server = vulkan(presets("a", b=gate.options), vram_reserve="500MiB", models_max=2)
    daemon = start(servers={"gpu": server}, env=card.env)
    daemon.admin("load", model="a").raise_for_status()
    size_mib = daemon.model("gpu/a")["memory_bytes"] // MIB
    card.set(used_mib=2048 - size_mib - 490)  # b would fit beside a, but --fit would find less than the reserve free
    loading = in_background(daemon.admin, "load", model="b")
    eventually(lambda: daemon.model("gpu/a")["state"] == "unloaded")
    card.set(used_mib=0)
    card.hold(eventually(lambda: daemon.pid("gpu/b")), size_mib // 2)
    card.set(used_mib=2048 - 500)  # as --fit leaves a card on which it had to shrink the model
    gate.open()
    loading.result().raise_for_status()
    throughout(lambda: not (daemon.state / "measurements.json").exists(), 0.3)


def test_the_draft_of_a_model_in_ram_needs_room_on_its_own_card(start, vulkan, card):
    drafted = {"device": "none", "model-draft": CHAT, "device-draft": "Vulkan0"}
    daemon = start(servers={"gpu": vulkan(presets(a=drafted), vram_wait="100ms")}, env=card.env)
    card.set(used_mib=1950)
    assert error_of(daemon.chat("a")) == (503, "vram_busy")


def test_the_card_of_a_draft_is_waited_for_and_its_holder_is_named(start, vulkan, card):
    drafted = {"device": "none", "model-draft": TINY, "device-draft": "Vulkan0"}
    daemon = start(servers={"gpu": vulkan(presets(a=drafted), vram_wait="100ms")}, env=card.env)
    card.hold(4242, 2048, name="blender")
    card.set(used_mib=2048)
    assert "blender" in daemon.admin("load", model="a").text
    daemon.reload(servers={"gpu": vulkan(presets(a=drafted), vram_wait="30s")})
    loading = in_background(daemon.admin, "load", model="a")
    throughout(lambda: not loading.done(), 1)
    card.set(used_mib=0)
    assert loading.result().status_code == 200


def test_a_failed_load_is_shown_only_until_the_model_has_loaded(start, vulkan, card):
    daemon = start(servers={"gpu": vulkan(presets("a"), vram_wait="100ms")}, env=card.env)
    card.set(used_mib=2048)
    daemon.admin("load", model="a", wait=False).raise_for_status()
    eventually(lambda: daemon.status()["actions"][0]["error"])
    card.set(used_mib=0)
    daemon.admin("load", model="a").raise_for_status()
    assert daemon.status()["actions"] == []


def test_a_load_waits_while_a_draft_is_loaded_onto_its_card(start, vulkan, card, load_gate):
    gate = load_gate()
    drafted = {"device": "none", "model-draft": TINY, "device-draft": "Vulkan0"} | gate.options
    daemon = start(servers={"one": vulkan(presets(a=drafted)), "two": vulkan(presets("b"))}, env=card.env)
    first = in_background(daemon.admin, "load", model="a")
    eventually(lambda: daemon.pid("one/a"))
    second = in_background(daemon.admin, "load", model="b")
    eventually(lambda: daemon.server("two")["waiting"] or second.done())
    throughout(lambda: daemon.model("two/b")["state"] == "unloaded", 1)
    gate.open()
    assert (first.result().status_code, second.result().status_code) == (200, 200)


def test_a_gpu_server_that_finds_no_gpu_is_down_and_a_cpu_server_sees_none(start, vulkan):
    daemon = start(
        servers={"gpu": gpu(presets("a"), require_gpu=True), "cpu": cpu(presets("big"), env=VULKAN)},
        llama_server=str(conda_llama_server()),
    )
    assert error_of(reply := daemon.chat("a")) == (503, "no_target")
    assert "lists no GPU" in reply.text
    assert daemon.server("gpu")["state"] == "down"
    assert served_by(daemon.chat("big")) == "cpu/big"
    assert not find_build(str(conda_llama_server()), daemon.children()[0].environ()).list_gpus()


@pytest.mark.parametrize("when_full", ["echo '  CUDA0: A card (0 MiB, 0 MiB free)'", "exit 134"], ids=["0/0", "crash"])
def test_a_card_that_is_too_full_to_list_is_still_ours_to_swap_on(start, tmp_path, when_full):
    """The real server runs behind a script, which lists a card that is full while the process in `holder` lives."""
    holder = tmp_path / "holder"
    script = tmp_path / "llama-server"
    lines = [
        "#!/bin/sh",
        f'[ "$1" = --list-devices ] || exec {llama_server()} "$@"',
        f'if kill -0 "$(cat {holder})"; then {when_full}; exit; fi',
        "echo '  CUDA0: A card (8192 MiB, 8000 MiB free)'",
    ]
    put(script, "\n".join(lines))
    script.chmod(0o755)

    def servers(*names, **env):
        return {"gpu": gpu(presets(*names), llama_server=str(script), vram_reserve="0MiB", vram_wait="100ms", env=env)}

    daemon = start(servers=servers("a", "b"))
    assert served_by(daemon.chat("a")) == "gpu/a"
    put(holder, daemon.pid("gpu/a"))
    assert served_by(daemon.chat("b")) == "gpu/b"

    put(holder, daemon.pid("gpu/b"))
    daemon.reload(servers=servers("a", "b", "c"))
    assert served_by(daemon.chat("c")) == "gpu/c"
    memory = daemon.server("gpu")["memory"]
    assert (memory["device"], memory["total_bytes"]) == ("A card", 8192 * MIB)

    put(holder, daemon.pid("gpu/c"))
    daemon.reload(servers=servers("a", "b", "c", OMP_NUM_THREADS="1"))  # which probes the build afresh
    assert ("fit could not be checked" in daemon.log) == (when_full == "exit 134")
    assert served_by(daemon.chat("a")) == "gpu/a"


def test_a_server_whose_listing_crashes_with_no_model_of_ours_loaded_is_down(start, tmp_path):
    listing = tmp_path / "listing"
    script = tmp_path / "llama-server"
    put(listing, "  CUDA0: A card (8192 MiB, 8000 MiB free)")
    put(script, f'#!/bin/sh\n[ "$1" = --list-devices ] && exec cat {listing}\nexec {llama_server()} "$@"')
    script.chmod(0o755)
    daemon = start(servers={"gpu": gpu(presets("a"), llama_server=str(script), vram_wait="100ms")})
    eventually(lambda: daemon.server("gpu")["memory"])
    listing.unlink()
    assert error_of(daemon.chat("a")) == (503, "no_target")
    eventually(lambda: "cannot list its GPUs" in (daemon.server("gpu")["reason"] or ""))


def test_the_log_of_a_real_build_is_read_for_the_address_of_its_device(vulkan):
    build = find_build(str(conda_llama_server()), VULKAN)
    assert build.addresses_of(build.list_gpus()) == {"Vulkan0": "unknown id"}  # the software device is on no bus


def test_a_cpu_model_is_held_to_the_cgroups_limit(start, card):
    put(card.proc / "self/cgroup", "0::/ours")
    put(card.sys / "fs/cgroup/ours/memory.max", 300 * MIB)
    models = f"[*]\nthreads = 1\n[tiny]\nmodel = {TINY}\nc = 2048\n[chat]\nmodel = {CHAT}\nfit-ctx = 512\n"
    daemon = start(servers={"cpu": cpu(models)}, env=card.env)
    assert served_by(daemon.chat("tiny")) == "cpu/tiny"
    assert error_of(reply := daemon.chat("chat")) == (422, "model_too_large")
    assert "300 MiB is usable" in reply.text  # a short context would fit, but --fit does not see the limit


def test_a_cpu_model_may_be_trimmed_to_the_reserve(make_daemon):
    reserve = f"{psutil.virtual_memory().total // MIB - 300}MiB"
    daemon = make_daemon(servers={"cpu": cpu(f"[chat]\nmodel = {CHAT}\nfit-ctx = 512\n", vram_reserve=reserve)})
    (checked,) = daemon.cli_json("check")["models"]
    assert checked["verdict"] == "trimmed"
    assert checked["context_length"] < checked["trained_context"]


def test_a_reload_warns_of_a_new_preset_that_cannot_fit(start, vulkan):
    daemon = start(servers={"gpu": vulkan(presets("a"), vram_reserve="1948MiB")})
    daemon.configure(servers={"gpu": vulkan(presets("a", large={"model": CHAT}), vram_reserve="1948MiB")})
    result = daemon.cli("reload")
    assert (result.returncode, "gpu.ini:11: warning: large does not fit" in result.stdout) == (0, True), result.stdout
