"""llama.cpp and the models, fetched once. LLAMASUP_TEST_BUILD chooses another conda-forge build, such as 8224."""

import os
from functools import cache

from llamasup.config.locations import download_cache
from llamasup.llama.install import BUILD, fetch_llama_cpp

MODELS = download_cache() / "models"
CHAT, TINY = MODELS / "chat.gguf", MODELS / "tiny.gguf"
# Makes llama.cpp take Mesa's software Vulkan device, llvmpipe, for a 2048 MiB GPU.
VULKAN = {"GGML_VK_VISIBLE_DEVICES": "0"}
NO_GPU = {"GGML_VK_VISIBLE_DEVICES": "", "CUDA_VISIBLE_DEVICES": "-1"}


@cache
def llama_server():
    return fetch_llama_cpp(download_cache(), int(os.environ.get("LLAMASUP_TEST_BUILD", BUILD)))


def fetch_all():
    from llamasup.demo.models import chat_model, tiny_model

    llama_server()
    chat_model(MODELS)
    tiny_model(MODELS)
