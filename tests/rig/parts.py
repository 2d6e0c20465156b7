"""llama.cpp and the models, fetched once.

The tests run on llama.cpp 1.0 once scripts/build-llama-cpp has built it, and on conda-forge's build 9222 until then.
LLAMASUP_TEST_BUILD chooses: 1.0, a build of conda-forge's such as 8224, or the path of a llama-server.
"""

import os
from functools import cache
from pathlib import Path

from llamasup.config.locations import download_cache
from llamasup.llama.install import BUILD, fetch_llama_cpp

MODELS = download_cache() / "models"
CHAT = MODELS / "chat.gguf"
# Reading SmolLM2's 49,152 tokens is two thirds of a small model's load, and the tests load one a thousand times.
# The first quarter of them still has one token for each word of `talk.words`.
VOCABULARY = 12_288
SMALL_MODELS = MODELS / f"vocabulary-{VOCABULARY}"
TINY = SMALL_MODELS / "tiny.gguf"
# Makes llama.cpp take Mesa's software Vulkan device, llvmpipe, for a 2048 MiB GPU.
VULKAN = {"GGML_VK_VISIBLE_DEVICES": "0"}
NO_RELEASES = "http://127.0.0.1:1/releases"  # so that no test asks GitHub
NO_GPU = {"GGML_VK_VISIBLE_DEVICES": "", "CUDA_VISIBLE_DEVICES": "-1"}


CURRENT = "1.0"
OLDER = str(BUILD)
_BUILT = download_cache() / f"llama.cpp-{CURRENT}"


def is_built():
    return (_BUILT / ".complete").exists()


def usual_build():
    """Returns the build of every test that does not ask for one."""
    return os.environ.get("LLAMASUP_TEST_BUILD") or (CURRENT if is_built() else OLDER)


@cache
def llama_server(build=None):
    build = build or usual_build()
    if "/" in build:
        return Path(build).absolute()
    return _BUILT / "bin/llama-server" if build == CURRENT else fetch_llama_cpp(download_cache(), int(build))


def conda_llama_server():
    """This one has the Vulkan back end, and all of llama.cpp's tools."""
    return llama_server(OLDER)


def fetch_all():
    from llamasup.demo.models import chat_model, tiny_model

    llama_server()
    conda_llama_server()
    chat_model(MODELS)
    tiny_model(SMALL_MODELS, vocab_size=VOCABULARY)
