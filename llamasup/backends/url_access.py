"""The secrets and certificates of a `url` server, read before a start or a reload changes anything."""

import ssl
from dataclasses import dataclass, field

from llamasup.config.keys import provider_keys
from llamasup.config.schema import UrlServer
from llamasup.errors import LlamasupError


@dataclass(frozen=True)
class UrlAccess:
    keys: tuple[str, ...] = field(repr=False)  # a server that needs none has one that is empty
    certificates: bytes | None = None  # the contents of its ca_file
    trust: ssl.SSLContext | bool = True


def read_access(server: UrlServer) -> UrlAccess:
    """Reads a server's keys and its ca_file. It blocks, and raises LlamasupError."""
    keys = provider_keys(server.keys_env) if server.keys_env else ("",)
    if not server.ca_file:
        return UrlAccess(keys)
    try:
        return UrlAccess(keys, server.ca_file.read_bytes(), ssl.create_default_context(cafile=server.ca_file))
    except OSError as error:
        raise LlamasupError(f"cannot read PEM certificates from {server.ca_file}: {error.strerror}") from None
