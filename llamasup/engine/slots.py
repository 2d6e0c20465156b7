"""Defines how the supervisor saves and restores the conversations in an instance's slots, where the engine can."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from llamasup.engine.models import TokenCount
from llamasup.policy.kept import Slot
from llamasup.policy.shelf import SlotLayout
from llamasup.policy.warm import Ledger, Turn
from llamasup.protocol.answers.shape import Written
from llamasup.protocol.call import Call


@dataclass(frozen=True)
class SavedSlot:
    path: Path
    tokens: int
    bytes: int


class SlotSaver(Protocol):
    """Saves conversations of an instance to files. Each saver is used for one round of saving."""

    saved: dict[str, SavedSlot]  # by conversation; every file here is complete, even if `run` fails
    written_bytes: int  # including the files that were not kept

    @property
    def computed_tokens(self) -> int: ...

    @property
    def writing_seconds(self) -> float:
        """Returns the seconds that the engine has spent writing slots to files, without the time in its queue."""

    async def run(
        self,
        turns: list[Turn],
        seconds_left: Callable[[], float],
        *,
        may_compute: bool,
        slots: Mapping[str, int] | None = None,
        is_last: bool = False,
    ) -> None:
        """Saves as many conversations of `turns` as it can. The caller sets the deadline.

        The saver starts no computation that would outlast `seconds_left`. It raises TimeoutError if it gives up
        fetching a conversation from the engine's RAM cache.

        `slots` gives the slot of each conversation whose slot is known. Without `may_compute`, no tokens are computed.
        `is_last` marks the instance's last save, after which the contents of its slots no longer matter.
        """

    async def compute_start(self, tokens: list[int], slot: int | None) -> int:
        """Computes `tokens` in `slot`, or in any slot if `slot` is None, and returns the slot that holds them."""

    async def save_start(self, name: str, slot: int, tokens: int) -> None:
        """Saves `slot` as `name`, provided that the slot still holds the start that `compute_start` put there.

        `tokens` is the length of that start, which the slot's length must match.
        """

    def delete_the_rest(self) -> None:
        """Deletes the files that this saver wrote, except those in `saved`. The call blocks."""


class SlotFiles(Protocol):
    """Saves an instance's prompt caches to files, and restores them. The caller sets the deadlines.

    Any async method may raise LlamasupError or OSError.
    """

    async def check_support(self) -> None:
        """Asks the loaded instance whether it can save slots, and stores the answer for `ModelSpec.why_not_saved`."""

    async def inspect(self, file: Path, ledger: Ledger) -> None:
        """Finds out the format of a saved file, and records it in `ledger`."""

    @property
    def layout(self) -> SlotLayout: ...

    @property
    def may_sleep(self) -> bool:
        """Tells whether the instance may go to sleep when it is idle, which drops its model and empties its slots.

        If a request holds a lease on a sleeping instance, `read` wakes the instance. That takes as long as a load.
        """

    @property
    def batch_tokens(self) -> int:
        """Returns the most tokens that the instance computes in one batch.

        The instance saves, restores or erases a slot only between two batches.
        """

    def restores_only_when_idle(self, ledger: Ledger) -> bool:
        """Tells whether a file can be restored only while no other slot is in use."""

    def must_rewind(self, ledger: Ledger) -> bool:
        """Tells whether a slot must be rewound by a few tokens before it is saved.

        A rewind is needed if a restored file can help only a prompt that begins with all of the file's tokens.
        """

    async def read(self) -> list[Slot]: ...

    async def count(self, call: Call) -> TokenCount | None:
        """Returns the number of tokens in the request's prompt, or None if the instance cannot count them."""

    async def tokens_of(self, call: Call) -> list[int]:
        """Returns tokens that begin like the request's prompt, so that its start can be compared with saved files.

        The list is empty if the instance cannot render the prompt, or cannot compute a prefix of it separately.
        """

    async def tokens_in(self, saved: SavedSlot) -> list[int]:
        """Returns the tokens in a saved file, or an empty list if they cannot be read."""

    async def answer_in(self, saved: SavedSlot, prompt_tokens: int) -> Written:
        """Returns the answer that follows the first `prompt_tokens` tokens of a saved file.

        The result is an empty `Written` if the answer cannot be read.
        """

    def body_in_slot(self, body: bytes, slot: int) -> bytes:
        """Returns `body`, changed so that the request runs in `slot`.

        A body that already names a slot, or whose `prompt` is a list, is returned unchanged.
        """

    async def erase(self, slot: int) -> None: ...

    async def restore(self, slot: int, file: Path) -> None:
        """Loads a file into a slot."""

    def saver(self, new_file: Callable[[int], Path], ledger: Ledger, restored_tokens: Mapping[str, int]) -> SlotSaver:
        """Returns a saver. For each file, the saver calls `new_file` with the expected size in bytes to get a path.

        `restored_tokens` says how many tokens were restored for each conversation, which affects how far a slot is
        rewound.
        """
