"""Reads the certificate authorities that a `url` server is to be checked against."""

import ssl
from pathlib import Path

from llamasup.errors import LlamasupError


def read_certificates(path: Path) -> tuple[bytes, ssl.SSLContext]:
    """Returns the bytes of a PEM file, and a context that trusts its certificates. It may raise LlamasupError."""
    try:
        certificates = path.read_bytes()
        trust = ssl.create_default_context(cafile=path)
    except OSError as error:
        raise LlamasupError(f"cannot read PEM certificates from {path}: {error.strerror}") from None
    # Since Python 3.13, the strict default rejects a CA certificate made with a plain `openssl req -x509`.
    trust.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return certificates, trust
