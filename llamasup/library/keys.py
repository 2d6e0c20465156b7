"""Adds and removes named keys. Each change is a context manager, and is undone if its block raises."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from llamasup.config.keys import KEY_NAME, new_key, read_key_lines
from llamasup.config.loader import load_settings, read_config
from llamasup.errors import ConfigError, LlamasupError, did_you_mean
from llamasup.library.owner import account_for
from llamasup.library.user_file import UserFile, cannot_write
from llamasup.setup.draft import KEYS_FILE
from llamasup.setup.layout import system_layout


class AddedKey(NamedTuple):
    key: str
    new_keys_file: Path | None  # the key file, if it was created for this key


def question_before_adding(config_path: Path, name: str) -> str | None:
    """Returns what the user must agree to before `adding_key`, if anything. It raises if the key cannot be added."""
    if not KEY_NAME.fullmatch(name):
        raise LlamasupError(f"'{name[:200]}' cannot be a key's name. Use up to 64 letters, digits, '-', '_' and '.'.")
    config, document = read_config(config_path)
    if config.api_keys_file:
        return None
    if "api_keys_file" in document.data:
        raise ConfigError([document.problem(["api_keys_file"], "has no value. Name a file, or take this line out.")])
    _editable(config_path)
    return "No keys are needed yet. With this one, every client needs a key. Go on?"


@contextmanager
def adding_key(config_path: Path, name: str) -> Iterator[AddedKey]:
    """Adds a key called `name`, and yields it. The change is undone if the block raises.

    If the config has no `api_keys_file`, a key file is created, and `api_keys_file` is set to it. Besides the new key,
    that file gets a key with no name, for the admin and for other hosts.
    """
    key = new_key()
    config, _ = read_config(config_path)
    new_keys_file = None
    with ExitStack() as changes:
        if config.api_keys_file:
            file = _editable(config.api_keys_file)
            if name in load_settings(config_path).key_names.values():
                raise LlamasupError(f"{name} has a key already. To replace it, first run `llamasup key remove {name}`.")
            changes.enter_context(file.changed_to(file.with_text(f"{key} {name}\n")))
        else:
            yaml = _editable(config_path)
            text = f"# The key with no name is yours, and the one that hosts call each other with.\n{new_key()}\n"
            new_keys_file = config_path.absolute().with_name(KEYS_FILE)
            changes.enter_context(_new_file(new_keys_file, f"{text}{key} {name}\n"))
            changes.enter_context(yaml.changed_to(yaml.with_text(f"api_keys_file: {KEYS_FILE}\n")))
        load_settings(config_path)
        yield AddedKey(key, new_keys_file)


@contextmanager
def removing_key(config_path: Path, name: str) -> Iterator[None]:
    """Removes every key called `name` from `api_keys_file` and `admin_keys_file`.

    The change is undone if the block raises.
    """
    config, _ = read_config(config_path)
    files = [_editable(path) for path in dict.fromkeys(filter(None, (config.api_keys_file, config.admin_keys_file)))]
    names = load_settings(config_path).key_names
    if name not in names.values():
        raise LlamasupError(f"no key has the name '{name[:200]}'.{did_you_mean(name, names.values())}")
    with ExitStack() as changes:
        for file in files:
            lines = read_key_lines(file.path)
            numbers = {line.number for line in lines if names.get(line.key) == name}
            if len(numbers) == len(lines):
                raise LlamasupError(f"that is the last key in {file.path}, which cannot be empty. Add another first.")
            if numbers:
                changes.enter_context(file.changed_to(file.without_lines(numbers)))
        yield


def is_a_credential(config_path: Path) -> bool:
    """Tells whether one of the config's key files is a systemd credential.

    systemd copies credentials only when the service starts, so a reload does not see a change to such a file.
    """
    config, _ = read_config(config_path)
    layout = system_layout()
    files = filter(None, (config.api_keys_file, config.admin_keys_file))
    return any(file.parent == layout.credentials for file in files)


def _editable(path: Path) -> UserFile:
    if not os.access(path, os.R_OK | os.W_OK) and (os.path.lexists(path) or not os.access(path.parent, os.X_OK)):
        raise cannot_write(path)
    return UserFile(path)


@contextmanager
def _new_file(path: Path, text: str) -> Iterator[None]:
    account = account_for(path)
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise LlamasupError(
            f"{path} is there, but the config does not use it. Set api_keys_file: {path.name}"
        ) from None
    except OSError:
        raise cannot_write(path) from None
    try:
        with os.fdopen(descriptor, "w", encoding="utf-8") as file:
            os.fchown(descriptor, account.uid, -1)
            file.write(text)
        yield
    except BaseException:
        path.unlink()
        raise
