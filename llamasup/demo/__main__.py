"""Runs a GPU server and a CPU server on small real models until Ctrl-C, for `./install.sh --demo`."""

import json
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from llamasup import daemon
from llamasup.config.loader import load_settings
from llamasup.config.locations import download_cache
from llamasup.demo.models import chat_model, tiny_model
from llamasup.errors import LlamasupError
from llamasup.llama.build import find_build
from llamasup.llama.environment import clean_environment
from llamasup.llama.install import BUILD, fetch_llama_cpp
from llamasup.system.logs import start_logging

_CONFIG = """\
# The demo writes this file at every start. Its presets are yours to edit: try that, and `llamasup reload`.
listen: 127.0.0.1:{port}
llama_server: {binary}
state_dir: state
pause: {{linger: 5s}}
servers:
  gpu: {{device: gpu, port: {gpu_port}, presets: gpu.ini, require_gpu: false, vram_reserve: 256MiB}}
  cpu: {{device: cpu, port: {cpu_port}, presets: cpu.ini}}
"""
_GPU_PRESETS = """\
[*]
c = 4096

[chat]
model = {chat}

; Random weights: it talks nonsense, but shows a swap.
[tiny]
model = {tiny}
"""
_CPU_PRESETS = """\
; Stands in for the big background model, and is frozen while the GPU server is in use.
[chat-cpu]
model = {chat}
c = 4096
threads = 1
"""


def demo(
    port: Annotated[int, typer.Option(min=1, max=65533, help="The main port. The next two are the servers'.")] = 2000,
    folder: Annotated[Path, typer.Option(help="For the config, presets and state.")] = Path(".demo"),
) -> None:
    """Run llamasup with both routers on small real models."""
    try:
        config = _prepare(folder.absolute(), port)
        start_logging(verbose=False)
        daemon.run(lambda: load_settings(config), lambda: _say_how_to_try(config, port))
    except LlamasupError as error:
        sys.exit(f"llamasup: {error}")


def _prepare(folder: Path, port: int) -> Path:
    binary = _llama_server()
    print("==> Preparing two small models (a 270 MB download, the first time)", flush=True)
    try:
        paths = {"chat": chat_model(download_cache() / "models"), "tiny": tiny_model(download_cache() / "models")}
    except OSError as error:
        raise LlamasupError(f"cannot fetch the demo's model from Hugging Face: {error}") from None
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in (("gpu.ini", _GPU_PRESETS), ("cpu.ini", _CPU_PRESETS)):
        if not (folder / name).exists():
            (folder / name).write_text(text.format(**paths))
    config = folder / "llamasup.yaml"
    config.write_text(_CONFIG.format(port=port, gpu_port=port + 1, cpu_port=port + 2, binary=json.dumps(str(binary))))
    return config


def _llama_server() -> Path:
    if shutil.which("llama-server") or shutil.which("llama"):
        try:
            binary = find_build("llama-server", clean_environment()).binary
        except LlamasupError as error:
            print(f"==> {error}")
        else:
            print(f"==> Using {binary}", flush=True)
            return binary
    print(f"==> Fetching llama.cpp {BUILD} into {download_cache()} (1 GB on disk, the first time)", flush=True)
    return fetch_llama_cpp(download_cache())


def _say_how_to_try(config: Path, port: int) -> None:
    body = {"model": "chat", "messages": [{"role": "user", "content": "What is the capital of France?"}]}
    command = shlex.join([str(Path(sys.executable).with_name("llamasup")), "status", "--config", str(config)])
    print(
        "\n==> Ready. In another terminal:\n",
        f"curl http://127.0.0.1:{port}/v1/chat/completions -d '{json.dumps(body)}'",
        f"{command}\n",
        f"llama.cpp's chat page is at http://127.0.0.1:{port + 1}/. Ctrl-C stops everything.\n",
        sep="\n",
        flush=True,
    )


if __name__ == "__main__":
    typer.run(demo)
