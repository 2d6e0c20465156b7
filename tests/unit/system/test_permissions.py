"""What lies behind a closed folder is passed over or reported as unreadable, and never ends in a traceback."""

import os
import pwd
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from llamasup.errors import LlamasupError
from llamasup.llama.download import RemoteFile, check_cache
from llamasup.llama.scoped_cache import ScopedCache
from llamasup.llama.weights import Weights, _check_paths
from llamasup.setup import survey

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")


@pytest.fixture
def folder():
    """An open folder with a closed one in it, which holds a model."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:  # no other user can reach pytest's own folder
        folder = Path(name).resolve()
        folder.chmod(0o755)
        (folder / "closed").mkdir(mode=0o700)
        (folder / "closed/a.gguf").touch()
        yield folder


@contextmanager
def as_nobody():
    uid = pwd.getpwnam("nobody").pw_uid
    os.setresuid(uid, uid, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)


@pytest.mark.parametrize(
    ("name", "trouble"), [("closed/a.gguf", "cannot be read by this user"), ("none.gguf", "does not exist")]
)
def test_a_model_is_said_not_to_exist_only_if_that_is_known(folder, name, trouble):
    weights = Weights({})
    with as_nobody():
        _check_paths(weights, "model", [folder / name])
    assert weights.missing == {"model": f"{folder / name} {trouble}"}


def test_a_survey_passes_over_links_into_a_closed_folder(folder):
    for place in (folder / "models", folder / "hub/models--a--b/snapshots/1"):
        place.mkdir(parents=True)
        (place / "linked.gguf").symlink_to(folder / "closed/a.gguf")
        (place / "own.gguf").touch()
    with as_nobody():
        assert [found.stem for found in survey.on_this_machine(folder, folder / "hub")] == ["own", "own"]
        assert survey.on_this_machine(folder / "closed", folder / "closed/hub") == []


def test_a_closed_cache_gets_no_links_and_no_downloads(folder):
    closed = folder / "closed/cache"
    source = folder / "hub/models--a--b/snapshots/1/own.gguf"
    with as_nobody():
        assert ScopedCache(closed).place_for(source, folder / "hub") == source
        assert ScopedCache(closed).strays(frozenset()) == []
        with pytest.raises(LlamasupError, match="set hub_cache"):
            check_cache([RemoteFile("a/b", "own.gguf", "1", "etag", 1)], closed)
