"""Finds the running daemon, and talks to it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llamasup.config.keys import read_keys
from llamasup.config.locations import default_config, default_state_dir
from llamasup.errors import ConfigError, LlamasupError
from llamasup.system.contact import Contact, read_contact

if TYPE_CHECKING:
    import httpx

DEFAULT_URL = "http://127.0.0.1:2000"
CONNECT_SECONDS = 5
READ_SECONDS = 30  # for what is only read; an action such as a load takes as long as it takes


class Client:
    def __init__(self, url: str | None, config: Path | None) -> None:
        import httpx

        url = url and (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        local = _local_daemon(config)
        self.url = url or local.url
        # This machine's key goes to this machine's daemon only.
        key = os.environ.get("LLAMASUP_API_KEY", "").strip() or (local.key if self.url == local.url else None)
        try:
            self.http = httpx.Client(
                base_url=self.url,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
                trust_env=False,  # a proxy for the internet knows nothing of the LAN
                verify=self.url.startswith("https"),  # loading certificates is most of a command's time
            )
        except (httpx.InvalidURL, UnicodeError):
            raise LlamasupError(f"'{self.url}' or the key is not valid. Give --url as http://HOST:PORT.") from None

    def get(self, path: str, **query: str | int) -> Any:
        with self.reaching():
            return self.read(self.http.get(path, params=query, timeout=READ_SECONDS))

    def post(self, path: str, **fields: object) -> Any:
        with self.reaching():
            return self.read(self.http.post(path, json=fields))

    def read(self, response: "httpx.Response") -> Any:
        """The JSON of an answer. The daemon's refusal is raised, in its own words."""
        try:
            data = response.json()
            if response.is_success or "error" not in data:
                return data
            hint = " Set LLAMASUP_API_KEY." if response.status_code == 401 else ""
            raise LlamasupError(data["error"]["message"] + hint)
        except (ValueError, KeyError, TypeError):
            raise LlamasupError(f"what answers at {self.url} is not llamasup ({response.status_code})") from None

    @contextmanager
    def reaching(self) -> Iterator[None]:
        import httpx

        try:
            yield
        except httpx.TransportError as error:
            hint = "Is llamasup running? --url or --config names another daemon."
            raise LlamasupError(f"no answer from {self.url} ({error or 'timed out'}). {hint}") from None


def _local_daemon(named: Path | None) -> Contact:
    """By what it published as it started; for a user who may not read that, by the config."""
    path = named or default_config()
    if named or os.access(path, os.R_OK):
        from llamasup.config.loader import read_config

        try:
            config, _ = read_config(path)
        except ConfigError:
            if named:
                raise
        else:
            key_files = config.admin_keys_file, config.api_keys_file
            return read_contact(config.state_dir) or Contact(config.listen.local_url, _first_key(*key_files))
    return read_contact(default_state_dir()) or Contact(DEFAULT_URL)


def _first_key(*paths: Path | None) -> str | None:
    for path in filter(None, paths):
        with suppress(ConfigError):
            return read_keys(path)[0]
    return None
