"""Builds the environment that llama.cpp's programs run in."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from llamasup.config.schema import HostedServer

SYSTEM_CONFIG_INI = Path("/etc/llama.cpp/config.ini")
MODEL_VARIABLES = tuple(
    f"LLAMA_ARG_{name}" for name in ("MODEL", "MODEL_URL", "HF_REPO", "HF_FILE", "DOCKER_REPO", "MMPROJ", "MMPROJ_URL")
)

_BASICS = {"PATH", "HOME", "USER", "LANG", "TZ", "TMPDIR", "LD_LIBRARY_PATH", "XDG_CACHE_HOME", "XDG_RUNTIME_DIR"}
_TUNING = re.compile(r"(LC|GGML|CUDA|NVIDIA|HIP|HSA|ROCR|ROCM|ROCBLAS|AMD|RADV|MESA|VK|OMP|GOMP|MKL|ONEAPI|SYCL|ZES)_")
_DRIVER_CACHES = ("__GL_SHADER_DISK_CACHE_PATH", "NEO_CACHE_DIR")
SECRET_NAME = re.compile(r"KEY|TOKEN|SECRET|PASSWORD")
_NO_GPU = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1", "GGML_VK_VISIBLE_DEVICES": ""}


def clean_environment(inherited: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Returns only the variables that llama.cpp and the GPU drivers need.

    Children would otherwise inherit everything: LLAMA_ARG_*, systemd's sockets and providers' keys.
    """
    return {
        name: value
        for name, value in inherited.items()
        if name in _BASICS or (_TUNING.match(name) and not SECRET_NAME.search(name))
    }


def driver_caches(inherited: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Returns the variables that name the cache folders of NVIDIA's Vulkan driver and Intel's runtime.

    `clean_environment` leaves them out, because its result is part of each model's fingerprint. A change to a cache
    folder would otherwise change the fingerprint, and so discard the model's measurements and saved conversations.
    """
    return {name: inherited[name] for name in _DRIVER_CACHES if name in inherited}


def server_environment(server: HostedServer) -> dict[str, str]:
    """Returns the clean environment with the server's own `env`, and with GPUs hidden from a CPU server."""
    return clean_environment() | server.env | (_NO_GPU if server.device == "cpu" else {})


def user_config_folder(env: Mapping[str, str]) -> Path:
    return Path(env.get("XDG_CONFIG_HOME") or Path(env.get("HOME") or "/nonexistent", ".config"))


def without_config_ini(env: Mapping[str, str]) -> dict[str, str]:
    """Returns `env` changed so that llama.cpp does not find the user's config.ini.

    The system's config.ini cannot be hidden. If it exists, `MODEL_VARIABLES` are set to empty values, which override
    any model that it names.
    """
    # Vulkan's loader also reads XDG_CONFIG_HOME. The user's folder is added to XDG_CONFIG_DIRS, so that the loader
    # still finds a driver that the user has set up.
    searched = f"{user_config_folder(env)}:{env.get('XDG_CONFIG_DIRS') or '/etc/xdg'}"
    no_model = dict.fromkeys(MODEL_VARIABLES, "") if os.path.lexists(SYSTEM_CONFIG_INI) else {}
    return {**env, **no_model, "XDG_CONFIG_HOME": "/nonexistent", "XDG_CONFIG_DIRS": searched}


def without_llama_settings(env: Mapping[str, str]) -> dict[str, str]:
    """Returns `env` without the variables from which llama.cpp takes its options."""
    return {name: value for name, value in env.items() if not name.startswith("LLAMA_")}
