"""Reads the keys, certificates and proxy of a `url` server, before a start or a reload changes anything."""

import ssl
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from llamasup.config.keys import provider_keys
from llamasup.config.schema import UrlServer
from llamasup.system.certificates import read_certificates


@dataclass(frozen=True)
class UrlAccess:
    keys: tuple[str, ...] = field(repr=False)  # a server that needs no key gets one empty string
    proxy: str | None = field(default=None, repr=False)  # not in the repr, since it may hold a password
    certificates: bytes | None = None  # the contents of the server's ca_file
    trust: ssl.SSLContext | bool = True


def read_access(server: UrlServer) -> UrlAccess:
    """Returns a server's keys, proxy and certificates. It blocks, and may raise LlamasupError."""
    keys = provider_keys(server.keys_env) if server.keys_env else ("",)
    return with_certificates_read(UrlAccess(keys, _proxy_for(server)), server)


def with_certificates_read(access: UrlAccess, server: UrlServer) -> UrlAccess:
    """Returns `access` with the certificates that are now in `ca_file`. It blocks, and may raise LlamasupError."""
    if not server.ca_file:
        return access
    certificates, trust = read_certificates(server.ca_file)
    return replace(access, certificates=certificates, trust=trust)


def _proxy_for(server: UrlServer) -> str | None:
    """Returns the URL of the proxy through which to reach the server, or None for a direct connection.

    The server's `proxy` setting comes first. Without one, a cloud server on HTTPS follows HTTPS_PROXY and NO_PROXY.
    """
    address = urlsplit(server.url)
    if server.proxy or server.private or address.scheme != "https" or proxy_bypass(address.netloc):
        return server.proxy
    proxy = getproxies().get("https")
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"
