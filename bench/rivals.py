"""The programs that llamasup is measured against, on loopback, with their cloud and telemetry features off."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import httpx
import yaml

from llamasup.llama.environment import clean_environment
from tests.rig.parts import NO_GPU, llama_server
from tests.rig.ports import free_port
from tests.rig.waiting import eventually


@dataclass
class Running:
    url: str
    pid: int
    ready_seconds: float


@contextmanager
def running(command, port, env, ready_path="/health"):
    def is_ready():
        assert process.poll() is None, f"{command[0]} exited"
        with suppress(httpx.TransportError):
            return http.get(url + ready_path).status_code == 200

    url = f"http://127.0.0.1:{port}"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with httpx.Client(trust_env=False) as http:
        began = time.monotonic()
        with subprocess.Popen(
            list(map(str, command)), env=clean_environment() | env, start_new_session=True, **quiet
        ) as process:
            try:
                eventually(is_ready, 120)
                yield Running(url, process.pid, time.monotonic() - began)
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)


def bare_router(folder, presets, env=NO_GPU):
    (folder / "empty").mkdir(parents=True, exist_ok=True)
    (folder / "bare.ini").write_text(presets)
    port = free_port()
    command = [llama_server(), "--port", port, "--models-preset", folder / "bare.ini", "--models-max", 1, "--offline"]
    return running(command, port, {**env, "LLAMA_CACHE": str(folder / "empty")})


def small_server(*arguments):
    port = free_port()
    return running([sys.executable, "-m", "bench.small_servers", port, *arguments], port, {})


def is_installed(program):
    return bool(shutil.which(program))


@contextmanager
def ollama(folder, models):
    """`models` are GGUF files by name."""
    port = free_port()
    env = {"HOME": str(folder), "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
    env |= {"OLLAMA_MAX_LOADED_MODELS": "1", "OLLAMA_NUM_PARALLEL": "4", "OLLAMA_CONTEXT_LENGTH": "512"}
    with running(["ollama", "serve"], port, env, "/api/version") as server:
        for name, path in models.items():
            (folder / "Modelfile").write_text(f"FROM {path}\nPARAMETER num_thread 1\n")
            create = ["ollama", "create", name, "-f", folder / "Modelfile"]
            subprocess.run(create, env=clean_environment() | env, check=True, capture_output=True)
        yield server


def litellm(folder, upstream_url, key):
    model = {"model_name": "m", "litellm_params": {"model": "openai/m", "api_base": upstream_url, "api_key": "none"}}
    (folder / "litellm.yaml").write_text(
        yaml.safe_dump({"model_list": [model], "litellm_settings": {"telemetry": False}})
    )
    port = free_port()
    command = ["litellm", "--config", folder / "litellm.yaml", "--host", "127.0.0.1", "--port", port]
    offline = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "BLOG_POSTS", "POLICY_TEMPLATES")
    env = {"HOME": str(folder), "LITELLM_TELEMETRY": "False", "LITELLM_MASTER_KEY": key} | {
        f"LITELLM_LOCAL_{name}": "True" for name in offline
    }
    return running(command, port, env, "/health/liveliness")
