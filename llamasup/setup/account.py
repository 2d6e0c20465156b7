"""Finds the user whom the service runs as, and lets root act as that user."""

import grp
import os
import pwd
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from llamasup.errors import LlamasupError
from llamasup.system.capabilities import wait_for_unlike_threads, without_capabilities

SERVICE_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
GPU_GROUPS = ("video", "render")


@dataclass(frozen=True)
class Account:
    name: str
    uid: int
    gid: int
    home: Path
    lacks_capabilities: bool = False  # set for root in the system service, where file permissions apply to it too


def find_account(name: str) -> Account:
    """Returns the account with this user name or user id. A unit's `User=` may hold either."""
    try:
        entry = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    except KeyError:
        fix = f"useradd --system --create-home {name}"
        raise LlamasupError(f"there is no user '{name}'. Choose another with --run-as, or make it: {fix}") from None
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, Path(entry.pw_dir))


def own_account() -> Account:
    """Returns this process's account.

    The name comes from $USER and not from the user database, which in a container may have no entry for the user id.
    """
    return Account(os.environ.get("USER", str(os.getuid())), os.getuid(), os.getgid(), Path.home())


def owner_of(path: Path) -> str | None:
    try:
        return path.owner()
    except (OSError, KeyError):
        return None


def gpu_groups() -> dict[str, int]:
    """Maps the name of each group in `GPU_GROUPS` that exists on this machine to its id.

    Missing groups are left out, because systemd refuses to start a unit that names one.
    """
    return {group.gr_name: group.gr_gid for group in grp.getgrall() if group.gr_name in GPU_GROUPS}


@contextmanager
def acting_as(account: Account, passed: Collection[str] = ()) -> Iterator[None]:
    """Runs the block as `account`, with the service's groups and environment plus the variables named in `passed`.

    This keeps root from running a user's programs, and from leaving root-owned files in that user's folders. Only the
    saved user and group ids remain root's, so that the process can switch back. A program that is started in the block
    does not inherit those ids.

    If the process already has the user id of `account`, its groups stay as they are. If it also has that home folder,
    so does its environment.
    """
    is_another_user = account.uid != os.getuid()
    with ExitStack() as stack:
        if is_another_user or account.home != Path.home():
            stack.enter_context(_with_environment_of(account, passed))
        if is_another_user:
            stack.enter_context(_with_ids_of(account))
        if account.lacks_capabilities:
            stack.enter_context(without_capabilities())
        yield


@contextmanager
def _with_environment_of(account: Account, passed: Collection[str]) -> Iterator[None]:
    environment = dict(os.environ)
    try:
        os.environ.clear()
        os.environ.update({name: environment[name] for name in passed if name in environment})
        os.environ.update(HOME=str(account.home), USER=account.name, PATH=SERVICE_PATH, LANG="C.UTF-8")
        yield
    finally:
        os.environ.clear()
        os.environ.update(environment)


@contextmanager
def _with_ids_of(account: Account) -> Iterator[None]:
    if not wait_for_unlike_threads():
        raise LlamasupError(f"cannot act as {account.name}, since an earlier step still runs. Try the command again.")
    groups = os.getgroups()
    try:
        os.setgroups([*os.getgrouplist(account.name, account.gid), *gpu_groups().values()])
        os.setresgid(account.gid, account.gid, 0)
        os.setresuid(account.uid, account.uid, 0)
        yield
    finally:
        os.setresuid(0, 0, 0)
        os.setresgid(0, 0, 0)
        os.setgroups(groups)
