"""Sends probe requests to the daemon, many at a time. Ctrl-C closes their connections, which cancels them."""

from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from typing import Protocol

import httpx

from llamasup.cli.client import Client
from llamasup.cli.probes.agreement import Agreement
from llamasup.protocol.views.probe import SampleView


class Ask(Protocol):
    def __call__(self, name: str, **fields: object) -> Awaitable[SampleView]: ...


@asynccontextmanager
async def asking(client: Client, agreement: Agreement, timeout_seconds: float) -> AsyncIterator[Ask]:
    """Yields a function that sends one probe request, and returns its sample.

    The daemon allows the request only the side effects in `agreement`, and gives up on it after a silence of
    `timeout_seconds`.
    """
    terms = {"agreed": agreement.terms, "timeout": timeout_seconds}
    async with httpx.AsyncClient(
        base_url=client.url,
        headers=client.http.headers,
        timeout=client.http.timeout,
        limits=httpx.Limits(max_connections=None),
        trust_env=False,
        verify=client.url.startswith("https"),
    ) as http:

        async def ask(name: str, **fields: object) -> SampleView:
            with client.reaching():
                answer = client.read(await http.post("/admin/probe", json={"name": name, **terms, **fields}))
            return client.convert(answer, SampleView)

        yield ask
