"""Wakes another host with a Wake-on-LAN magic packet."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from math import inf

from llamasup.config.loader import Settings
from llamasup.config.schema import Wake
from llamasup.errors import Code, Refusal, did_you_mean
from llamasup.history.history import Became, History, Topic
from llamasup.system.tasks import Tasks

SECONDS_BETWEEN_PACKETS = 10
SECONDS_BETWEEN_ASKED_PACKETS = 1
SECONDS_BETWEEN_RECORDS = 600


class Waker:
    def __init__(self, settings: Callable[[], Settings], history: History, tasks: Tasks) -> None:
        self._settings = settings
        self._history = history
        self._tasks = tasks
        self._sent_at: dict[str, float] = {}
        self._recorded_at: dict[str, float] = {}

    def on_wanted(self, host: str) -> None:
        """Sends a wake packet in the background to `host`, which is down and which a request would have gone to.

        It sends nothing if the host has no `wake` setting, or was sent a packet within `SECONDS_BETWEEN_PACKETS`.
        """
        entry = self._settings().config.host_settings.get(host)
        if entry and entry.wake and _is_due(self._sent_at, host, SECONDS_BETWEEN_PACKETS):
            self._tasks.start(self._wake_for_a_request(host, entry.wake))

    async def wake(self, host: str) -> bool:
        """Sends `host` a wake packet that an admin has asked for, and returns True.

        It returns False, without sending, if the host was sent one within the last second.
        """
        hosts = self._settings().config.host_settings
        if host not in hosts:
            raise Refusal(Code.NOT_FOUND, f"There is no host '{host[:200]}'.{did_you_mean(host, hosts)}")
        wake = hosts[host].wake
        if not wake:
            raise Refusal(Code.BAD_REQUEST, f"{host} has no `wake`. Write it as {{url: …, wake: {{mac: …}}}}.")
        if not _is_due(self._sent_at, host, SECONDS_BETWEEN_ASKED_PACKETS):
            return False
        try:
            await asyncio.to_thread(_send_magic_packet, wake)
        except OSError as error:
            raise Refusal(Code.INTERNAL_ERROR, f"Cannot send to {wake.to}: {error.strerror}.") from None
        self._history.record(Topic.WAKE, host, Became.SENT, "sent it a wake packet, as an admin asked")
        return True

    async def _wake_for_a_request(self, host: str, wake: Wake) -> None:
        is_news = _is_due(self._recorded_at, host, SECONDS_BETWEEN_RECORDS)
        try:
            await asyncio.to_thread(_send_magic_packet, wake)
        except OSError as error:
            if is_news:
                text = f"cannot send a wake packet to {wake.to}: {error.strerror}"
                self._history.record(Topic.WAKE, host, Became.FAILED, text, logging.WARNING)
        else:
            if is_news:
                self._history.record(Topic.WAKE, host, Became.SENT, "sending it wake packets, since requests want it")


def _is_due(last_times: dict[str, float], host: str, seconds: float) -> bool:
    """Tells whether `seconds` have passed since `last_times[host]`. If so, it sets that entry to the current time."""
    now = time.monotonic()
    if now - last_times.get(host, -inf) < seconds:
        return False
    last_times[host] = now
    return True


def _send_magic_packet(wake: Wake) -> None:
    """Sends six 0xFF bytes followed by the MAC address sixteen times. It may block while resolving a host name."""
    family, kind, _, _, address = socket.getaddrinfo(*wake.to, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as sender:
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        sender.sendto(b"\xff" * 6 + wake.mac * 16, address)
