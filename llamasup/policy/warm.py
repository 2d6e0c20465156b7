"""Decides which conversations are worth saving, how far to rewind them first, and when saving no longer pays.

It also has the two budgets of a warm return: which saved files fit the disk, and whether weights fit the page cache.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from math import inf

from llamasup.config.units import MIB, show_duration
from llamasup.policy.file_sizes import FileSizes
from llamasup.policy.reason import Reason, Why

# The four kinds of *loss*, which is a save or a restore that failed or did not pay off.
NOT_REUSED = Why.NOT_REUSED
TOO_SLOW = Why.RECOMPUTING_IS_CHEAPER
SAVE_FAILED = Why.SAVE_FAILED
RESTORE_FAILED = Why.RESTORE_FAILED

STRIKES = 3
REST_SECONDS = 3600
REMEMBERED_BYTES = 8 * MIB  # the most bytes of request bodies that are kept for one child
# Templates write the start of an answer differently in later prompts. So the next prompt differs from this one in its
# last few tokens.
REWIND_TOKENS = 16
LAST_CHECKPOINT_TOKENS = 4  # how far before the end of a prompt llama.cpp takes its last checkpoint
# The distance back to the checkpoint before the last. A rewind computes at most this many tokens again.
CHECKPOINT_SPACING = 512
_BLANK_RETURNS_FOR_DOUBT = STRIKES - 1  # so that rewinding is tried before saving rests
_NEGLIGIBLE_SECONDS = 1.0
_TOKENS_FOR_A_RATE = 128
_SLOWDOWN_OF_A_LONG_PROMPT = 4  # the end of a long prompt is read several times slower than a short prompt


class CacheKind(StrEnum):
    """Names the kinds of KV cache. Only a full cache can rewind to any token; the others need a checkpoint."""

    FULL = "full"
    SLIDING = "sliding"
    RECURRENT = "recurrent"


@dataclass(frozen=True, slots=True)
class Turn:
    """Holds a conversation's latest request.

    If the request was broken off, `answer_tokens` is None and `prompt_tokens` is an estimate.
    """

    conversation: str
    prompt_tokens: int
    answer_tokens: int | None
    path: str
    body: bytes = field(repr=False)

    def could_fill(self, slot_tokens: int) -> bool:
        """Tells whether a slot that holds `slot_tokens` tokens could be the one with this turn.

        The slot may be one token short, since an answer's last token never enters the cache.
        """
        return self.answer_tokens is not None and 0 <= self.prompt_tokens + self.answer_tokens - slot_tokens <= 1


def with_turn(turns: list[Turn], turn: Turn, slots: int) -> list[Turn]:
    """Returns `turns` with `turn` added at the front, in place of any earlier turn of its conversation.

    `slots` is the most turns to keep. Older turns are dropped beyond that number, and once the bodies together take
    more than `REMEMBERED_BYTES`.
    """
    if len(turn.body) > REMEMBERED_BYTES:  # without its body, the turn can still be saved from its slot
        turn = replace(turn, body=b"")
    kept = [turn]
    size = len(turn.body)
    for older in turns:
        if older.conversation != turn.conversation and len(kept) < slots and size + len(older.body) <= REMEMBERED_BYTES:
            kept.append(older)
            size += len(older.body)
    return kept


def can_ask_again(turn: Turn, kind: CacheKind) -> bool:
    """Tells whether the turn's request may be sent to the model again.

    That is impossible if the request's body was not kept. It is also ruled out for a recurrent model whose answer had
    at most one token. The prompt would then be exactly what the slot holds, which makes build 9222 of llama.cpp abort.
    """
    if not turn.body:
        return False
    return kind is not CacheKind.RECURRENT or turn.answer_tokens is None or turn.answer_tokens > 1


def rewind_point(prompt_tokens: int, restored_tokens: int) -> int:
    """Returns how many of a prompt's tokens to keep, so that they are an exact prefix of the next turn's prompt.

    Normally that is all but the last `REWIND_TOKENS`. But a restored slot must be sent more than its `restored_tokens`.
    It cannot rewind to fewer, and build 9222 of llama.cpp aborts when a recurrent model is sent exactly that many.

    So a lower result is raised to `restored_tokens + 1`, unless that would reach the prompt's last checkpoint.
    """
    point = prompt_tokens - REWIND_TOKENS
    is_repeat = point <= restored_tokens < prompt_tokens - LAST_CHECKPOINT_TOKENS - 1
    return restored_tokens + 1 if is_repeat else max(point, 1)


def that_fit(sizes: Mapping[str, int], room: int) -> list[str]:
    """Returns the names in `sizes` whose sizes fit into `room` together. Earlier names are preferred."""
    chosen: list[str] = []
    for name, size in sizes.items():
        if size <= room:
            chosen.append(name)
            room -= size
    return chosen


def can_read_ahead(weights_bytes: int, available_bytes: int, in_use_bytes: Iterable[int], reserve_bytes: int) -> bool:
    """Tells whether `weights_bytes` fit into RAM without pushing out the weights that are in use.

    The weights in use are page cache, so the kernel includes them in `available_bytes`. `reserve_bytes` must stay free.
    """
    return weights_bytes + sum(in_use_bytes) + reserve_bytes <= available_bytes


@dataclass
class Ledger:
    """Tracks the costs and gains of saving one model's conversations.

    A *loss* is a save or a restore that failed or did not pay off. After `STRIKES` losses in a row, saving stops for an
    hour.
    """

    hits: int = 0
    misses: int = 0
    reused_tokens: int = 0
    tokens_per_second: float = 0  # of prompt processing; zero until it has been seen
    bytes_per_token: float = 0
    last_loss: Reason | None = None
    files_hold_checkpoints: bool = False  # judged by the file that was saved last
    _strikes: int = 0
    _rests_until: float = -inf
    _saving_seconds_per_byte: float = 0
    computed_tokens: int = 0  # tokens computed in order to save, which appear in no request's usage
    has_recomputed_from_ram: bool = False  # a conversation that the engine had moved to RAM was computed again
    file_sizes: FileSizes = field(default_factory=FileSizes)  # stays empty for a full cache
    _blank_returns: int = 0  # misses that reused nothing at all
    _furthest_back_tokens: int = 0  # the furthest that a restored cache has gone back and still been of use

    def why_not(self, now: float) -> Reason | None:
        """Says why saving has stopped for now, if it has."""
        if not self.last_loss or now >= self._rests_until:
            return None
        wait = show_duration(self._rests_until - now)
        return Reason(self.last_loss.code, f"{self.last_loss} ({self._strikes} losses in a row; next try in {wait})")

    def must_rewind(self, kind: CacheKind, *, has_full_window: bool) -> bool:
        """Tells whether a cache must be rewound before it is saved.

        A full cache never needs a rewind, and a sliding cache with `has_full_window` (the option `swa-full`) always
        needs one. Any other cache needs one unless its files hold checkpoints.

        Some builds write the file format that can hold checkpoints, but leave them out. A prompt then reuses nothing of
        a restored file. One such miss proves little, since the client may have edited its prompt. After several misses,
        the files are taken to lack checkpoints, unless an earlier restore has been seen to use a checkpoint.
        """
        if kind is CacheKind.FULL:
            return False
        if kind is CacheKind.SLIDING and has_full_window:
            return True
        reach_tokens = CHECKPOINT_SPACING if kind is CacheKind.SLIDING else 0
        has_used_a_checkpoint = self._furthest_back_tokens > reach_tokens
        is_doubted = self._blank_returns >= _BLANK_RETURNS_FOR_DOUBT and not has_used_a_checkpoint
        return not self.files_hold_checkpoints or is_doubted

    def expected_bytes(self, tokens: int, *, errs_high: bool = False) -> int:
        """Returns the expected size in bytes of a conversation of `tokens` tokens, or zero before the first save.

        Where the size is uncertain, the result errs low, unless `errs_high` is set. Too low an estimate is corrected by
        the next save. Too high an estimate could have every save refused for its size, and so would never be corrected.
        """
        if self.file_sizes.are_known:
            return round(self.file_sizes.predict(tokens, errs_high=errs_high))
        return round(tokens * self.bytes_per_token)

    def on_prompt(self, processed_tokens: int, tokens_per_second: float | None) -> None:
        if tokens_per_second and processed_tokens >= _TOKENS_FOR_A_RATE:
            self.tokens_per_second = tokens_per_second

    def on_return(self, restored_tokens: int, prompt_tokens: int, cached_tokens: int, now: float) -> bool:
        """Counts the first turn of a restored conversation, and tells whether it gained by the restore.

        The turn gained if it reused at least half of the restored tokens, or half of its prompt if that is shorter.
        """
        if cached_tokens:
            self._furthest_back_tokens = max(self._furthest_back_tokens, restored_tokens - cached_tokens)
        else:
            self._blank_returns += 1
        if 2 * cached_tokens < min(restored_tokens, prompt_tokens):
            self.misses += 1
            text = f"the next turn reused {cached_tokens} of {restored_tokens} restored tokens"
            self.on_loss(Reason(NOT_REUSED, text), now)
            return False
        self.hits += 1
        self.reused_tokens += cached_tokens
        self._forgive(NOT_REUSED, RESTORE_FAILED)
        return True

    def on_saved(self, tokens: int, size_bytes: int, seconds: float, now: float) -> None:
        self.bytes_per_token = size_bytes / tokens
        self._saving_seconds_per_byte = seconds / size_bytes
        recomputing = self.seconds_to_compute(tokens)
        if seconds > _NEGLIGIBLE_SECONDS and 0 < recomputing < 2 * seconds:  # the restore will take about as long
            figures = f"{tokens} tokens took {show_duration(seconds)} to save, {show_duration(recomputing)} to compute"
            self.on_loss(Reason(TOO_SLOW, f"recomputing is cheaper: {figures}"), now)
        else:
            self._forgive(TOO_SLOW, SAVE_FAILED)

    def on_loss(self, reason: Reason, now: float) -> None:
        self.last_loss = reason
        self._strikes += 1
        if self._strikes >= STRIKES:
            self._rests_until = now + REST_SECONDS

    def is_saving_cheaper(self, tokens: int, unsaved_tokens: int) -> bool:
        """Tells whether saving all `tokens` again is faster than later recomputing the `unsaved_tokens` among them.

        The answer is also yes for a first save, for a save of at most a second, and while either speed is unknown.
        """
        saving = self.expected_bytes(tokens) * self._saving_seconds_per_byte
        is_growth = unsaved_tokens < tokens  # a first save is always tried; `on_saved` checks that it paid
        return not (is_growth and saving > _NEGLIGIBLE_SECONDS and 0 < self.seconds_to_compute(unsaved_tokens) < saving)

    def seconds_to_compute(self, tokens: int) -> float:
        return tokens / self.tokens_per_second if self.tokens_per_second else 0

    def seconds_for_a_batch(self, batch_tokens: int, stall_timeout: float) -> float:
        """Returns how long to wait for the engine to compute one batch of `batch_tokens` prompt tokens.

        The engine's speed may be unknown, or may have been measured on a far shorter prompt, so the result is at least
        `stall_timeout`. Giving up sooner would gain little, since a request must wait for that batch in any case.
        """
        return max(_SLOWDOWN_OF_A_LONG_PROMPT * self.seconds_to_compute(batch_tokens), stall_timeout)

    def seconds_for_recall(self, turn: Turn) -> float:
        """Returns how long to wait for a conversation to be fetched from llama.cpp's RAM cache.

        A longer fetch is taken to mean that the conversation was not in RAM, and that llama.cpp is computing it again.
        The wait is infinite until the model's speed of prompt processing is known.
        """
        if not self.tokens_per_second:
            return inf
        return _NEGLIGIBLE_SECONDS + self.seconds_to_compute(CHECKPOINT_SPACING + turn.prompt_tokens // 4)

    def _forgive(self, *codes: Why) -> None:
        if self.last_loss and self.last_loss.code in codes:
            self.last_loss = None
            self._strikes = 0
            self._rests_until = -inf
