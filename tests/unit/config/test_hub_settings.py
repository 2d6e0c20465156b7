import os
import subprocess
import sys

import pytest

from llamasup.config.locations import default_hub_cache
from llamasup.llama import download

VARIABLES = ("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_HOME", "XDG_CACHE_HOME")


@pytest.mark.parametrize(
    "env",
    [
        {},
        {"HF_HOME": "~/hf", "XDG_CACHE_HOME": "/cache"},
        {"HUGGINGFACE_HUB_CACHE": "$HOME/old", "HF_HOME": "/hf"},
        {"HF_HUB_CACHE": "/new", "HUGGINGFACE_HUB_CACHE": "/old"},
    ],
)
def test_the_default_hub_cache_is_the_librarys(monkeypatch, env):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    ask = "from huggingface_hub import constants; print(constants.HF_HUB_CACHE)"
    theirs = subprocess.check_output([sys.executable, "-c", ask], env=os.environ, text=True)
    assert str(default_hub_cache()) == theirs.strip()


def test_a_file_too_large_for_plain_http_is_left_to_the_library(monkeypatch, tmp_path):
    asked = []
    monkeypatch.setattr(download.hf, "hf_hub_download", lambda *names, **options: asked.append((*names, options)))
    monkeypatch.setattr(download.hf, "get_session", lambda: pytest.fail("it used plain HTTP"))
    download.download(download.RemoteFile("org/m", "m.gguf", "commit", "etag", download.MAX_HTTP_BYTES + 1), tmp_path)
    assert asked == [("org/m", "m.gguf", {"revision": "commit", "cache_dir": tmp_path})]
    assert {path.name: path.read_text() for path in tmp_path.rglob("*") if path.is_file()} == {"main": "commit"}


@pytest.mark.parametrize(("is_disabled", "sent"), [(False, "Bearer hf_test"), (True, None)])
def test_the_token_is_sent_unless_the_user_forbids_that(monkeypatch, is_disabled, sent):
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    monkeypatch.setattr(download.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", is_disabled)
    assert download._headers().get("Authorization") == sent
