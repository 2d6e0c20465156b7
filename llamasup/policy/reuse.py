"""Explains why a part of a prompt did not come from the cache, given what was cached when its request started."""

from dataclasses import dataclass

from llamasup.policy.reason import Reason, Why
from llamasup.policy.warm import REWIND_TOKENS, CacheKind

_SLACK_TOKENS = 2 * REWIND_TOKENS

TOO_SHORT = Reason(Why.NOT_KEPT, "only llama.cpp keeps a prompt that is shorter than warm_return.min_tokens")


@dataclass(slots=True)
class CachedAtStart:
    """Records what was cached of a request's conversation when the request started, and what was restored for it."""

    known_tokens: int = 0  # the length of the conversation's previous prompt
    is_in_a_slot: bool = False
    restored_tokens: int = 0  # restored from the conversation's own file
    has_anothers_start: bool = False  # a file that shares its start was restored instead
    computed_tokens: int = 0  # tokens of that shared start that were computed just before the request
    trouble: str | None = None  # why the restore failed, if it did


def why_not_more(
    offer: CachedAtStart, prompt_tokens: int, cached_tokens: int, kind: CacheKind, unsaved: Reason | None
) -> Reason:
    """Says why only `cached_tokens` of the prompt came from the cache.

    `unsaved` is the reason that the model's conversations are not being saved, or None if they are.
    """
    source = "its conversation was restored" if offer.restored_tokens else "the model still had its conversation"
    if offer.known_tokens and cached_tokens + _SLACK_TOKENS >= min(offer.known_tokens, prompt_tokens):
        return Reason(Why.NEW_TOKENS, f"{source}, and the rest is new since its last turn")
    if offer.trouble:
        return Reason(Why.RESTORE_FAILED, f"its conversation could not be restored: {offer.trouble}")
    if offer.restored_tokens and cached_tokens + _SLACK_TOKENS >= offer.restored_tokens:
        return Reason(Why.NOT_KEPT, f"{source}, but only its first {offer.restored_tokens} tokens had been saved")
    if offer.restored_tokens or offer.is_in_a_slot:
        where = f"after token {cached_tokens}"
        if kind is not CacheKind.FULL:
            where = f"somewhere {where}, which is as near as a {kind} cache can go back"
        return Reason(Why.PROMPT_CHANGED, f"{source}, but this prompt differs from the last {where}")
    because = f": {unsaved}" if unsaved else ""
    if offer.known_tokens:
        return Reason(Why.NOT_KEPT, f"llama.cpp had dropped its conversation, or this prompt differs from it{because}")
    if offer.computed_tokens:
        start = f"{offer.computed_tokens} tokens of the start that it shares with another"
        return Reason(Why.NEW_CONVERSATION, f"it is a new conversation, and {start} were computed first, to be saved")
    if offer.has_anothers_start:
        return Reason(Why.NEW_CONVERSATION, "it is a new conversation, and got the start that it shares with another")
    return Reason(Why.NEW_CONVERSATION, f"no earlier turn of its conversation is kept{because}")
