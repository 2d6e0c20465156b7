"""Recognizes the next try of a cancelled request whose client saw only a dropped connection.

Once a keep-alive has been sent, a plain request can fail only by a dropped connection. SDKs take that for a fault of
the network and send the request again, which would undo the cancel.
"""

from math import inf

from llamasup.policy.recent import Recent

NEXT_TRY_SECONDS = 10
KEPT_REQUESTS = 100


class DroppedRequests:
    def __init__(self) -> None:
        self._dropped_at: Recent[int, float] = Recent(KEPT_REQUESTS)  # by the hash of the client and the body
        self._last_dropped_at = -inf

    def on_dropped(self, client: str, body: bytes, now: float) -> None:
        self._dropped_at.put(hash((client, body)), now)
        self._last_dropped_at = now

    def take_next_try(self, client: str, body: bytes, now: float) -> bool:
        """Tells whether this request repeats one that was just dropped. Only the first repeat counts."""
        if now - self._last_dropped_at > NEXT_TRY_SECONDS:  # the usual case, in which no body needs hashing
            return False
        return now - self._dropped_at.pop(hash((client, body)), -inf) <= NEXT_TRY_SECONDS
