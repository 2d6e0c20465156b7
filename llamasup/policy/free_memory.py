"""Decides when enough of a device's memory is free for a load, given that a driver frees memory with a delay."""

from dataclasses import dataclass
from math import inf

from llamasup.config.units import MIB
from llamasup.policy.vram import Verdict

RELEASE_SECONDS = 30  # how long a driver may take to free what our own model held
SLACK_BYTES = 64 * MIB
SURE_SHARE_OF_AN_ESTIMATE = 0.75


@dataclass
class FreeMemory:
    """Decides from memory readings whether a load may start on a set of devices.

    A reading is the free memory plus what our own models hold, less what is set aside for the kept models.
    """

    last_room_bytes: int = 0  # the reading with which a load was last allowed
    unloaded_at: float = -inf

    def deadline(self, vram_wait: float, now: float) -> float:
        """Returns the time until which a load may wait for free memory, given that its wait begins at `now`."""
        return max(now + vram_wait, self.unloaded_at + RELEASE_SECONDS)

    def on_reading(self, room_bytes: int, verdict: Verdict, vram_wait: float, now: float) -> bool:
        """Tells whether a model may load now. If not, it must wait for memory.

        `room_bytes` is the new reading, and `verdict` says how much memory the model needs.
        """
        # After an unload, the load also waits up to `vram_wait` for the rest of the memory to come back. Otherwise
        # llama.cpp would shrink the model's context to what is free now.
        expected_bytes = min(verdict.ideal_free_bytes, self.last_room_bytes - SLACK_BYTES)
        is_coming_back = now < self.unloaded_at + vram_wait and room_bytes < expected_bytes
        if room_bytes >= verdict.least_free_bytes and not is_coming_back:
            self.last_room_bytes = room_bytes
            return True
        return False


def level_once_released(free_bytes: int, ours_bytes: int, total_bytes: int, *, is_measured: bool) -> int:
    """Returns how many bytes must be free for the memory of our models to count as released by the driver.

    Unless `is_measured`, `ours_bytes` is an estimate that may be too high, so only a part of it is expected back.
    """
    sure_bytes = ours_bytes if is_measured else round(SURE_SHARE_OF_AN_ESTIMATE * ours_bytes)
    return min(free_bytes + sure_bytes, total_bytes) - SLACK_BYTES
