"""Defines the followers that the relay uses for streams from this host's instances.

A follower sees a stream's events before the client does. These followers record a stream in a transcript, splice a
continuation onto it, and interrupt it at a safe point.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

from llamasup.backends.base import Exchange
from llamasup.errors import LlamasupError
from llamasup.policy.blame import BLAME, Diagnosis
from llamasup.policy.cuts import Cut
from llamasup.protocol.answers.splice import CannotContinue, Splice
from llamasup.protocol.answers.transcript import MAX_EVENTS_TO_A_CLEAN_POINT, Transcript
from llamasup.protocol.stream import EventKind, StreamEvent
from llamasup.supervisor.lease import Lease, WasPutBack
from llamasup.system.tasks import log_bugs

CHECK_SECONDS = 5  # how long an instance may take to check that an answer can be continued later


def may_be_continued_after(diagnosis: Diagnosis, transcript: Transcript) -> bool:
    """Tells whether a stream that ends in an error with this diagnosis may go on in another attempt."""
    return BLAME[diagnosis].fault is not None and not transcript.why_not_continued


class Recorder:
    """Records a stream in a transcript, after passing it through `splice` if the stream is a continuation.

    This base class is used directly only for a stream that no client sees.
    """

    def __init__(self, transcript: Transcript, splice: Splice | None) -> None:
        self._transcript = transcript
        self._splice = splice

    def on_begin(self, headers: Mapping[str, str]) -> None:
        pass

    def pass_on(self, events: list[StreamEvent]) -> list[StreamEvent]:
        passed = []
        for event in events:
            spliced = self._splice.pass_on(event) if self._splice else event
            if spliced:
                self._transcript.record(spliced)
                passed.append(spliced)
        return passed

    def keeps_back(self, diagnosis: Diagnosis) -> bool:
        return True


class SteppingAside(Recorder):
    """Records a stream that a client is reading, and interrupts it when the scheduler puts the request back.

    An answer that has begun is interrupted only after a check that it can be continued later. If the check fails, the
    request keeps running.
    """

    def __init__(self, transcript: Transcript, splice: Splice | None, lease: Lease, exchange: Exchange) -> None:
        super().__init__(transcript, splice)
        self._lease = lease
        self._call = exchange.call
        self._checking: asyncio.Task[None] | None = None
        self._cause: Cut | None = None  # set once the request is allowed to be interrupted
        self._waits_left = MAX_EVENTS_TO_A_CLEAN_POINT

    def on_put_back(self, cause: Cut) -> None:
        if self._transcript.has_begun:
            self._checking = asyncio.create_task(self._check(cause))
        else:
            self._cause = cause
            self._lease.interrupt(cause)

    def close(self) -> None:
        if self._checking:
            self._checking.cancel()

    def pass_on(self, events: list[StreamEvent]) -> list[StreamEvent]:
        if not self._cause:
            return super().pass_on(events)
        if self._is_ready:
            raise WasPutBack(self._cause)
        # The relay may return before an interruption takes effect, so the end of a stream must never be dropped.
        if any(event.kind in (EventKind.END, EventKind.ERROR) for event in events):
            self._cause = None
            return super().pass_on(events)
        passed = []
        for event in events:
            if not self._cause or not self._is_ready:
                passed += super().pass_on([event])
                self._waits_left -= 1
                self._step_aside_if_ready()
        return passed

    def keeps_back(self, diagnosis: Diagnosis) -> bool:
        return may_be_continued_after(diagnosis, self._transcript)

    @property
    def _is_ready(self) -> bool:
        return self._transcript.is_at_a_clean_point or self._waits_left <= 0

    async def _check(self, cause: Cut) -> None:
        with log_bugs("checking an answer's continuation"), suppress(CannotContinue, LlamasupError, TimeoutError):
            async with asyncio.timeout(CHECK_SECONDS):
                await self._lease.instance.check_can_be_put_aside(self._call, self._transcript.sent)
            self._cause = cause
        if self._cause:
            self._step_aside_if_ready()
        else:
            self._lease.stay()

    def _step_aside_if_ready(self) -> None:
        if not self._cause:
            return
        if not self._transcript.may_be_interrupted:
            self._cause = None
            self._lease.stay()
        elif self._is_ready:
            self._lease.interrupt(self._cause)
