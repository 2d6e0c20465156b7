"""The environment that llama.cpp's programs run in."""

import os
import re
from collections.abc import Mapping

from llamasup.config.schema import OwnedServer

_BASICS = {"PATH", "HOME", "USER", "LANG", "TZ", "TMPDIR", "LD_LIBRARY_PATH", "XDG_CACHE_HOME", "XDG_RUNTIME_DIR"}
_TUNING = re.compile(r"(LC|GGML|CUDA|NVIDIA|HIP|HSA|ROCR|ROCM|ROCBLAS|AMD|RADV|MESA|VK|OMP|GOMP|MKL|ONEAPI|SYCL|ZES)_")
SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSWORD")
_NO_GPU = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1", "GGML_VK_VISIBLE_DEVICES": ""}


def clean_environment(inherited: Mapping[str, str] = os.environ) -> dict[str, str]:
    """An allow-list, because children inherit everything: LLAMA_ARG_*, systemd's sockets, providers' keys."""
    return {
        name: value
        for name, value in inherited.items()
        if name in _BASICS or (_TUNING.match(name) and not SECRET_NAME.search(name))
    }


def server_environment(server: OwnedServer) -> dict[str, str]:
    return clean_environment() | server.env | (_NO_GPU if server.device == "cpu" else {})
