"""A file behind a closed folder is reported as unreadable, and not as missing."""

import os
import pwd
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from llamasup.llama.weights import Weights, _check_paths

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
