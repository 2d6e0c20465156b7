"""Files that replace others."""

import os
import resource

import pytest

from llamasup.system.contact import Contact, published, read_contact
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


def test_a_dead_daemons_contact_goes_even_if_there_is_no_room_for_a_new_one(tmp_path):
    (tmp_path / "contact.json").write_text('{"url": "http://127.0.0.1:1", "key": "old"}')
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        with published(Contact("http://127.0.0.1:1", "new"), tmp_path):
            found = read_contact(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert found is None
