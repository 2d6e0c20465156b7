"""Lets this host start batch lines only within `pause.batch_hours`.

It reads the local clock again every minute, so daylight saving time, a change of time zone and a system suspend need no
special handling.
"""

import time

from llamasup.config.units import Hours
from llamasup.history.history import Became, History, Topic
from llamasup.policy.reason import Reason, Why
from llamasup.supervisor.schedule import Schedule
from llamasup.system.tasks import Alarm


class BatchHours:
    def __init__(self, schedule: Schedule, history: History) -> None:
        self.why_closed: Reason | None = None
        self._hours: Hours | None = None
        self._schedule = schedule
        self._history = history
        self._alarm = Alarm(self._review)

    def adopt(self, hours: Hours | None) -> None:
        self._hours = hours
        self._review()

    def _review(self) -> None:
        now = time.time()
        time.tzset()
        local = time.localtime(now)
        reason = None
        if self._hours:
            self._alarm.set(time.monotonic() + 60 - local.tm_sec - now % 1)
            if not self._hours.has(local.tm_hour * 60 + local.tm_min):
                reason = Reason(Why.BATCH_HOURS, f"batches run only within {self._hours} (pause.batch_hours)")
        if reason == self.why_closed:
            return
        self.why_closed = reason
        self._history.record(Topic.HOURS, "batches", Became.OFF if reason else Became.ON, str(reason or "they may run"))
        self._schedule.hold_batches(bool(reason))
