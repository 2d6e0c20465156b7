"""An edit leaves a file open to exactly those who could read it before."""

import errno
import os
import struct

import pytest

from llamasup.library.user_file import UserFile

ACCESS_ACL = "system.posix_acl_access"
NO_ID = 0xFFFFFFFF
# The kernel's form of user::rw-, user:4242:r--, group::---, mask::r--, other::---. Each is a tag, its rights and an id.
ENTRIES = [(1, 6, NO_ID), (2, 4, 4242), (4, 0, NO_ID), (16, 4, NO_ID), (32, 0, NO_ID)]
ONE_MORE_READER = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in ENTRIES)


def set_acl(path, name):
    try:
        os.setxattr(path, name, ONE_MORE_READER)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        pytest.skip("needs a temporary folder with ACLs")


def permissions_of(path):
    return path.stat().st_mode, {name: os.getxattr(path, name) for name in os.listxattr(path)}


@pytest.mark.parametrize("holder", ["file", "folder"])
def test_an_edit_and_its_undoing_neither_drop_an_acl_nor_inherit_one(tmp_path, holder):
    path = tmp_path / "keys"
    path.write_text("sk-a\n")
    path.chmod(0o640)
    if holder == "file":
        set_acl(path, ACCESS_ACL)
    else:
        set_acl(tmp_path, "system.posix_acl_default")
    before = permissions_of(path)

    file = UserFile(path)
    with pytest.raises(InterruptedError), file.changed_to(file.with_text("sk-b\n")):
        assert (path.read_text(), permissions_of(path)) == ("sk-a\nsk-b\n", before)
        raise InterruptedError
    assert (path.read_text(), permissions_of(path)) == ("sk-a\n", before)


@pytest.mark.parametrize(
    "first_line", ["; größe\n".encode() + b"; caf\xe9\n", b"; \x81\x1a\xe9\r", "; 한\n".encode()], ids=ascii
)
def test_every_other_byte_stays_whatever_the_encoding(tmp_path, first_line):
    (path := tmp_path / "a.ini").write_bytes(first_line + b"[gone]\n")
    last_number = len(first_line.splitlines()) + 1
    assert UserFile(path).without_lines({last_number}) == first_line
    path.write_bytes(UserFile(path).with_text("[né]\n"))
    assert UserFile(path).text.endswith("[gone]\n[né]\n")
