"""Files that replace others."""

import os

import pytest

from llamasup.system.files import draft_of


def test_a_draft_is_on_the_disk_before_it_replaces_the_file(tmp_path, monkeypatch):
    path = tmp_path / "unit"
    path.write_text("old")
    synced = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append((os.pread(descriptor, 9, 0), path.read_text())))
    with draft_of(path) as draft:
        draft.write_text("new")
    assert (synced, path.read_text()) == ([(b"new", "old")], "new")


def test_a_draft_may_be_a_link_to_nothing_yet(tmp_path):
    with draft_of(tmp_path / "link") as draft:
        draft.symlink_to("later")
    assert (tmp_path / "link").readlink().name == "later"


def test_a_draft_that_fails_leaves_the_old_file_alone(tmp_path):
    path = tmp_path / "unit"
    path.write_text("old")

    def write_half():
        with draft_of(path) as draft:
            draft.write_text("ne")
            raise OSError("no room")

    with pytest.raises(OSError, match="no room"):
        write_half()
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]
