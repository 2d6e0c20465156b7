"""Asks a child to count the tokens of a request's prompt. Counting needs neither a slot nor the decoding loop."""

import asyncio
from contextlib import suppress

import msgspec

from llamasup.config.endpoints import CHAT, RESPONSES, Endpoint
from llamasup.engine.models import TokenCount
from llamasup.llama.child import Child, ChildRefusal
from llamasup.llama.prompts import MAX_TAKEN_APART_BYTES, MEDIA_TOKENS, TEMPLATE_TOKENS, media_in, prompts_in
from llamasup.protocol.body import Body

_SMALLEST_CHAT = b'{"messages": [{"role": "user", "content": "Hi"}]}'
_SPECIAL_TOKENS = 8  # an allowance for a plain prompt's start, end and separator tokens


async def count_prompt(child: Child, endpoint: Endpoint, body: Body) -> TokenCount | None:
    """Returns the number of tokens in the request's prompt, or None if the child cannot count them.

    If the child rejects the request with a 400 or a 500, the count is zero and is marked as inexact. The real request
    will be rejected in the same way, so it needs no room in the cache.
    """
    with suppress(ChildRefusal, KeyError, TypeError, RecursionError, msgspec.MsgspecError):
        try:
            tokens = await _count_with_template(child, endpoint, body.raw)
        except ChildRefusal as refusal:
            # The request itself will be refused in the same way, before it takes any of the cache.
            return TokenCount(0, is_exact=False) if refusal.status in (400, 500) else None
        media = media_in(body) if child.model.takes_media else 0
        if tokens is None and body.text_bytes > MAX_TAKEN_APART_BYTES:
            return None
        if tokens is None:
            return await _count_texts(child, endpoint, body, media)
        # Builds that have no `input_tokens` routes count a picture as the few tokens of its marker.
        if media and await _count_by_route(child, CHAT, _SMALLEST_CHAT) is None:
            return TokenCount(tokens + media * MEDIA_TOKENS, is_exact=False)
        return TokenCount(tokens, is_exact=True)
    return None


async def _count_with_template(child: Child, endpoint: Endpoint, body: bytes) -> int | None:
    """Counts the prompt with its chat template applied, or returns None if the child has no route for that."""
    tokens = await _count_by_route(child, endpoint, body)
    if tokens is None and endpoint is CHAT:
        return await _count_tokens(child, [(await child.post("/apply-template", body))["prompt"]])
    return tokens


async def _count_by_route(child: Child, endpoint: Endpoint, body: bytes) -> int | None:
    """Returns the prompt's token count from the endpoint's counting route, or None if the child has no such route."""
    route = endpoint.counted_at
    if not route or route in child.missing_routes:
        return None
    try:
        return int((await child.post(route, body))["input_tokens"])
    except ChildRefusal as refusal:
        if refusal.status != 404:
            raise
    child.missing_routes.add(route)
    return None


async def _count_texts(child: Child, endpoint: Endpoint, body: Body, media: int) -> TokenCount:
    """Returns the token count of the texts in the request, plus an allowance for the template and the media."""
    prompts = await asyncio.to_thread(prompts_in, endpoint, body, child.slots)
    pieces = [piece for prompt in prompts for piece in prompt]
    added = TEMPLATE_TOKENS if endpoint is RESPONSES else _SPECIAL_TOKENS * len(prompts)
    tokens = await _count_tokens(child, pieces)
    # A single plain prompt gets the same tokens here as in the real request. So if the count exceeds the context, the
    # prompt is certainly too long.
    if endpoint.prompt_lists and len(prompts) == 1 and not media and tokens > (child.context_length or tokens):
        return TokenCount(tokens, is_exact=True)
    return TokenCount(tokens + added + media * MEDIA_TOKENS, is_exact=False)


async def _count_tokens(child: Child, pieces: list[str | int]) -> int:
    request = msgspec.json.encode({"content": pieces, "add_special": True})
    return len((await child.post("/tokenize", request))["tokens"])
