"""State that another user owns is met with the command that takes it over."""

import asyncio
import os
import pwd
import tempfile
from pathlib import Path

import pytest

from llamasup.batch.database import Database
from llamasup.errors import LlamasupError
from llamasup.system.files import exclusive_state_dir
from llamasup.system.versioned import read_versioned

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as another user")


@pytest.fixture
def state():
    with tempfile.TemporaryDirectory() as folder:  # no other user can reach pytest's own folder
        yield Path(folder).resolve()


def lock(state):
    with exclusive_state_dir(state):
        pass


def open_store(state):
    async def run():
        database = Database(state / "batches")
        try:
            await database.open()
        finally:
            await database.close()

    asyncio.run(run())


def error_as_nobody(action):
    os.seteuid(pwd.getpwnam("nobody").pw_uid)
    try:
        with pytest.raises(LlamasupError) as raised:
            action()
    finally:
        os.seteuid(0)
    return str(raised.value)


def test_the_state_of_another_user_gets_a_chown_command(state):
    lock(state)
    open_store(state)
    file = state / "overrides.json"
    file.touch(mode=0o600)
    advice = (
        "belongs to root, but llamasup runs as nobody. If their daemon still uses it, set another state_dir. "
        "To take it over: sudo chown -R nobody"
    )
    assert error_as_nobody(lambda: lock(state)).endswith(f"{state} {advice} {state}")

    os.chown(state, pwd.getpwnam("nobody").pw_uid, -1)
    assert error_as_nobody(lambda: read_versioned(file, 1)).endswith(f"{file} {advice} {state}")
    assert error_as_nobody(lambda: open_store(state)).endswith(f"{advice} {state}/batches")


def test_a_folder_that_holds_no_state_gets_none(state):
    state.chmod(0o755)
    assert error_as_nobody(lambda: lock(state)).endswith("Set state_dir.")
    assert error_as_nobody(lambda: lock(state / "new")).endswith("Set state_dir.")
