"""The three kinds of probe: what each asks, and when its results are fine."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from llamasup.cli.probes import views
from llamasup.cli.probes.agreement import Agreement, Json, Outlook
from llamasup.cli.probes.asking import Ask
from llamasup.cli.probes.figures import summarise
from llamasup.cli.probes.prompts import filler

GIVE_UP_AFTER = 10  # failures, with no answer yet


@dataclass(frozen=True)
class Check:
    kind: str | None

    key = "targets"
    show = staticmethod(views.show_checks)

    async def run(self, ask: Ask, agreement: Agreement) -> list[Json]:
        """Servers are asked side by side, and the models of each in turn, since they share its card or its keys."""
        by_server: defaultdict[str, list[Outlook]] = defaultdict(list)
        for outlook in agreement.asked:
            by_server[outlook.server].append(outlook)

        async def in_turn(outlooks: Iterable[Outlook]) -> list[Json]:
            return [await ask(each.target, kind=self.kind or each.kind) | {"target": each.target} for each in outlooks]

        asked = [row for rows in await asyncio.gather(*map(in_turn, by_server.values())) for row in rows]
        return asked + [{"target": t, "outcome": "skipped", "reason": why} for t, why in agreement.left_out.items()]

    def is_fine(self, rows: Sequence[Json]) -> bool:
        """Busy is not down, but a probe that heard from nobody has shown nothing."""
        return {row["outcome"] for row in rows} - {"busy", "skipped"} == {"alive"}


@dataclass(frozen=True)
class Measure:
    kinds: Mapping[str, str]  # by the name to ask
    size: int
    max_tokens: int
    reps: int
    concurrency: int

    key = "runs"
    show = staticmethod(views.show_runs)

    async def run(self, ask: Ask, agreement: Agreement) -> list[Json]:
        may_load = any("load" in outlook.effects for outlook in agreement.asked)
        return [await self._measure(ask, name, warm_up=may_load) for name in self.kinds]

    def is_fine(self, runs: Sequence[Json]) -> bool:
        return not any(run["failures"] for run in runs)

    async def _measure(self, ask: Ask, name: str, *, warm_up: bool) -> Json:
        if warm_up:  # with a prompt of the same size, so that a redirect sends it the same way
            await ask(name, kind=self.kinds[name], prompt=filler(self.size))
        samples: list[Json] = []
        turns, started = iter(range(self.reps)), time.monotonic()

        async def keep_asking() -> None:
            for _ in turns:
                if len(samples) >= GIVE_UP_AFTER and all(sample["outcome"] != "alive" for sample in samples):
                    return
                sample = await ask(name, kind=self.kinds[name], prompt=filler(self.size), max_tokens=self.max_tokens)
                samples.append(sample | {"text": ""})

        await asyncio.gather(*(keep_asking() for _ in range(self.concurrency)))
        return {"name": name, "concurrency": self.concurrency} | summarise(samples, time.monotonic() - started)


@dataclass(frozen=True)
class Compare:
    names: Sequence[str]
    prompts: Sequence[str]
    max_tokens: int

    key = "prompts"
    show = staticmethod(views.show_comparison)

    async def run(self, ask: Ask, agreement: Agreement) -> list[Json]:
        """One name answers every prompt before the next begins, so two models on one card swap only once."""
        columns = [
            [{"name": name} | await ask(name, prompt=prompt, max_tokens=self.max_tokens) for prompt in self.prompts]
            for name in self.names
        ]
        rows = zip(self.prompts, *columns, strict=True)
        return [{"prompt": prompt, "answers": answers} for prompt, *answers in rows]

    def is_fine(self, rows: Sequence[Json]) -> bool:
        return all(answer["outcome"] == "alive" for row in rows for answer in row["answers"])


Job = Check | Measure | Compare
