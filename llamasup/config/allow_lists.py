"""Finds entries of `allow_hosts` and `allow_origins` that no request can match."""

import re
from collections.abc import Iterator
from urllib.parse import urlsplit

from llamasup.config.loader import Settings
from llamasup.config.units import is_ip_address
from llamasup.errors import Problem

# Matches the start of an entry in which a `*` can stand for the scheme, or for its end, as in `*.lan` or `tauri:*`.
_OPEN_SCHEME = re.compile(r"(?!localhost)([a-z][a-z0-9+-]*:?/?)?\*/*")
_UNSENT_PORTS = {"http": ":80", "https": ":443"}
_SEPARATOR = re.compile(r"[,\s]")


def allow_list_warnings(settings: Settings) -> Iterator[Problem]:
    """Yields a warning, with advice, for each entry of `allow_hosts` or `allow_origins` that can never match."""
    config = settings.config
    lists = (("allow_hosts", config.allow_hosts, _host_advice), ("allow_origins", config.allow_origins, _origin_advice))
    for setting, entries, advice_for in lists:
        for index, entry in enumerate(entries):
            advice = advice_for(entry.lower())
            if advice:
                yield settings.document.warning([setting, index], f"'{entry}' never matches. {advice}")


def _host_advice(entry: str) -> str | None:
    """Returns how to correct an entry of `allow_hosts`, or None if it is fine."""
    if entry == "*" or is_ip_address(entry):
        return None
    if "*" in entry or entry.startswith("."):
        return 'List each name in full, or write a lone "*" to allow every name.'
    try:
        name = urlsplit(entry if "://" in entry else f"//{entry}").hostname
    except ValueError:
        name = None
    if not name or _SEPARATOR.search(entry):
        return "Put one name in each entry, as in [llm.lan, chat.lan]."
    if is_ip_address(name):
        return "Take it out, since every IP address is allowed."
    return None if name == entry else f"Write {name}, with no scheme, port or path."


def _origin_advice(entry: str) -> str | None:
    """Returns how to correct an entry of `allow_origins`, or None if it is fine."""
    written = entry.rstrip("/")
    if not written or _SEPARATOR.search(entry):
        return "Put one origin in each entry, as in [http://localhost:3000, https://chat.lan]."
    origin = _as_a_browser_sends(entry)
    if origin == written:
        return None
    in_yaml = f'"{origin}"' if origin.startswith("*") else origin
    return f"Write {in_yaml}, since a browser sends its page's scheme, host and any unusual port, and no path."


def _as_a_browser_sends(entry: str) -> str:
    """Rewrites an entry of `allow_origins` in the form of a browser's Origin header.

    That form has a scheme, has no path, and leaves out the port if it is the scheme's default.
    """
    if entry == "null":  # the origin of a sandboxed page
        return entry
    scheme, separator, rest = entry.partition("://")
    if separator:
        host = _without_path(rest).removesuffix(_UNSENT_PORTS.get(scheme, ""))
        return f"{scheme}://{host or '*'}"
    start = _OPEN_SCHEME.match(entry)
    if start:
        return (start[0] + _without_path(entry[start.end() :])).rstrip("/")
    return _as_a_browser_sends(f"http://{entry}")


def _without_path(text: str) -> str:
    return re.split("[/?#]", text)[0]
