"""The secrets, certificates and proxy of a `url` server, read before a start or a reload changes anything."""

import ssl
from dataclasses import dataclass, field, replace
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from llamasup.config.keys import provider_keys
from llamasup.config.schema import UrlServer
from llamasup.errors import LlamasupError


@dataclass(frozen=True)
class UrlAccess:
    keys: tuple[str, ...] = field(repr=False)  # a server that needs none has one that is empty
    proxy: str | None = field(default=None, repr=False)  # which may hold a password
    certificates: bytes | None = None  # the contents of its ca_file
    trust: ssl.SSLContext | bool = True


def read_access(server: UrlServer) -> UrlAccess:
    """Reads a server's keys and its ca_file. It blocks, and raises LlamasupError."""
    keys = provider_keys(server.keys_env) if server.keys_env else ("",)
    return with_certificates_read(UrlAccess(keys, _proxy_for(server)), server)


def with_certificates_read(access: UrlAccess, server: UrlServer) -> UrlAccess:
    """Reads the server's ca_file afresh. It blocks, and raises LlamasupError."""
    if not server.ca_file:
        return access
    try:
        certificates = server.ca_file.read_bytes()
        trust = ssl.create_default_context(cafile=server.ca_file)
    except OSError as error:
        raise LlamasupError(f"cannot read PEM certificates from {server.ca_file}: {error.strerror}") from None
    # Since 3.13, Python by default refuses an authority that a plain `openssl req -x509` has made.
    trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return replace(access, certificates=certificates, trust=trust)


def _proxy_for(server: UrlServer) -> str | None:
    """Returns the server's own proxy or, for a cloud server that speaks HTTPS, the one that the environment names."""
    address = urlsplit(server.url)
    if server.proxy or server.private or address.scheme != "https" or proxy_bypass(address.netloc):
        return server.proxy
    proxy = getproxies().get("https")
    return proxy if not proxy or "://" in proxy else f"http://{proxy}"
