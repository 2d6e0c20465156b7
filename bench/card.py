"""The memory guard, swaps and speed on a real GPU, with a model of the size that a 16 GiB card holds one of.

It needs a llama-server that was built for the card, an idle card of 24 GiB or more, and 30 GiB of disk.
"""

import argparse
import os
import signal
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path

from bench import rivals
from bench.agents import calling_a_tool, in_a_long_conversation, run_agents
from bench.large_model import CACHE_BYTES_PER_TOKEN, write_large_model
from bench.measuring import Endpoint, child_of, compare_next_turns, in_turns, report, there_and_back
from bench.workshop import print_row
from llamasup.config.units import GIB, MIB
from llamasup.demo.models import tiny_model
from llamasup.llama.build import find_build
from llamasup.llama.environment import clean_environment
from tests.rig import parts
from tests.rig.agents import CALLS_TOOLS
from tests.rig.daemon import Daemon, chat_body, error_of, gpu, is_whole, need_bytes_of, presets, text_of
from tests.rig.ports import free_port
from tests.rig.storm import counting_children, swap_storm
from tests.rig.waiting import eventually

SMALL_CARD_BYTES = 16 * GIB
AGENTS_SECONDS = 60
FULL_CARD_BYTES = 200 * MIB  # free, which is less than a CUDA context takes
BUFFERS_BYTES = 128 * MIB  # what the other program takes beside its weights and its cache
SETTLED_BYTES = 64 * MIB  # a driver's own use varies by about this much


def on_the_card(text, **settings):
    return {"gpu": gpu(text, env={}, require_gpu=True, **settings)}


def free_bytes():
    """Asks llama.cpp, which reads the card in another way than the daemon does."""
    (card,) = find_build(str(parts.llama_server()), clean_environment()).list_gpus()
    return card.free_bytes


def check(promise, seen, holds):
    print_row(promise, seen, "", "", "", "yes" if holds else "**no**")


def other_program(model, leaves_bytes):
    """Fills the card with a llama-server that the daemon does not know, until about so much is left."""
    tokens = max((free_bytes() - leaves_bytes - model.stat().st_size - BUFFERS_BYTES) // CACHE_BYTES_PER_TOKEN, 256)
    port = free_port()
    command = [parts.llama_server(), "--model", model, "--port", port, "--ctx-size", tokens, "--fit", "off"]
    return rivals.running([*command, "--parallel", 1, "--ubatch-size", 32], port, {})


def estimates(folder, model):
    sections = {
        "8k": {"model": model, "c": 8192},
        "32k": {"model": model, "c": 32768},
        "32k-q8": {"model": model, "c": 32768, "cache-type-k": "q8_0", "cache-type-v": "q8_0"},
    }
    with Daemon(folder, servers=on_the_card(presets(**sections))) as daemon:
        expected = {each["model"]: need_bytes_of(each) for each in daemon.cli_json("check")["models"]}
        for name in sections:
            text_of(daemon.chat(name, prompt="Rivers flow. " * 500))
            taken = daemon.model(f"gpu/{name}")["memory_bytes"]
            report(f"Memory that {name} takes; against the estimate", taken / MIB, expected[name] / MIB, "MiB")


def largest_context(folder, model):
    """A model with the largest `c` that `check` advises must load whole, and must still fit once it is measured."""
    with Daemon(folder, servers=on_the_card(presets(a={"model": model}))) as daemon:
        (checked,) = daemon.cli_json("check")["models"]
        tokens = checked["largest_c"]
        daemon.reload(servers=on_the_card(presets(a={"model": model, "c": tokens})))
        timings = daemon.chat("a", 50).json()["timings"]
        loaded = daemon.model("gpu/a")
        whole_bytes = need_bytes_of(checked) + (tokens - checked["context_length"]) * CACHE_BYTES_PER_TOKEN
        is_whole_model = loaded["memory_bytes"] > 0.99 * whole_bytes and not loaded["notes"]  # a layer is 2%
        seen = f"c = {tokens}; {loaded['memory_bytes'] // MIB} MiB; {timings['predicted_per_second']:.0f} tokens/s"
        check("The context that `check` advises loads whole", seen, is_whole_model)


def guard(folder, model):
    """Two of the usual models may be loaded at once, so that only memory keeps them apart."""
    usual = {"model": model, "c": 16384}
    text = presets(a=usual, b=usual, wide=usual | {"c": 73728}, huge=usual | {"c": 2**21})
    with Daemon(folder, servers=on_the_card(text, models_max=2, vram_wait="2s")) as daemon, ExitStack() as other:
        other_pid = other.enter_context(other_program(model, SMALL_CARD_BYTES)).pid
        left = f"{free_bytes() / GIB:.1f} GiB left"
        with counting_children(daemon) as counts:
            answers = [daemon.chat(name, stream=True) for name in "abab"]
        is_safe = all(map(is_whole, answers)) and max(counts) == 1
        check("Beside another program, two models take turns", f"{left}; at most {max(counts)} loaded", is_safe)
        resident = daemon.pid("gpu/b")
        for name, code in (("huge", "model_too_large"), ("wide", "vram_busy")):
            reply = daemon.chat(name)
            is_refused = error_of(reply)[1] == code and daemon.pid("gpu/b") == resident
            check(f"{code}, and nothing is evicted", reply.json()["error"]["message"], is_refused)
        check("That names the other program", f"pid {other_pid}", str(other_pid) in reply.text)
        other.close()
        reply = daemon.chat("wide")
        check("Once that has ended, the model loads", f"{reply.status_code}", reply.status_code == 200)


def fitting(folder, model):
    """llama.cpp's --fit shrinks the first two models, which would not fit whole beside the other program."""
    text = f"""
        [trimmed]
        model = {model}
        [spilled]
        model = {model}
        c = 40960
        [kept]
        model = {tiny_model(parts.MODELS)}
    """
    servers = on_the_card(text, keep_loaded=["kept"], vram_wait="2s")
    with other_program(model, SMALL_CARD_BYTES), Daemon(folder, servers=servers) as daemon:
        text_of(daemon.chat("kept"))
        kept_pid = daemon.pid("gpu/kept")
        for name in ("trimmed", "spilled"):
            speed = daemon.chat(name, 50).json()["timings"]["predicted_per_second"]
            notes = "; ".join(daemon.model(f"gpu/{name}")["notes"])
            is_shown = bool(notes) and daemon.pid("gpu/kept") == kept_pid
            check(f"A model is {name} beside a kept one", f"{notes}; {speed:.0f} tokens/s", is_shown)


def full_card(folder, model):
    """Too little is left for one more process to open the card, so llama.cpp can neither list it nor size a model."""
    usual = {"model": model, "c": 8192}
    with Daemon(folder, servers=on_the_card(presets(a=usual, b=usual), vram_wait="2s")) as daemon:
        text_of(daemon.chat("a"))
        with other_program(model, FULL_CARD_BYTES):
            left = f"{free_bytes() // MIB} MiB listed as free"
            reload = daemon.admin("reload")
            check("A reload works on a full card", left, reload.status_code == 200)
            reply = daemon.chat("b")
            is_clear = reply.status_code == 200 or error_of(reply)[1] == "vram_busy"
            check("A swap there works, or is refused", reply.text[:200], is_clear)
        check("Once there is room, it works", "", daemon.chat("b").status_code == 200)


def giving_back(folder, model):
    def is_all_free():
        return free_bytes() > free_at_first - SETTLED_BYTES

    free_at_first = free_bytes()
    with Daemon(folder, servers=on_the_card(presets(a={"model": model, "c": 16384}))) as daemon:
        with daemon.stream("a", 1000) as lines:
            events = list(islice(lines, 100))
            os.kill(daemon.pid("gpu/a"), signal.SIGKILL)
            began = time.monotonic()
            events += lines
        is_continued = events[-1] == "data: [DONE]" and daemon.loads() == 2 and '{"error"' not in "".join(events)
        check("A stream outlives its model's crash", f"whole {time.monotonic() - began:.1f} s later", is_continued)
        began = time.monotonic()
        daemon.admin("lend").raise_for_status()
        check("`lend` returns with the card empty", f"in {time.monotonic() - began:.1f} s", is_all_free())
        daemon.admin("reclaim").raise_for_status()
        text_of(daemon.chat("a"))
        daemon.kill()
        eventually(lambda: not daemon.processes())
        check("A killed daemon leaves the card empty", "", eventually(is_all_free))


def swap(folder, model):
    both = presets(a={"model": model, "c": 16384}, b={"model": model, "c": 16384})
    with Daemon(folder, servers=on_the_card(both)) as daemon, rivals.bare_router(folder, both, {}) as bare:
        measures = there_and_back(Endpoint(daemon.url)), there_and_back(Endpoint(bare.url, Connection="close"))
        report("One swap; against the bare router", *in_turns(5, *measures), "ms", at_most=1.1)


def streaming(folder, model):
    with Daemon(folder, servers=on_the_card(presets(a={"model": model}))) as daemon:
        text_of(daemon.chat("a"))
        ours = Endpoint(daemon.url)
        child = child_of(daemon)()
        body = chat_body("a", 100, stream=True)
        rates = in_turns(7, lambda: 100 / ours.ask(body), lambda: 100 / child.ask(body))
        report("Streaming; against the child itself", *rates, "tokens/s", at_least=0.98)


def one_token(folder, model):
    text = presets(a={"model": model})
    with Daemon(folder, servers=on_the_card(text)) as daemon, rivals.bare_router(folder, text, {}) as bare:
        ours = Endpoint(daemon.url)
        theirs = Endpoint(bare.url, Connection="close")
        body = chat_body("a", 1)
        times = in_turns(200, lambda: 1000 * ours.ask(body), lambda: 1000 * theirs.ask(body))
        report("One token; against the bare router", *times, "ms", at_most=1.0)


def next_turn(folder, model):
    both = presets(chat={"model": model, "c": 32768}, other={"model": tiny_model(parts.MODELS)})
    daemon = Daemon(folder, servers=on_the_card(both), limits={"client_timeout": "1h"})
    with daemon, rivals.bare_router(folder, both, {}) as bare:
        ours = Endpoint(daemon.url)
        theirs = Endpoint(bare.url, Connection="close")
        for tokens in (8000, 30000):
            compare_next_turns(ours, theirs, tokens)


def storm(folder, model):
    usual = {"model": model, "c": 8192}
    with Daemon(folder, servers=on_the_card(presets(a=usual, b=usual, c=usual))) as daemon:
        began = time.monotonic()
        whole = sum(map(is_whole, swap_storm(lambda name: daemon.chat(name, 60, stream=True), "abc")))
        seen = f"{whole} whole, {daemon.loads()} loads, {time.monotonic() - began:.0f} s"
        check("Swap storm of 96", seen, whole == 96)


def agents(folder, model):
    compare_agents(folder, model, "Two agents with short prompts", calling_a_tool, context_length=16384)


def long_agents(folder, model):
    for tokens in (8000, 24000):
        work = f"Two agents from {tokens:,} tokens on"
        bodies_for = partial(in_a_long_conversation, tokens=tokens)
        compare_agents(folder / str(tokens), model, work, bodies_for, context_length=32768)


def compare_agents(folder, model, work, bodies_for, context_length):
    """Two agents make tool calls of 2 s, and each load takes what it really takes."""

    def turns_and_loads(url, pid):
        each, loads = run_agents(url, pid, bodies_for, load_seconds=0, tool_seconds=2, seconds=AGENTS_SECONDS)
        return sum(map(len, each)), loads

    usual = {"model": model, "c": context_length, **CALLS_TOOLS}
    both = presets(a=usual, b=usual)
    with Daemon(folder, servers=on_the_card(both)) as daemon:
        our_turns, our_loads = turns_and_loads(daemon.url, daemon.process.pid)
    with rivals.bare_router(folder, both, {}) as bare:
        their_turns, their_loads = turns_and_loads(bare.url, bare.pid)
    report(f"{work}; against the bare router", our_turns, their_turns, "turns")
    report("Their loads", our_loads, their_loads, "loads")


ALL = (
    estimates,
    largest_context,
    guard,
    fitting,
    full_card,
    giving_back,
    swap,
    streaming,
    one_token,
    next_turn,
    storm,
    agents,
    long_agents,
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server", type=Path)
    parser.add_argument("--only", nargs="+", choices=[measure.__name__ for measure in ALL])
    arguments = parser.parse_args()
    os.environ["LLAMASUP_TEST_BUILD"] = str(arguments.llama_server.absolute())
    print_row("Work", "llamasup", "Other", "Ratio", "Goal", "Met", is_heading=True)
    with tempfile.TemporaryDirectory(prefix="llamasup-bench-") as scratch:
        large_model = write_large_model(Path(scratch, "large.gguf"))
        for measure in ALL:
            if not arguments.only or measure.__name__ in arguments.only:
                measure(Path(scratch, measure.__name__), large_model)
