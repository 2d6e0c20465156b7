"""Two fleets on SIMULATED upstreams, through the real daemon, with time scaled down. All figures are in fleet time."""

import asyncio
import random
import sys
import time
from collections import Counter
from dataclasses import dataclass

import aiohttp
import uvloop

from bench.workshop import p99, print_row, scratch
from tests.rig.daemon import CHAT_PATH, Daemon, chat_body
from tests.rig.upstream import Upstream, begin_stream, chunk, refuse, stay_silent


@dataclass
class Clock:
    speed: float

    def __post_init__(self):
        self._start = time.monotonic()

    def now(self):
        return (time.monotonic() - self._start) * self.speed

    def setting(self, seconds):
        return f"{seconds / self.speed:f}s"

    async def sleep(self, seconds):
        await asyncio.sleep(seconds / self.speed)


@dataclass
class Result:
    sent: float
    seconds: float
    target: str | None  # none if it failed


async def traffic(daemon, clock, model, *, per_second, seconds, patience, work=lambda dice: 0):
    """Poisson arrivals. Each request tells the simulated server how much work it is."""
    dice = random.Random(f"{per_second}")
    moment = clock.now()
    requests = []

    async def ask(amount):
        sent = clock.now()
        target = None
        body = chat_body(model, stream=True, work=amount)
        try:
            async with asyncio.timeout(patience / clock.speed), http.post(daemon.url + CHAT_PATH, json=body) as reply:
                if (await reply.read()).endswith(b"[DONE]\n\n"):
                    target = reply.headers["X-Llamasup-Target"]
        except (TimeoutError, aiohttp.ClientError):
            pass
        return Result(sent, clock.now() - sent, target)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        end = moment + seconds
        while (moment := moment + dice.expovariate(per_second)) < end:
            await clock.sleep(moment - clock.now())
            requests.append(asyncio.create_task(ask(work(dice))))
        return await asyncio.gather(*requests)


async def generate(request, clock, seconds):
    response = await begin_stream(request)
    await response.write(chunk("a"))
    await clock.sleep(seconds)
    return response


def simulated_gpu(clock, seconds_for):
    async def behaviour(request, seen):
        response = await generate(request, clock, seconds_for(seen.body["work"]))
        await response.write(b"data: [DONE]\n\n")
        return response

    return Upstream(behaviour)


async def two_kinds_of_request(folder):
    """A large server has 8 slots. A small one has 16, and takes 1.5 times as long. Work varies by 25% either way."""
    print("\nSimulated: FAQ chats at 40/s and analyses at 0.4/s, for 10 minutes. Clients give up after 60 s.\n")
    print_row("Pools", "FAQ p99 (under 2.5 s)", "Analysis p99 (under 40 s)", "Errors (under 1%)", is_heading=True)
    clock = Clock(speed=10)
    large = simulated_gpu(clock, lambda work: work)
    small = simulated_gpu(clock, lambda work: 1.5 * work)
    servers = {f"large{n}": large.server(parallel=8) for n in (1, 2)}
    servers |= {f"small{n}": small.server(parallel=16) for n in (1, 2)}
    pools = {size: {"use": [[f"{size}1/m", f"{size}2/m"]]} for size in ("large", "small")}
    analysis_seconds = 0.56 * 16 / 0.4
    verdicts = []
    with Daemon(folder, servers=servers, pools=pools) as daemon:
        for name, faq_pool in (("One, shared", "large"), ("One for each kind", "small")):
            run = {"seconds": 600, "patience": 60}
            faqs, analyses = await asyncio.gather(
                traffic(daemon, clock, faq_pool, per_second=40, work=lambda d: 0.4 * d.uniform(0.75, 1.25), **run),
                traffic(
                    daemon,
                    clock,
                    "large",
                    per_second=0.4,
                    work=lambda d: analysis_seconds * d.uniform(0.75, 1.25),
                    **run,
                ),
            )
            faq = p99(result.seconds for result in faqs)
            analysis = p99(result.seconds for result in analyses)
            errors = sum(not result.target for result in faqs + analyses) / len(faqs + analyses)
            print_row(name, f"{faq:.1f} s", f"{analysis:.1f} s", f"{errors:.1%}")
            verdicts.append(faq < 2.5 and analysis < 40 and errors < 0.01)
    return verdicts == [False, True]


class SimulatedCloud:
    """Answers 429 to a key that has a call in flight, or began one in the last 6 s. A call takes 70 s."""

    def __init__(self, clock):
        self.silent = set()
        self.refusals = 0
        self._clock = clock
        self._began = {}
        self._open = {}

    async def __call__(self, request, seen):
        now = self._clock.now()
        other = self._open.get(seen.key)
        if (other and not other.is_closing()) or now - self._began.get(seen.key, -6) < 6:
            self.refusals += 1
            return await refuse(429)(request, seen)
        self._began[seen.key] = now
        self._open[seen.key] = request.transport
        if seen.body["model"] in self.silent:
            await stay_silent(request, seen)
        response = await generate(request, self._clock, 70 if "work" in seen.body else 1)
        del self._open[seen.key]
        await response.write(b"data: [DONE]\n\n")
        return response


async def fourteen_keys(folder):
    """Behind the cloud are two LAN servers of 16 slots, at 4 s a call."""
    print("\nSimulated: 14 cloud keys in front of two LAN servers, at 300 requests a minute, for 3 x 14 minutes.\n")
    clock = Clock(speed=40)
    cloud = SimulatedCloud(clock)
    lan = simulated_gpu(clock, lambda work: 4)
    limits = {"per_key": {"parallel": 1, "interval": clock.setting(6)}, "first_token": clock.setting(20)}
    limits |= {"timeout": clock.setting(120), "backoff": [clock.setting(15), clock.setting(120)]}
    servers = {"cloud": Upstream(cloud).server(private=False, keys_env="KEYS", **limits)}
    servers |= {name: lan.server(parallel=16) for name in ("lan1", "lan2")}
    tiers = [{"cloud/big": 2, "cloud/nano": 1}, ["lan1/m", "lan2/m"]]
    pools = {"triples": {"use": tiers, "allow_cloud": True, "spill_after": "0s"}}
    print_row("Phase", "Cloud calls a minute", "Share", "Of them, on `big`", "429s", "Lost", is_heading=True)
    is_fine = True
    minutes = 14
    with Daemon(folder, servers=servers, pools=pools, env={"KEYS": ",".join(f"key{n}" for n in range(14))}) as daemon:
        for phase, silent in (("All well", set()), ("`big` is silent", {"big"}), ("`big` is back", set())):
            cloud.silent = silent
            if silent:
                asking = asyncio.create_task(ask_why(daemon, clock, after=60 * 8))
            results = await traffic(daemon, clock, "triples", per_second=5, seconds=60 * minutes, patience=300)
            served = Counter(result.target for result in results)
            in_cloud = served["cloud/big"] + served["cloud/nano"]
            figures = f"{in_cloud / minutes:.1f}", f"{in_cloud / len(results):.1%}", str(served["cloud/big"])
            print_row(phase, *figures, str(cloud.refusals), str(served[None]))
            is_fine &= not cloud.refusals and not served[None] and bool(served["cloud/big"]) != bool(silent)
            is_fine &= 11 <= in_cloud / minutes <= 12.5
        explained, screen = await asking
    return is_fine & names_the_causes(explained, screen, clock)


async def ask_why(daemon, clock, after):
    await clock.sleep(after)
    explained = await asyncio.to_thread(daemon.cli_json, "explain", "triples")
    return explained, (await asyncio.to_thread(daemon.cli, "explain", "triples")).stdout


def names_the_causes(explained, screen, clock):
    ceiling = explained["targets"][0]["ceiling"]
    per_minute = ceiling["per_minute"] / clock.speed
    print(
        f"\n`llamasup explain triples` while `big` was silent. Its figures are in real time, {clock.speed}x faster:\n"
    )
    print(*(f"    {line}".rstrip() for line in screen.splitlines()), sep="\n")
    print(f"\nIn fleet time, that is a ceiling of {per_minute:.1f} a minute, set by {ceiling['limit']}.")
    found = {(finding["code"], finding["subject"]) for finding in explained["findings"]}
    is_latency_bound = round(per_minute) == 12 and ceiling["limit"] == "per_key.parallel"
    return is_latency_bound and found == {("silent", "cloud/big"), ("capped", "cloud")}


async def main():
    with scratch() as folder:
        return all([await two_kinds_of_request(folder / "kinds"), await fourteen_keys(folder / "keys")])


if __name__ == "__main__":
    sys.exit(0 if uvloop.run(main()) else "A goal was missed.")
