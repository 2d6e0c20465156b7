"""Recognizes the next try of a cancelled request whose client saw only a dropped connection.

Once a keep-alive has been sent, a plain request can fail only by a dropped connection. SDKs take that for a fault of
the network and send the request again, which would undo the cancel.
"""

from llamasup.policy.recent import Recent

NEXT_TRY_SECONDS = 10
KEPT_REQUESTS = 100

_COMPARED_BYTES = 4096  # from the end of a body, since hashing all of a large one would stall other requests


class DroppedRequests:
    def __init__(self) -> None:
        self._dropped_at: Recent[int, float] = Recent(KEPT_REQUESTS)

    def on_dropped(self, client: str, body: bytes, now: float) -> None:
        self._dropped_at.put(_key_of(client, body), now)

    def take_next_try(self, client: str, body: bytes, now: float) -> bool:
        """Tells whether this request repeats one that was just dropped. Only the first repeat counts."""
        if not self._dropped_at:
            return False
        dropped_at = self._dropped_at.pop(_key_of(client, body), None)
        return dropped_at is not None and now - dropped_at <= NEXT_TRY_SECONDS


def _key_of(client: str, body: bytes) -> int:
    return hash((client, len(body), body[-_COMPARED_BYTES:]))
