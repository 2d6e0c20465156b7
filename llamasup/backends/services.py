"""Holds the services that all the backends of one daemon share."""

from dataclasses import dataclass, field

import aiohttp

from llamasup.backends.relay import new_session
from llamasup.history.history import History
from llamasup.system.tasks import ChangeSignal
from llamasup.system.timers import Timers


@dataclass
class Services:
    history: History = field(default_factory=History)
    changes: ChangeSignal = field(default_factory=ChangeSignal)  # notified whenever a standing may have changed
    timers: Timers = field(default_factory=Timers)
    http: aiohttp.ClientSession = field(default_factory=new_session)
