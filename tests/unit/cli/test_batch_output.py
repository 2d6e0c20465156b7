"""How the `-o` of the batch commands treats what it names."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from llamasup.cli.batch_output import open_output
from llamasup.errors import LlamasupError

NOBODY = 65534


def write(path):
    with open_output(path) as out:
        out.write(b"new")


@contextmanager
def as_nobody():
    os.setresuid(NOBODY, NOBODY, 0)
    try:
        yield
    finally:
        os.setresuid(0, 0, 0)


def test_a_link_to_nothing_gets_its_file_and_a_loop_of_links_is_refused(tmp_path):
    (tmp_path / "link").symlink_to("target")
    write(tmp_path / "link")
    assert (tmp_path / "target").read_text() == "new"
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(LlamasupError, match="symbolic links"):
        write(tmp_path / "loop")


def test_a_named_pipe_is_written_directly(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write(tmp_path / "pipe")
        assert reader.read() == "new"


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as two users")
@pytest.mark.parametrize(
    ("folder_mode", "mode", "owner"), [(0o755, 0o666, 0), (0o777, 0o666, 0), (0o777, 0o640, NOBODY)]
)
def test_another_users_file_keeps_its_mode_and_if_it_may_be_written_its_owner(folder_mode, mode, owner):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # only root can reach `tmp_path`
        path = Path(folder, "out")
        path.parent.chmod(folder_mode)
        path.write_text("earlier results")
        path.chmod(mode)
        with as_nobody(), pytest.raises(KeyboardInterrupt), open_output(path) as out:
            out.write(b"half")
            raise KeyboardInterrupt
        assert path.read_text() == "earlier results"
        with as_nobody():
            write(path)
        assert (path.read_text(), path.stat().st_mode & 0o777, path.stat().st_uid) == ("new", mode, owner)
        assert list(path.parent.iterdir()) == [path]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as two users")
def test_another_users_file_in_a_sticky_folder_is_refused_before_any_work():
    with tempfile.NamedTemporaryFile(dir="/tmp") as theirs, as_nobody():
        opening = open_output(Path(theirs.name))
        with pytest.raises(LlamasupError, match="cannot write"):
            opening.__enter__()
