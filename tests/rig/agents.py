"""Agents on the real llama-server: answers that really end in a tool call, and loads that are really slow."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# A preset's options. With this template a tool call begins with one token, which the tiny model can be made to write.
CALLS_TOOLS = {"chat-template-file": Path(__file__).with_name("tool_template.jinja")}
END_OF_TURN = 2  # SmolLM2's token
SCHEMA = {"type": "object", "properties": {}}
# Without this bias, the model pads the call with as many spaces as the grammar allows.
_PUNCTUATION = [[mark, 40] for mark in '{":,~']
FORCED = {"temperature": 0, "logit_bias": [["@", 60], ["}", 50], *_PUNCTUATION, [END_OF_TURN, 100]]}


def tool_call_body(model, task, **fields):
    """Returns a chat request whose answer is one call of the tool `look`."""
    return {
        "model": model,
        "messages": [{"role": "user", "content": task}],
        "tools": [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "max_tokens": 40,
        **FORCED,
        **fields,
    }


@contextmanager
def slowed_loads(pid, seconds):
    """Stops each new descendant of this process that loads a model, for so long. Yields the list of them."""
    parent = psutil.Process(pid)
    seen = set(parent.children(recursive=True))
    loads = []
    is_over = threading.Event()

    def hold(child):
        with suppress(psutil.Error):
            child.suspend()
            is_over.wait(seconds)
            child.resume()

    def watch():
        while not is_over.is_set():
            for child in set(parent.children(recursive=True)) - seen:
                if _loads_a_model(child):
                    seen.add(child)
                    loads.append(child)
                    threading.Thread(target=hold, args=[child]).start()
            time.sleep(0.01)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield loads
    finally:
        is_over.set()
        watcher.join()


def _loads_a_model(process):
    with suppress(psutil.Error):
        return {"--model", "--port"} <= set(process.cmdline())
    return False


def remember_slow_loads(daemon, seconds, targets=("gpu/a", "gpu/b")):
    daemon.state.mkdir()
    models = {target: {"loads": [seconds] * 5} for target in targets}
    (daemon.state / "swap_costs.json").write_text(json.dumps({"version": 1, "models": models}))
    return daemon
