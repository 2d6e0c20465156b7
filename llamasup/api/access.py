"""Decides which HTTP requests are allowed.

Programs are checked by their API key. The Origin and Host headers are checked too, so that a foreign web page cannot
reach the daemon through the user's browser.
"""

import hmac
import re
import secrets
import socket
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache
from urllib.parse import urlsplit

from aiohttp import BasicAuth, web

from llamasup.config.loader import Settings
from llamasup.config.units import is_ip_address
from llamasup.errors import Code, Refusal
from llamasup.policy.rights import ANYTHING, Rights, rights_of_keys

OPEN_PATHS = frozenset({"/health", "/v1/health"})
_ADMIN_PATHS = ("/admin/", "/models/")
_LONGEST_ORIGIN = 300
_READING = ("GET", "HEAD")
_RIGHTS = "llamasup.rights"


class Audience(Enum):
    """Says who may use a route. An admin key may use every route.

    A key is *named* if its line in the key file gives a client's name after the key.
    """

    # Any client may use the route, and its handler limits a named key to that key's own data. A key without a name
    # must be an admin key to POST under /admin/ or /models/.
    CLIENTS = auto()
    PAGES = auto()  # non-admins may use it only from a web page, with the rights of the key that the page sends
    ADMINS = auto()  # only admins may use it, but any key without a name may if the route only reads


class NotAnAdmin(Refusal):
    """Refuses a valid key because the route needs an admin's."""


class Access:
    """Decides whether a request may pass, by its key, its Origin and its Host."""

    def __init__(self, settings: Settings) -> None:
        # Commands on this machine use this key. They keep working even if a reload replaces every configured key.
        self.own_key = secrets.token_urlsafe(32)
        self.adopt(settings)

    def adopt(self, settings: Settings) -> None:
        config = settings.config
        machine = socket.gethostname().partition(".")[0]
        self._needs_key = bool(settings.api_keys)
        self._of_anyone = Rights(is_admin=not settings.admin_keys)
        by_key = rights_of_keys(settings) | {self.own_key: ANYTHING}
        self._rights = {key.encode(): rights for key, rights in by_key.items()}
        self._trusted = {key.encode() for key in (*settings.admin_keys, self.own_key)}
        self._origins = [_pattern_of(origin) for origin in config.allow_origins]
        names = ["localhost", "host.docker.internal", machine, f"{machine}.local", socket.gethostname()]
        names += [config.listen.host, *config.hosts, *map(_host_in, config.hosts.values()), *config.allow_hosts]
        self._hosts = {name.lower() for name in names}

    def check(self, request: web.Request, audience: Audience = Audience.ADMINS) -> None:
        """Raises a Refusal unless the request may use a route that is meant for `audience`.

        It also stores the client's rights for `rights_of`, except for a health check or a CORS preflight, which need no
        key.
        """
        if request.path in OPEN_PATHS:
            return
        self._check_browser(request)
        if self.is_preflight(request):
            return
        offered = [self._rights[key] for key in _matching(request, self._rights)]
        if self._needs_key and not offered:
            text = "The API key is missing or wrong. Send a key of api_keys_file as a Bearer token, or as x-api-key."
            raise Refusal(Code.INVALID_API_KEY, text)
        rights = offered[0] if len(offered) == 1 else max(offered, key=_strength, default=self._of_anyone)
        request[_RIGHTS] = rights
        if not rights.is_admin and _needs_an_admin(request, audience, rights):
            raise _not_an_admin(rights)

    def check_is_trusted(self, request: web.Request) -> None:
        """Raises a Refusal unless the request's key was explicitly made an admin key, or is `own_key`.

        Without an `admin_keys_file`, every client whose key has no name is an admin by default. Such a client does not
        pass this check.
        """
        rights = rights_of(request)
        if not (rights.is_admin and (rights.name or _matching(request, self._trusted))):
            text = "This changes the host's files, and needs a key from admin_keys_file or a client with admin: true."
            raise Refusal(Code.FORBIDDEN, text)

    def is_preflight(self, request: web.Request) -> bool:
        return request.method == "OPTIONS" and self._is_allowed_origin(request.headers.get("Origin"))

    def cors_headers(self, request: web.Request) -> dict[str, str]:
        origin = request.headers.get("Origin", "")
        if not self._is_allowed_origin(origin):
            return {}
        headers = {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": "*", "Vary": "Origin"}
        if request.method == "OPTIONS":
            headers["Access-Control-Allow-Methods"] = "GET, POST, DELETE"
            headers["Access-Control-Allow-Headers"] = request.headers.get("Access-Control-Request-Headers", "")
        return headers

    def _is_allowed_origin(self, origin: str | None) -> bool:
        if not origin or len(origin) > _LONGEST_ORIGIN:
            return False
        return any(pattern.fullmatch(origin.lower()) for pattern in self._origins)

    def _check_browser(self, request: web.Request) -> None:
        origin = request.headers.get("Origin")
        host = request.headers.get("Host", "")
        # A proxy may have rewritten Host. Sec-Fetch-Site can still be trusted, since only the browser can set it.
        is_our_page = request.headers.get("Sec-Fetch-Site") == "same-origin"
        if origin and not (
            is_our_page or origin.partition("://")[2].lower() == host.lower() or self._is_allowed_origin(origin)
        ):
            raise Refusal(Code.FORBIDDEN, f"Pages from {origin[:200]} may not use this server. See allow_origins.")
        # Host is checked against DNS rebinding, where a page points its own domain name at this machine and so becomes
        # same-origin. The check is unnecessary if keys are required, since such a page has no key.
        if self._needs_key or not host:
            return
        name = _host_in(f"//{host}")
        if not self._is_our_name(name):
            raise Refusal(Code.FORBIDDEN, f"'{name[:200]}' is not a name of this machine. Add it to allow_hosts.")

    def _is_our_name(self, name: str) -> bool:
        if name in self._hosts or name == "127.0.0.1" or "*" in self._hosts:
            return True
        return is_ip_address(name)


def _strength(rights: Rights) -> tuple[bool, bool]:
    return rights.is_admin, rights.name is None


def _needs_an_admin(request: web.Request, audience: Audience, rights: Rights) -> bool:
    if audience is Audience.PAGES:
        return "Origin" not in request.headers
    if rights.name:
        return audience is Audience.ADMINS
    return request.method not in _READING and request.path.startswith(_ADMIN_PATHS)


def _not_an_admin(rights: Rights) -> NotAnAdmin:
    if rights.name:
        return NotAnAdmin(Code.FORBIDDEN, f"This needs an admin's key, and {rights.name} is not an admin.")
    return NotAnAdmin(Code.FORBIDDEN, "This is an admin action, and needs a key from admin_keys_file.")


def _pattern_of(origin: str) -> re.Pattern[str]:
    """Returns the pattern of an entry of allow_origins, in which `*` stands for any text."""
    return re.compile(".*".join(map(re.escape, origin.rstrip("/").lower().split("*"))))


@lru_cache(maxsize=64)
def _host_in(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def rights_of(request: web.Request) -> Rights:
    rights: Rights = request[_RIGHTS]
    return rights


def _matching(request: web.Request, keys: Iterable[bytes]) -> list[bytes]:
    """Returns the members of `keys` that the request offers.

    Every key is compared, in constant time, so that the timing reveals nothing about any key.
    """
    offered = [key.encode(errors="replace") for key in _offered_keys(request) if key]
    return [key for candidate in offered for key in keys if hmac.compare_digest(candidate, key)]


def _offered_keys(request: web.Request) -> list[str]:
    offered = [request.headers.get("x-api-key", "")]
    authorization = request.headers.get("Authorization", "")
    scheme, _, token = authorization.partition(" ")
    if scheme.lower() == "bearer":
        offered.append(token.strip())
    elif scheme.lower() == "basic":  # browsers send the key as the password of Basic authentication
        with suppress(ValueError):
            offered.append(BasicAuth.decode(authorization).password)
    return offered
