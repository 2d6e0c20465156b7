"""Reads and shows durations, sizes, numbers, shares, hours and addresses as people write them."""

import ipaddress
import re
from typing import NamedTuple

KIB = 2**10
MIB = 2**20
GIB = 2**30
BYTES_PER_TOKEN = 4  # roughly, in English text and in code

_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"B": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12, "KiB": KIB, "MiB": MIB, "GiB": GIB, "TiB": 2**40}
_TIME_OF_DAY = re.compile(r"([0-9]{1,2}):([0-5][0-9])")
_AMOUNT = re.compile(r"\s*([0-9]{1,15}(?:\.[0-9]+)?)\s*([a-z%]+)\s*", re.IGNORECASE)


def _amount(value: object, units: dict[str, float] | dict[str, int], example: str) -> float:
    """Adds up the numbers with units in a text such as `1h30m`, or raises a ValueError that says what to write."""
    text = str(value).strip()
    if text == "0":
        return 0
    parts = _AMOUNT.findall(text)
    if not parts or _AMOUNT.sub("", text):
        raise ValueError(f"'{value}' needs a number and a unit, such as {example}")
    factors = {unit.lower(): factor for unit, factor in units.items()}
    for _, unit in parts:
        if unit.lower() not in factors:
            raise ValueError(f"'{value}' has the unknown unit '{unit}'; the units are {', '.join(units)}")
    return sum(float(number) * factors[unit.lower()] for number, unit in parts)


def parse_duration(value: object) -> float:
    """Returns the seconds in a text such as `1h30m`."""
    return _amount(value, _SECONDS, "500ms, 30s, 10m or 1h30m")


def parse_size(value: object) -> int:
    """Returns the bytes in a text such as `1.5GiB`."""
    return round(_amount(value, _BYTES, "512MiB or 1.5GiB"))


def parse_share(value: object) -> float:
    """Returns a percentage such as `10%` as a fraction of 1."""
    share = _amount(value, {"%": 0.01}, "10%")
    if share > 1:
        raise ValueError(f"'{value}' is more than 100%")
    return share


def show_size(size_bytes: float) -> str:
    """Returns a text such as `512 MiB` or `15.0 GiB`."""
    if size_bytes >= 2 * GIB:
        return f"{size_bytes / GIB:.1f} GiB"
    if size_bytes >= MIB or size_bytes <= 0:
        return f"{max(size_bytes, 0) / MIB:.0f} MiB"
    return f"{size_bytes / KIB:.1f} KiB"


def show_number(value: float) -> str:
    """Formats a count or a measurement, as in `12,345`. A value below 10 keeps two significant digits."""
    if value >= 10:
        return f"{value:,.0f}"
    two_digits = float(f"{value:.2g}")
    return f"{two_digits:g}"


def show_count(count: int, noun: str, plural: str | None = None) -> str:
    """Returns a text such as `1 line` or `1,200 lines`."""
    return f"1 {noun}" if count == 1 else f"{show_number(count)} {plural or noun + 's'}"


def show_rate(per_minute: float) -> str:
    """Returns the pace of requests, answers or lines as a text such as `140 a minute`."""
    return f"{show_number(per_minute)} a minute"


def show_share(share: float) -> str:
    """Formats a fraction of 1 as a percentage. It never rounds to `0%` or `100%`, but gives `<1%` or `>99%`."""
    if 0 < share < 0.01:
        return "<1%"
    if 0.99 < share < 1:
        return ">99%"
    return f"{share:.0%}"


def show_duration(seconds: float) -> str:
    """Returns a text such as `70ms`, `3.3s` or `1h30m`, which `parse_duration` reads."""
    if 0.0005 < seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 10:
        return f"{max(seconds, 0):.1f}".removesuffix(".0") + "s"
    hours, rest = divmod(round(seconds), 3600)
    minutes, rest = divmod(rest, 60)
    parts = [(hours, "h"), (minutes, "m")] if hours else [(minutes, "m"), (rest, "s")]
    return "".join(f"{count}{unit}" for count, unit in parts if count)


class Hours(NamedTuple):
    """Holds a daily time window, in minutes since local midnight. The window may cross midnight."""

    start: int
    end: int

    def __str__(self) -> str:
        return "-".join(f"{minutes // 60:02}:{minutes % 60:02}" for minutes in self)

    def has(self, minute: int) -> bool:
        if self.start < self.end:
            return self.start <= minute < self.end
        return minute >= self.start or minute < self.end


def parse_hours(value: object) -> Hours:
    times = [_TIME_OF_DAY.fullmatch(part.strip()) for part in re.split("[-\u2013]", str(value))]
    minutes = [int(time[1]) * 60 + int(time[2]) for time in times if time]
    if len(times) != 2 or len(minutes) != 2 or max(minutes) > 24 * 60:
        raise ValueError(f"'{value}' is not a part of the day; write it as 01:00-07:00")
    if minutes[0] == minutes[1]:
        raise ValueError(f"'{value}' ends when it starts; to run at all times, leave the setting out")
    return Hours(*minutes)


def is_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    @property
    def local_url(self) -> str:
        """Returns the URL at which a client on the same machine reaches this address."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://{Address(host, self.port)}"


def parse_address(value: object) -> Address:
    match = re.fullmatch(r"(?:(?:\[([0-9a-fA-F:.]+)\]|([\w.-]*)):)?([0-9]{1,5})", str(value).strip())
    if not match or not 0 < int(match[3]) < 65536:
        raise ValueError(f"'{value}' is not an address; write HOST:PORT, such as 127.0.0.1:2000 or '[::]:2000'")
    return Address(match[1] or match[2] or "127.0.0.1", int(match[3]))
