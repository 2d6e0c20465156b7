"""Runs a call on a thread of its own, so that it blocks nothing else if it never returns, as on a stalled mount."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

_Result = TypeVar("_Result")


async def in_own_thread(call: Callable[[], _Result]) -> _Result:
    """Runs `call` in a new thread, and returns its result. The caller must limit how many such calls are open.

    Unlike with `asyncio.to_thread`, a call that is stuck takes no thread from the shared pool, and does not keep the
    process from exiting.
    """
    future: Future[_Result] = Future()

    def run() -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(future)
