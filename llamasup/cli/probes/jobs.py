"""Runs the three kinds of probe: a check, a measurement and a comparison."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, TypeVar

from msgspec.structs import asdict, replace

from llamasup.cli.probes import views
from llamasup.cli.probes.agreement import Agreement, Outlook
from llamasup.cli.probes.asking import Ask
from llamasup.cli.probes.figures import summarise
from llamasup.cli.probes.prompts import filler
from llamasup.cli.probes.results import CheckedTarget, Comparison, NamedSample, RunFigures, SkippedTarget
from llamasup.protocol.views.probe import Effect, ProbeOutcome, SampleView

GIVE_UP_AFTER = 10  # a measurement stops after this many failures, if no request has succeeded

Result = TypeVar("Result")


class ProbeJob(Protocol[Result]):
    """Asks the questions of one kind of probe, and judges and shows their results."""

    key: ClassVar[str]  # the field of the --json output that holds the results

    async def run(self, ask: Ask, agreement: Agreement) -> list[Result]: ...

    def is_fine(self, results: Sequence[Result]) -> bool: ...

    def show(self, results: Sequence[Result]) -> None: ...


@dataclass(frozen=True)
class Check:
    """Asks each target once, to see whether it answers."""

    kind: str | None

    key: ClassVar[str] = "targets"

    async def run(self, ask: Ask, agreement: Agreement) -> list[CheckedTarget]:
        """Asks all servers in parallel, and returns a result for each target, even one that was left out.

        A server's models are asked one at a time, since they share its device or its keys.
        """
        by_server: defaultdict[str, list[Outlook]] = defaultdict(list)
        for outlook in agreement.asked:
            by_server[outlook.server].append(outlook)

        async def in_turn(outlooks: Iterable[Outlook]) -> list[SampleView]:
            samples = []
            for outlook in outlooks:
                sample = await ask(outlook.target, kind=self.kind or outlook.kind)
                samples.append(replace(sample, target=outlook.target))
            return samples

        asked = [sample for samples in await asyncio.gather(*map(in_turn, by_server.values())) for sample in samples]
        skipped = [SkippedTarget(target=target, reason=why) for target, why in agreement.left_out.items()]
        return [*asked, *skipped]

    def is_fine(self, results: Sequence[CheckedTarget]) -> bool:
        """Tells whether at least one target answered, and all the others were only busy or skipped."""
        outcomes = {result.outcome for result in results}
        return outcomes - {ProbeOutcome.BUSY, ProbeOutcome.SKIPPED} == {ProbeOutcome.ALIVE}

    def show(self, results: Sequence[CheckedTarget]) -> None:
        views.show_checks(results)


@dataclass(frozen=True)
class Measure:
    """Times many requests to each pool or target."""

    kinds: Mapping[str, str]  # the ModelKind of each pool or target to ask, by its name
    size: int
    max_tokens: int
    reps: int
    concurrency: int

    key: ClassVar[str] = "runs"

    async def run(self, ask: Ask, agreement: Agreement) -> list[RunFigures]:
        may_load = any(Effect.LOAD in outlook.effects for outlook in agreement.asked)
        return [await self._measure(ask, name, warm_up=may_load) for name in self.kinds]

    def is_fine(self, results: Sequence[RunFigures]) -> bool:
        return not any(run.failures for run in results)

    def show(self, results: Sequence[RunFigures]) -> None:
        views.show_runs(results)

    async def _measure(self, ask: Ask, name: str, *, warm_up: bool) -> RunFigures:
        # The warm-up prompt has the same size as the measured ones, so that a redirect sends it to the same target.
        if warm_up:
            await ask(name, kind=self.kinds[name], prompt=filler(self.size))
        samples: list[SampleView] = []
        turns = iter(range(self.reps))
        started = time.monotonic()

        async def keep_asking() -> None:
            for _ in turns:
                if len(samples) >= GIVE_UP_AFTER and all(sample.outcome != ProbeOutcome.ALIVE for sample in samples):
                    return
                sample = await ask(name, kind=self.kinds[name], prompt=filler(self.size), max_tokens=self.max_tokens)
                samples.append(replace(sample, text=""))

        await asyncio.gather(*(keep_asking() for _ in range(self.concurrency)))
        return summarise(name, self.concurrency, samples, time.monotonic() - started)


@dataclass(frozen=True)
class Compare:
    """Sends the same prompts to several pools or targets, so that their answers can be compared."""

    names: Sequence[str]
    prompts: Sequence[str]
    max_tokens: int

    key: ClassVar[str] = "prompts"

    async def run(self, ask: Ask, agreement: Agreement) -> list[Comparison]:
        """Sends all prompts to one pool or target before the next, so that two models on one card swap only once."""
        comparisons = [Comparison(prompt=prompt, answers=[]) for prompt in self.prompts]
        for name in self.names:
            for comparison in comparisons:
                sample = await ask(name, prompt=comparison.prompt, max_tokens=self.max_tokens)
                comparison.answers.append(NamedSample(name, **asdict(sample)))
        return comparisons

    def is_fine(self, results: Sequence[Comparison]) -> bool:
        return all(answer.outcome == ProbeOutcome.ALIVE for comparison in results for answer in comparison.answers)

    def show(self, results: Sequence[Comparison]) -> None:
        views.show_comparison(results)
