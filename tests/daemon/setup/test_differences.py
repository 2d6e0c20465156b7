"""Runs a hand-made unit's command, and then the config that was made from it, and compares what clients get."""

import os
import shlex
import signal
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest

from tests.rig.daemon import CHAT_PATH, LLAMASUP, chat_body
from tests.rig.parts import llama_server
from tests.rig.ports import free_port
from tests.rig.waiting import eventually

KEY = "the-old-key"
FILES = {
    "presets.ini": "[*]\nc = 512\n[first]\nmodel = one.gguf\nalias = other-name\n[second]\nmodel = dir/loose.gguf\n",
    "options.ini": "[loose]\nc = 256\n",
    "cached.ini": "[short]\nhf = acme/Tiny-GGUF:Q8_0\nc = 512\n",
    "keys": f"{KEY}\n",
}
# Each is the variables, and the arguments after the port.
SHAPES = {
    "one model": ("", "-m one.gguf -c 512"),
    "one model with an alias": ("", "--model one.gguf --alias coder --ctx-size 512 --parallel 2"),
    "one model from the cache": ("", "-hf acme/Tiny-GGUF:Q8_0 --offline -c 512"),
    "one model by variables": ("LLAMA_ARG_MODEL=one.gguf LLAMA_ARG_CTX_SIZE=512", ""),
    "one model with a key": ("", f"-m one.gguf -c 512 --api-key {KEY} --metrics"),
    "one model on the CPU": ("", "-m one.gguf -c 512 -ngl 0 --temp 0 -n 3"),
    "an embedding model": ("", "-m one.gguf -c 512 --embeddings --pooling mean"),
    "presets": ("", "--models-preset presets.ini --models-max 2"),
    "presets with a key file": ("", "--models-preset presets.ini --api-key-file keys"),
    "a folder": ("", "--models-dir dir -c 512"),
    "a folder and its options": ("", "--models-dir dir --models-preset options.ini"),
    "a preset of a cached model": ("", "--models-preset cached.ini --offline"),
}
QUICK = ("one model", "a folder and its options")


@contextmanager
def serving(home, command, port, variables=()):
    env = home.env | dict(word.split("=") for word in variables)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(command, env=env, cwd=home.folder, start_new_session=True, **quiet)
    headers = {"Authorization": f"Bearer {KEY}"}
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=60, trust_env=False) as client:
            eventually(lambda: is_up(client))
            yield client
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def is_up(client):
    with suppress(httpx.TransportError):
        return client.get("/health").is_success
    return False


def names_on(client):
    return sorted(entry["id"] for entry in client.get("/v1/models").json()["data"])


def what_works(client, names):
    """Returns the answer to each request that succeeds. A stranger is one with a wrong key."""
    answers = {}
    for name in (*names, "other-name", "any name at all", None):
        named = {"model": name} if name else {}
        body = {key: value for key, value in chat_body(name, cache_prompt=False).items() if value is not None}
        chat = client.post(CHAT_PATH, json=body)
        if chat.is_success:
            answers["chat", name] = chat.json()["choices"][0]["message"]["content"]
            answers["context", name] = context_in(client.get("/props", params=named if name in names else {}))
        vector = client.post("/v1/embeddings", json={"input": "Hello", **named})
        if vector.is_success:
            answers["embedding", name] = [round(each, 3) for each in vector.json()["data"][0]["embedding"][:4]]
    answers["stranger"] = client.post(CHAT_PATH, json={}, headers={"Authorization": "Bearer wrong"}).status_code == 401
    return answers


def context_in(props):
    return props.json().get("default_generation_settings", {}).get("n_ctx")


@pytest.mark.parametrize(
    "shape", [pytest.param(each, marks=[] if each in QUICK else pytest.mark.slow) for each in SHAPES]
)
def test_whatever_worked_against_the_old_unit_still_works(home, shape):
    variables, arguments = SHAPES[shape]
    port = free_port()
    for name, text in FILES.items():
        home.write(name, text)
    home.add_model("one.gguf")
    home.add_model("dir/loose.gguf")
    if "cache" in shape:
        home.add_to_hub("acme/Tiny-GGUF", "tiny-Q8_0.gguf")
    command = f"{llama_server()} --port {port} --threads 1 {arguments}"
    with serving(home, shlex.split(command), port, variables.split()) as old:
        names = names_on(old)
        before = what_works(old, names)
    assert len(before) > 2

    home.add_unit("llama-server.service", f"Environment={variables}", f"ExecStart={command}")
    home.init("--listen", f"127.0.0.1:{free_port()}")
    with serving(home, [*LLAMASUP, "serve"], port) as new:
        assert names_on(new) == names
        assert what_works(new, names).items() >= before.items()
