"""Decides a request's priority, and for how long it keeps an interactive session going.

The priority comes from the first of these sources that sets one:

1. The request's priority header.
2. `service_tier: flex` in its body, which means background.
3. Its client's `priority`. If that is background, the header cannot raise it.
4. The pool that the request named, and then each pool that it was redirected to.
5. The server of its first target. A CPU server's small embedding and reranking models are interactive by default.
   `ModelSet.default_priority` in engine/models.py applies this rule.
"""

from collections.abc import Sequence

from llamasup.config.schema import Pool, Priority


def priority_of_request(
    asked: Priority | None, of_route: Priority, *, is_flex: bool, of_client: Priority | None = None
) -> Priority:
    """Returns a request's priority by rules 1 to 3, or `of_route` if none of them applies.

    `asked` is the priority in the request's header, and `of_client` is the `priority` setting of its client.
    """
    if of_client is Priority.BACKGROUND:
        return of_client
    if asked:
        return asked
    return Priority.BACKGROUND if is_flex else of_client or of_route


def priority_of_route(pools: Sequence[Pool], of_first_server: Priority) -> Priority:
    """Returns the priority of the first pool that sets one (rule 4), or else `of_first_server` (rule 5)."""
    for pool in pools:
        if pool.priority:
            return pool.priority
    return of_first_server


def linger_of_route(pools: Sequence[Pool], default: float) -> float:
    """Returns the linger of the first pool that sets one, or else `default`."""
    for pool in pools:
        if pool.linger is not None:
            return pool.linger
    return default
