"""Reads a child's /slots and /metrics for a client. It omits all text of requests, and never wakes the child."""

from typing import Any
from weakref import WeakKeyDictionary

import aiohttp
import msgspec

from llamasup.engine import AnswerProgress
from llamasup.llama.child import Child, ChildRefusal

READ_SECONDS = 30  # build 9222 answers only between two decoding steps

_SLOT_FIELDS = frozenset(
    {"id", "n_ctx", "speculative", "is_processing", "id_task", "next_token"}
    | {"n_prompt_tokens", "n_prompt_tokens_processed", "n_prompt_tokens_cache"}
)
# The values of these parameters are llama.cpp's own terms, and never text from a request.
_NAMED_PARAMETERS = frozenset({"samplers", "chat_format", "reasoning_format"})

# This holds the last reading of each path for each child that may sleep: `child.requests` at that time, and the body.
_copies: WeakKeyDictionary[Child, dict[str, tuple[int, bytes]]] = WeakKeyDictionary()


async def read_metrics(child: Child) -> bytes | None:
    """Returns the child's metrics.

    For an idle child that may sleep, they can be a copy of the last ones fetched. The result is None if the child
    sleeps and there is no copy.
    """
    return await _read(child, "/metrics")


async def read_slots(child: Child) -> list[dict[str, Any]]:
    """Returns the child's slots without their text, or an empty list if it sleeps."""
    text = None if await child.is_asleep() else await _read(child, "/slots")
    return [_without_text(slot) for slot in msgspec.json.decode(text or b"[]")]


def progress_in(slot: dict[str, Any]) -> AnswerProgress:
    """Returns the progress of a busy slot, from its entry in /slots.

    Build 9222 does not report how much of the prompt has been read, so on that build `prompt_read` is None.
    """
    counts = [slot[name] for name in ("n_prompt_tokens_processed", "n_prompt_tokens_cache") if name in slot]
    next_token = slot.get("next_token") or [{}]
    written = (next_token[0] if isinstance(next_token, list) else next_token).get("n_decoded", 0)
    return AnswerProgress(sum(counts) if counts else None, written)


async def _read(child: Child, path: str) -> bytes | None:
    """Returns what the child serves at this path, or a copy of the last response.

    Each call to the child resets the timer after which it sleeps, so regular readings would keep it awake. A child that
    may sleep is therefore asked only once each time that it becomes idle, and never while it sleeps. The result is None
    if the child sleeps and there is no copy.
    """
    if not child.may_sleep or child.in_flight:
        return await _fetch(child, path)
    copies = _copies.setdefault(child, {})
    requests = child.requests
    if path not in copies or copies[path][0] != requests:
        if await child.is_asleep():
            return copies[path][1] if path in copies else None
        copies[path] = requests, await _fetch(child, path)
    return copies[path][1]


async def _fetch(child: Child, path: str) -> bytes:
    router = child.router
    timeout = aiohttp.ClientTimeout(total=READ_SECONDS)
    try:
        async with router.http.get(child.url + path, headers=router.auth, timeout=timeout) as reply:
            if reply.status != 200:
                raise ChildRefusal(f"llama.cpp answered {path} with {reply.status}", reply.status)
            return await reply.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise ChildRefusal(f"llama.cpp did not answer {path} ({type(error).__name__})") from None


def _without_text(slot: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in slot.items() if name in _SLOT_FIELDS}
    if "params" in slot:
        kept["params"] = {
            name: value
            for name, value in slot["params"].items()
            if isinstance(value, int | float) or name in _NAMED_PARAMETERS
        }
    return kept
