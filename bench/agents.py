"""Two agents with a model each and room for one, through llamasup, the bare router, and Ollama if it is on PATH.

Each answer ends in a real tool call, and the agent's next request comes when that call is over. Loads are made slow by
stopping the process that loads.
"""

import argparse
import time
from itertools import count, repeat
from statistics import mean

import httpx

from bench import rivals
from bench.workshop import print_row, scratch, tiny_model
from tests.rig.agents import CALLS_TOOLS, slowed_loads, tool_call_body
from tests.rig.daemon import CHAT_PATH, Daemon, chat_body, gpu, presets
from tests.rig.talk import words
from tests.rig.waiting import in_background

MODELS = ("a", "b")
TOKENS_OF_A_CALL = 23  # about as many as the forced tool call has
TOKENS_OF_A_RESULT = 200


def work(url, bodies, tool_seconds, until):
    """Returns how long each of one agent's turns took, of those that ended in time."""
    turns = []
    with httpx.Client(timeout=300, trust_env=False, headers={"Connection": "close"}) as http:
        while (began := time.monotonic()) < until:
            body = next(bodies)
            answer = http.post(url + CHAT_PATH, json=body).raise_for_status().json()
            assert "tools" not in body or answer["choices"][0]["finish_reason"] == "tool_calls"
            if time.monotonic() < until:
                turns.append(time.monotonic() - began)
            time.sleep(tool_seconds)
    return turns


def run_agents(url, pid, bodies_for, *, load_seconds, tool_seconds, seconds):
    """Returns how long the turns of each agent took, and how many loads there were."""
    with slowed_loads(pid, load_seconds) as loads:
        until = time.monotonic() + seconds
        agents = [in_background(work, url, bodies_for(model), tool_seconds, until) for model in MODELS]
        time.sleep(seconds)
        load_count = len(loads)
        return [agent.result() for agent in agents], load_count


def measure(name, url, pid, given, bodies_for):
    each, loads = run_agents(
        url, pid, bodies_for, load_seconds=given.load, tool_seconds=given.tool, seconds=given.seconds
    )
    turns = [seconds for of_one in each for seconds in of_one]
    shares = " + ".join(str(len(of_one)) for of_one in each)
    print_row(name, shares, str(loads), f"{len(turns) / loads:.1f}", f"{mean(turns):.1f} s", f"{max(turns):.1f} s")


def calling_a_tool(model):
    """Repeats one short request, so that a swap costs only its load."""
    return repeat(tool_call_body(model, f"The task of {model}"))


def in_a_long_conversation(model, tokens):
    """Yields the turns of a conversation that starts with about so many tokens, and grows by a tool's result each."""
    body = tool_call_body(model, words(tokens, seed=model))
    for turn in count():
        yield body
        call = {"id": f"call-{turn}", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        body["messages"] += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": words(TOKENS_OF_A_RESULT, seed=turn)},
        ]


def writing_text(model):
    return repeat(chat_body(model, TOKENS_OF_A_CALL))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--load", type=float, default=4, metavar="SECONDS")
    parser.add_argument("--tool", type=float, default=2, metavar="SECONDS")
    parser.add_argument("--seconds", type=float, default=180, help="for each contender")
    given = parser.parse_args()
    print_row("Through", "Turns", "Loads", "Turns for each load", "Mean turn", "Longest turn", is_heading=True)
    with scratch() as folder:
        files = {model: tiny_model(seed) for seed, model in enumerate(MODELS)}
        text = presets(**{model: {"model": file, **CALLS_TOOLS} for model, file in files.items()})
        with Daemon(folder, servers={"gpu": gpu(text)}) as daemon:
            measure("llamasup", daemon.url, daemon.process.pid, given, calling_a_tool)
        with rivals.bare_router(folder, text) as bare:
            measure("The bare router", bare.url, bare.pid, given, calling_a_tool)
        if rivals.is_installed("ollama"):  # it cannot be made to call a tool, so it writes as many tokens of text
            with rivals.ollama(folder, files) as ollama:
                measure("Ollama", ollama.url, ollama.pid, given, writing_text)


if __name__ == "__main__":
    main()
