"""What lies behind a closed folder is passed over or reported as unreadable, and never ends in a traceback."""

import os
import pwd
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from llamasup.cli.pull import _look_up_all
from llamasup.errors import LlamasupError
from llamasup.llama import download
from llamasup.llama.download import RemoteFile, check_cache
from llamasup.llama.hub import Reference
from llamasup.llama.scoped_cache import ScopedCache
from llamasup.llama.weights import Weights, _check_cached_files, _check_paths, _resolve
from llamasup.setup import survey
from tests.rig.hub import COMMIT, put_in_cache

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


def resolved(folder, tag="Q8_0"):
    weights = Weights({})
    options = ("hf-repo", "model", "model-draft")
    with as_nobody():
        _resolve(weights, Reference("a/b", tag), options, folder / "hub", ScopedCache(folder / "scoped"))
    return weights


@pytest.fixture
def model(folder):
    (folder / "open.gguf").touch()
    return folder / "open.gguf"


@pytest.mark.parametrize("cache", ["hub", "scoped"])
@pytest.mark.parametrize("part", [".", "snapshots", f"snapshots/{COMMIT}", f"snapshots/{COMMIT}/sub"])
def test_a_closed_part_of_a_cached_repository_is_said_to_be_unreadable(folder, model, cache, part):
    closed = put_in_cache(folder / cache, "a/b", {"sub/b-Q8_0.gguf": model}) / part
    closed.chmod(0o700)
    weights = resolved(folder)
    assert weights.missing == {"hf-repo": f"{closed} cannot be read by this user"}
    assert weights.denied == [closed]


def test_a_cached_link_into_a_closed_folder_counts_only_for_its_own_quant(folder):
    root = put_in_cache(folder / "hub", "a/b", {"b-Q8_0.gguf": folder / "closed/a.gguf"})
    assert resolved(folder).denied == [root / "snapshots" / COMMIT / "b-Q8_0.gguf"]
    assert "run `llamasup pull`" in resolved(folder, "Q4_0").missing["hf-repo"]


def test_a_cached_file_that_is_itself_closed_is_said_to_be_unreadable(model):
    model.chmod(0o600)
    weights = Weights({})
    with as_nobody():
        _check_cached_files(weights, "hf-repo", [model], "b")
    assert weights.missing == {"hf-repo": f"{model} cannot be read by this user"}


@pytest.mark.parametrize("part", ["hub/models--a--b/refs", "scoped/models--a--b"])
def test_a_model_is_found_beside_a_closed_folder_that_it_does_not_need(folder, model, part):
    for cache in ("hub", "scoped"):
        put_in_cache(folder / cache, "a/b", {"b-Q8_0.gguf": model})
    (folder / part).chmod(0o700)
    assert resolved(folder).missing == {}


@pytest.mark.parametrize("part", [".", "blobs", "snapshots"])
def test_a_closed_repository_gets_no_downloads(folder, model, part):
    root = put_in_cache(folder / "hub", "a/b", {"b-Q8_0.gguf": model})
    (root / part).chmod(0o700)
    with as_nobody(), pytest.raises(LlamasupError, match=f"cannot read b-Q4_0.gguf in {root}"):
        check_cache([RemoteFile("a/b", "b-Q4_0.gguf", COMMIT, "etag", 1)], folder / "hub")


def test_a_closed_repository_does_not_keep_another_from_being_pulled(folder, model, monkeypatch):
    put_in_cache(folder / "hub", "a/closed", {"m-Q8_0.gguf": model}).chmod(0o700)
    remote = {name: RemoteFile(name, "m-Q4_0.gguf", COMMIT, "etag", 1) for name in ("a/closed", "a/open")}
    monkeypatch.setattr(download, "look_up", lambda reference: [remote[reference.repository]])
    references = [Reference(name, "Q4_0") for name in remote]
    preset = SimpleNamespace(weights=Weights({}, absent=references, references=references))
    with as_nobody():
        found = _look_up_all([preset], folder / "hub", update=False)
    assert found.files == [remote["a/open"]]
    (error,) = found.errors
    assert "cannot read m-Q4_0.gguf" in error and "models--a--closed" in error
