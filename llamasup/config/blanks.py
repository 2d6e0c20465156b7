"""Warns of settings that were left blank, if the blank affects access, routing or when batches run."""

from collections.abc import Iterator

from llamasup.config.document import Document, KeyPath
from llamasup.errors import Problem

# What each of these settings means when it is blank. `*` stands for any name, or any entry of a list.
_MEANINGS = {
    "api_keys_file": "no key is needed",
    "admin_keys_file": "every key with no name is an admin",
    "pause.batch_hours": "batches run at any hour",
    "clients.*.models": "this client may use no model",
    "clients.*.priority": "this client may ask for any priority",
    "clients.*.may_swap": "models may be evicted for this client",
    "clients.*.admin": "this client is an admin if admin_keys_file has its key",
    "servers.*.routes": "it gets the requests for chat, completions and Responses",
    "servers.*.standby_for": "this server is no standby",
    "servers.*.proxy": "no proxy is set for it here",
    "servers.*.ca_file": "the system's certificates are trusted",
    "pools.*.redirect.*.when.prompt_over": "a prompt of any length matches",
    "pools.*.redirect.*.when.has": "a request matches without tools or images",
    "pools.*.redirect.*.when.path": "every route matches",
}


def blank_warnings(document: Document) -> Iterator[Problem]:
    """Yields a warning for each setting in `_MEANINGS` that is written with no value, saying what the blank means."""
    for pattern, meaning in _MEANINGS.items():
        for keys in _blanks_at(document.data, pattern.split("."), []):
            yield document.warning(keys, f"has no value, so {meaning}. Give it one, or take it out.")


def _blanks_at(data: object, pattern: list[str], keys: KeyPath) -> Iterator[KeyPath]:
    """Yields the key path of each null in `data` that matches `pattern`, a key path in which `*` matches any key.

    `keys` is the path of `data` itself in the document. Each yielded path starts with it.
    """
    if not pattern:
        if data is None:
            yield keys
        return
    for key, child in _children_of(data, may_be_a_list=keys[2:] == ["redirect"]):
        if pattern[0] in ("*", key):
            yield from _blanks_at(child, pattern[1:], [*keys, key])


def _children_of(data: object, *, may_be_a_list: bool) -> list[tuple[str | int, object]]:
    """Returns the (key, value) pairs of a mapping, or the (index, value) pairs of a list.

    If `may_be_a_list` is set, a mapping is treated as a list whose only entry is that mapping.
    """
    if isinstance(data, list):
        return list(enumerate(data))
    if isinstance(data, dict):
        return [(0, data)] if may_be_a_list else list(data.items())
    return []
