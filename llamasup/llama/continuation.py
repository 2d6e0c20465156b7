"""Builds the request that makes a child continue an answer from the text written so far.

On the chat routes that text is appended as a final assistant message, called the prefill, which llama.cpp continues.
Not every template allows a prefill. So each time, the prefill is first rendered in a small test chat, with the
request's own template settings.

The chat routes accept no token ids, so llama.cpp tokenizes the prefill's text again. That may give other tokens than
the model chose, above all under a JSON schema, and the model would then continue differently. So with greedy sampling,
the answer is prefilled only as far as its text tokenizes to the model's own tokens, and the model generates the rest
again.
"""

import re
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from llamasup.config.endpoints import COMPLETIONS, MESSAGES, Endpoint
from llamasup.engine import Continuation
from llamasup.llama.as_chat import template_settings
from llamasup.llama.child import Child, ChildRefusal
from llamasup.llama.counting import count_prompt
from llamasup.policy.starts import common_length
from llamasup.policy.warm import CacheKind
from llamasup.protocol.answer_limits import answer_limit, limit_names
from llamasup.protocol.answers.completions import assistant_message
from llamasup.protocol.answers.requests import REASONING_IN_CONTENT, SHAPES, sampling_number
from llamasup.protocol.answers.shape import Carried, Sent, ends_in_a_word, first_character, read_list
from llamasup.protocol.answers.splice import CannotContinue
from llamasup.protocol.body import Body
from llamasup.protocol.json import Json, text_at

DEFAULT_MESSAGES_LIMIT = 4096  # llama.cpp's own
# An answer keeps growing while we decide whether to put it aside. This margin lets it still fit its context afterwards.
SPARE_TOKENS = 64
# The model generates at most this many events again to keep an answer exact. That takes a large model about a minute on
# a CPU, and beyond that, saving time matters more than exactness.
MAX_REPEATED_EVENTS = 512

_QUESTION = {"role": "user", "content": "Hi"}
_MARKER = "Zq7"
_SPACES_AFTER_THE_MARKER = re.compile(rf"{_MARKER}(\s*)")
_NO_PREFILL = "the model's template takes no prefill"


class _Prefill(NamedTuple):
    """Holds the reasoning and the content of a continuation's last message, and two renderings of a small test chat.

    `opening` is the test chat without that message, and `prompt` is the test chat with it.
    """

    reasoning: str = ""
    content: str = ""
    opening: str = ""
    prompt: str = ""


async def continuation_of(child: Child, endpoint: Endpoint, body: Body, sent: Sent) -> Continuation:
    """Returns the changes that make the request continue the answer in `sent`.

    It raises CannotContinue if the answer cannot be continued, or ChildRefusal if a call to the child fails.
    """
    kept = sent
    if endpoint is COMPLETIONS:
        fields, prompt_tokens = await _longer_prompt(child, body, "".join(sent.content))
    else:
        kept = await _part_to_prefill(child, endpoint, body, sent)
        fields, prompt_tokens = await _longer_chat(child, endpoint, body, kept)
    # Each event took at least one token, though the text may now be tokenized into fewer.
    answer_tokens = max(prompt_tokens, kept.text_events)
    is_spent = sent.is_closing and not sent.calls
    limit = _limit_of(child, endpoint, body)
    if limit is not None:
        answer_tokens = min(answer_tokens, limit)
        is_spent |= answer_tokens == limit
        fields[limit_names(endpoint)[0]] = limit - answer_tokens
    if is_spent:
        fields[limit_names(endpoint)[0]] = 1
    return Continuation(fields, Carried(answer_tokens, prompt_tokens, is_spent, sent.text_events - kept.text_events))


async def check_can_be_put_aside(child: Child, endpoint: Endpoint, body: Body, sent: Sent) -> None:
    """Checks that a running answer could be continued later if it were interrupted now.

    It raises CannotContinue if the answer could not be continued, or ChildRefusal if a call to the child fails.
    """
    if aborts_on_a_held_prompt(child):
        raise CannotContinue("this build of llama.cpp may abort when it continues a recurrent model")
    continuation = await continuation_of(child, endpoint, body, msgspec.structs.replace(sent, tokens=[]))
    count = await count_prompt(child, endpoint, body)
    if not count or count.tokens + continuation.carried.prompt_tokens + SPARE_TOKENS > (child.context_length or 0):
        raise CannotContinue("it has filled its context")


def aborts_on_a_held_prompt(child: Child) -> bool:
    """Tells whether the child may abort when it is sent exactly the tokens that a slot already holds.

    Builds before llama.cpp 1.0 do that with a recurrent model.
    """
    is_recurrent = child.model.header.cache_kind is CacheKind.RECURRENT
    return is_recurrent and "checkpoint-min-step" not in child.router.catalog.build.options


async def _longer_prompt(child: Child, body: Body, text: str) -> tuple[Json, int]:
    """Returns the `prompt` field with `text` appended, and the number of tokens that this adds."""
    given = body.fields["prompt"]
    parts = read_list(given) if first_character(given) == b"[" else [given]
    tokens = await _tokenize(child, text)
    spelled = b"".join(_bytes_of(token["piece"]) for token in tokens)
    # The text is sent as token ids if possible, so that it cannot merge with the prompt's last token. Some tokenizers
    # put a space before any text, so the ids are used only if they spell the text exactly.
    if spelled == text.encode() and not child.model.takes_media and first_character(parts[0]) not in (b"[", b"{"):
        return {"prompt": [*parts, *(token["id"] for token in tokens)]}, len(tokens)
    prompt = text_at(bytes(parts[0])) if len(parts) == 1 else None
    if prompt is None:
        raise CannotContinue("its prompt is not text")
    return {"prompt": prompt + text}, await _count(child, prompt + text) - await _count(child, prompt)


async def _longer_chat(child: Child, endpoint: Endpoint, body: Body, sent: Sent) -> tuple[Json, int]:
    """Returns the request fields that append the answer so far as a last message, and the number of tokens added."""
    prefill = await _prefill(child, endpoint, body, sent)
    if not prefill.prompt:
        return {}, 0
    added_tokens = await _count(child, prefill.prompt) - await _count(child, prefill.opening)
    return SHAPES[endpoint].with_prefill(body.fields, prefill.reasoning, prefill.content), added_tokens


async def _part_to_prefill(child: Child, endpoint: Endpoint, body: Body, sent: Sent) -> Sent:
    """Returns the part of `sent` to prefill: a prefix whose text gives the same tokens as the model generated.

    The model then generates the rest again. All of `sent` is returned instead if the model's tokens are not known, if
    the answer has tool calls or has begun its closing events, if sampling is not greedy, or if the model would have to
    repeat more than `MAX_REPEATED_EVENTS` events.
    """
    if not sent.tokens or sent.calls or sent.is_closing or not _is_greedy(child, body):
        return sent
    pieces = [*sent.reasoning, *sent.content]
    events = len(pieces)
    while len(pieces) - events <= MAX_REPEATED_EVENTS:
        kept = sent.up_to(events)
        prefill = await _prefill(child, endpoint, body, kept)
        excess_bytes = await _bytes_in_other_tokens(child, prefill, sent.tokens)
        if not excess_bytes:
            return kept
        while events and (excess_bytes > 0 or not ends_in_a_word(pieces[events - 1])):
            events -= 1
            excess_bytes -= len(pieces[events].encode())
    return sent


async def _bytes_in_other_tokens(child: Child, prefill: _Prefill, chosen: list[int]) -> int:
    """Returns how many bytes at the end of the prefill are not tokenized as the model wrote them.

    `chosen` holds the tokens that the model wrote. The prefill is tokenized and compared with them, and all bytes from
    the first differing token on are counted. The result is zero if no token differs.
    """
    written = [token["id"] for token in await _tokenize(child, prefill.opening)] + chosen
    tokens = await _tokenize(child, prefill.prompt)
    common = common_length([token["id"] for token in tokens], written)
    if common == len(written):
        return 0
    return sum(len(_bytes_of(token["piece"])) for token in tokens[common:])


def _is_greedy(child: Child, body: Body) -> bool:
    """Tells whether the model always takes its likeliest token, so that it would write the same text again.

    A fixed seed is not enough for that, since a continuation restarts the sampler.
    """
    temperature = _sampler_setting(child, body, "temperature", "temp")
    return (temperature is not None and temperature <= 0) or _sampler_setting(child, body, "top_k", "top-k") == 1


def _sampler_setting(child: Child, body: Body, field: str, option: str) -> float | None:
    """Returns the number in the request's `field`, or else in the preset's `option`, or else None."""
    value = sampling_number(body, field)
    if value is None:
        with suppress(ValueError):
            return float(_preset_option(child, option))
    return value


def _preset_option(child: Child, name: str) -> str:
    return child.model.options.get(child.router.catalog.build.options.canonical(name), "")


async def _prefill(child: Child, endpoint: Endpoint, body: Body, sent: Sent) -> _Prefill:
    """Returns the answer so far as the prefill of a continuation.

    It raises CannotContinue if the model's template or preset does not allow a prefill.
    """
    options = child.model.options
    if options.get("reasoning-format") in REASONING_IN_CONTENT or options.get("skip-chat-parsing") == "true":
        raise CannotContinue("its preset mixes reasoning into content")
    settings = template_settings(body, endpoint)
    reasoning = "".join(sent.reasoning)
    content = "".join(sent.content)
    if reasoning and content:
        reasoning = reasoning.removesuffix(await _spaces_after_reasoning(child, settings))
    if not (reasoning or content):
        return _Prefill()
    opening = await _render(child, settings)
    if content and sent.before_content is not None:
        reasoning, content = await _as_written(child, settings, opening + sent.before_content, reasoning, content)
    prompt = await _render(child, settings, assistant_message(reasoning, content))
    if reasoning not in prompt or not prompt.endswith(content or reasoning):
        raise CannotContinue(_NO_PREFILL)
    return _Prefill(reasoning, content, opening, prompt)


async def _as_written(child: Child, settings: Json, before: str, reasoning: str, content: str) -> tuple[str, str]:
    """Returns `reasoning` and `content` with the markup restored that the model wrote and the client never saw.

    The template then renders the prefill exactly as the model wrote it. `before` is all the text that preceded the
    content: the test chat's prompt, the reasoning and any markup.

    llama.cpp parses a prefill as it parses an answer, so the markup may be put in either part. The content is tried
    first, and then the reasoning. If neither works, the two are returned unchanged.
    """
    head = (await _render(child, settings, assistant_message(reasoning, _MARKER))).removesuffix(_MARKER)
    if before.startswith(head):
        return reasoning, before.removeprefix(head) + content
    head = (await _render(child, settings, assistant_message(_MARKER, ""))).removesuffix(_MARKER)
    if reasoning and before.startswith(head):
        return before.removeprefix(head) + content, ""
    return reasoning, content


async def _spaces_after_reasoning(child: Child, settings: Json) -> str:
    """Returns the whitespace that the template puts after the reasoning.

    llama.cpp streams this whitespace as part of the reasoning, and also adds it to a prefill, where it would be
    doubled.
    """
    found = _SPACES_AFTER_THE_MARKER.search(await _render(child, settings, assistant_message(_MARKER, "Hi")))
    if not found:
        raise CannotContinue(_NO_PREFILL)
    return found[1]


def _limit_of(child: Child, endpoint: Endpoint, body: Body) -> int | None:
    limit = answer_limit(endpoint, body)
    if limit is not None:
        return limit
    if endpoint is MESSAGES:
        return DEFAULT_MESSAGES_LIMIT
    of_the_preset = _preset_option(child, "n-predict")
    return int(of_the_preset) if of_the_preset.isdigit() else None


async def _render(child: Child, settings: Json, *prefill: Json) -> str:
    try:
        return str((await _post(child, "/apply-template", settings | {"messages": [_QUESTION, *prefill]}))["prompt"])
    except ChildRefusal as refusal:
        if refusal.status:
            raise CannotContinue(_NO_PREFILL) from None
        raise


async def _count(child: Child, text: str) -> int:
    return len((await _post(child, "/tokenize", {"content": text}))["tokens"])


async def _tokenize(child: Child, text: str) -> list[Json]:
    return list((await _post(child, "/tokenize", {"content": text, "with_pieces": True}))["tokens"])


async def _post(child: Child, path: str, request: Json) -> Any:
    return await child.post(path, msgspec.json.encode(request))


def _bytes_of(piece: str | list[int]) -> bytes:
    return piece.encode() if isinstance(piece, str) else bytes(piece)
