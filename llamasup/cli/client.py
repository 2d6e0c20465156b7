"""Finds the running daemon, and talks to it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from types import UnionType
from typing import TYPE_CHECKING, Any, TypeVar, overload

import msgspec

from llamasup.config import locations
from llamasup.config.keys import read_key_lines
from llamasup.errors import ConfigError, LlamasupError
from llamasup.system.contact import Contact, read_contact

if TYPE_CHECKING:
    import httpx

DEFAULT_URL = "http://127.0.0.1:2000"
CONNECT_SECONDS = 5
READ_SECONDS = 30  # the timeout of an ordinary GET; an action, such as a load, has no timeout

View = TypeVar("View")


class Client:
    def __init__(self, url: str | None, config: Path | None) -> None:
        import httpx

        try:
            local = _local_daemon(config)
        except ConfigError:
            if config or not url:
                raise
            local = Contact(DEFAULT_URL)  # --url names the daemon, so the default config is not needed
        self.url = _base_url(url or "") or local.url
        # A key that was read from this machine's files is never sent to another daemon.
        self._local_key = local.key if self.url == local.url else None
        self._given_key = os.environ.get("LLAMASUP_API_KEY", "").strip()
        key = self._given_key or self._local_key
        try:
            self.http = httpx.Client(
                base_url=self.url,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
                trust_env=False,  # ignores proxy variables, since an internet proxy cannot reach the LAN
                verify=self.url.startswith("https"),  # loading certificates would take most of a command's time
            )
        except (httpx.InvalidURL, UnicodeError):
            raise LlamasupError(f"'{self.url}' or the key is not valid. Give --url as http://HOST:PORT.") from None

    def get(self, path: str, **query: str | int) -> Any:
        with self.reaching():
            return self.read(self.http.get(path, params=_sendable(query), timeout=READ_SECONDS))

    def get_slowly(self, path: str) -> Any:
        """Returns the JSON that a GET answers, like `get`, but waits for it with no timeout."""
        with self.reaching():
            return self.read(self.http.get(path))

    def post(self, path: str, **fields: object) -> Any:
        with self.reaching():
            return self.read(self.http.post(path, json=_sendable(fields)))

    def read(self, response: "httpx.Response") -> Any:
        """Returns the JSON of an answer.

        Raises LlamasupError if the answer is not JSON, or if it has both a failing status and an `error` field. In the
        second case the error has the daemon's message.
        """
        try:
            data = response.json()
            if response.is_success or "error" not in data:
                return data
            raise LlamasupError(data["error"]["message"] + self._hint_about_key(response.status_code))
        except (ValueError, KeyError, TypeError):
            raise LlamasupError(f"what answers at {self.url} is not llamasup ({response.status_code})") from None

    def _hint_about_key(self, status: int) -> str:
        """Returns what to add to an error with this HTTP status. It is empty unless the key may be at fault."""
        if not self._given_key:
            return " Set LLAMASUP_API_KEY." if status == 401 else ""
        if status not in (401, 403):
            return ""
        hint = " The key came from LLAMASUP_API_KEY."
        if len(self._given_key.split()) > 1:
            hint += " That must hold the key alone, without the name that follows it in the key file."
        if self._local_key:
            hint += " If that key is at fault, unset the variable to use the daemon's own."
        return hint

    @overload
    def convert(self, data: object, shape: type[View]) -> View: ...

    @overload
    def convert(self, data: object, shape: UnionType) -> Any: ...

    def convert(self, data: object, shape: Any) -> Any:
        """Returns the daemon's JSON as a typed view. Fields that this release does not know are ignored."""
        try:
            return msgspec.convert(data, shape)
        except msgspec.ValidationError as error:
            hint = "Is that llamasup, of the same release as this command?"
            raise LlamasupError(f"the answer from {self.url} has an unexpected shape ({error}). {hint}") from None

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Turns a failure to reach the daemon into an error that says what to try."""
        import httpx

        try:
            yield
        except httpx.TransportError as error:
            hint = "Is llamasup running? --url or --config names another daemon."
            raise LlamasupError(f"no answer from {self.url} ({str(error) or 'timed out'}). {hint}") from None


def _sendable(fields: Mapping[str, object]) -> dict[str, Any]:
    """Returns `fields` with `?` in place of any bytes that are not UTF-8, which a command-line argument can hold."""
    return {
        name: value.encode(errors="replace").decode() if isinstance(value, str) else value
        for name, value in fields.items()
    }


def _base_url(url: str) -> str:
    """Returns the URL with a scheme and without a trailing /v1. An empty URL stays empty."""
    if url and "://" not in url:
        url = f"http://{url}"
    return url.rstrip("/").removesuffix("/v1")


def _local_daemon(named: Path | None) -> Contact:
    """Returns the address and key of this machine's daemon. `named` is the file of --config, if one was given.

    The address and key come from the contact file that the daemon writes in its state folder, or from the config if the
    contact file cannot be read. If `named` is None and the default config cannot be read, the default state folder and
    address are used.

    An invalid config raises ConfigError. The exception is an invalid default config whose daemon's contact file can
    still be found.
    """
    path = named or locations.default_config()
    if not named and not os.access(path, os.R_OK):
        return read_contact(locations.default_state_dir()) or Contact(DEFAULT_URL)

    from llamasup.config.loader import read_config

    try:
        config, _ = read_config(path)
    except ConfigError:
        contact = None if named else _contact_despite_errors(path)
        if contact:
            return contact
        raise
    key_files = config.admin_keys_file, config.api_keys_file
    return read_contact(config.state_dir) or Contact(config.listen.local_url, _first_key(*key_files))


def _contact_despite_errors(config: Path) -> Contact | None:
    """Returns the address and key of the daemon whose `config` is invalid, or None if its contact file is not found.

    A daemon keeps running while its config has a typo, and commands such as `status` or `pause` must still reach it.
    """
    from llamasup.config.document import read_document

    with suppress(ConfigError):
        match read_document(config).data:
            case {"state_dir": str(folder)}:
                return read_contact(locations.beside(config.absolute().parent, folder.strip()))
    of_the_system = read_contact(locations.SYSTEM_STATE) if config == locations.SYSTEM_CONFIG else None
    return of_the_system or read_contact(locations.default_state_dir())


def _first_key(*paths: Path | None) -> str | None:
    for path in filter(None, paths):
        with suppress(ConfigError):
            return min(read_key_lines(path), key=lambda line: bool(line.name)).key
    return None
