"""Finds addresses and request fields that are valid, but are almost surely typing or copying mistakes."""

from collections.abc import Iterator
from urllib.parse import urlsplit

from llamasup.config.document import Document, KeyPath
from llamasup.config.loader import Settings
from llamasup.config.schema import UrlServer
from llamasup.errors import Problem

_COPIED_ROUTES = ("/chat/completions", "/completions", "/responses", "/messages", "/embeddings")


def slip_warnings(settings: Settings) -> Iterator[Problem]:
    """Yields a warning, with advice, for each address or request field in `settings` that looks mistyped."""
    yield from _host_slips(settings)
    yield from _url_slips(settings)
    for name, pool in settings.config.pools.items():
        yield from _missing_spaces(settings.document, ["pools", name, "set"], pool.set)
        yield from _missing_spaces(settings.document, ["pools", name, "defaults"], pool.defaults)


def _host_slips(settings: Settings) -> Iterator[Problem]:
    first_with: dict[str, str] = {}  # the first host that has each URL
    for name, host in settings.config.host_settings.items():
        first = first_with.setdefault(host.url, name)
        if first != name:
            yield settings.document.warning(["hosts", name], f"{first} has this address too. Give each host its own.")
        if urlsplit(host.url).path.endswith("/v1"):
            yield settings.document.warning(["hosts", name], "a host's address has no /v1. Take that out.")


def _url_slips(settings: Settings) -> Iterator[Problem]:
    for name, server in settings.config.servers.items():
        path = urlsplit(server.url).path if isinstance(server, UrlServer) else ""
        route = next(filter(path.endswith, _COPIED_ROUTES), None)
        if route:
            text = f"each request's route is added to this address, so take {route} out."
            yield settings.document.warning(["servers", name, "url"], text)


def _missing_spaces(document: Document, keys: KeyPath, fields: object) -> Iterator[Problem]:
    """Finds entries such as `{temperature:0.7}`, which YAML reads as one name with no value."""
    for name, value in fields.items() if isinstance(fields, dict) else ():
        if value is None and ":" in name:
            yield document.warning([*keys, name], "this sets nothing. Put a space after the colon.")
        yield from _missing_spaces(document, [*keys, name], value)
