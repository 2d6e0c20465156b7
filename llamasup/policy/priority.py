"""Decides a request's priority, and for how long it keeps an interactive session going.

The first of these that says anything sets the priority:

1. The request's priority header.
2. `service_tier: flex` in its body, which means background.
3. The pool that it named, and then each pool that it was sent on to.
4. The server of its first target. A CPU server's small embedding and reranking models are interactive by default.
"""

from collections.abc import Sequence

from llamasup.config.schema import Pool, Priority


def priority_of_request(asked: Priority | None, of_route: Priority, *, is_flex: bool) -> Priority:
    """Applies rules 1 and 2."""
    if asked:
        return asked
    return Priority.BACKGROUND if is_flex else of_route


def priority_of_route(pools: Sequence[Pool], of_first_server: Priority) -> Priority:
    """Applies rules 3 and 4."""
    return next((pool.priority for pool in pools if pool.priority), of_first_server)


def linger_of_route(pools: Sequence[Pool], default: float) -> float:
    """Returns the linger of the first pool that sets one."""
    return next((pool.linger for pool in pools if pool.linger is not None), default)
