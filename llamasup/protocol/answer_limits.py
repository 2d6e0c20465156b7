"""Reads the limit that a request sets on the tokens of its answer. Each route has its own names for that limit."""

from llamasup.config.endpoints import MESSAGES, RESPONSES, Endpoint
from llamasup.protocol.body import EXTRA_PARAMS, Body

USUAL_LIMIT_NAMES = ("n_predict", "max_completion_tokens", "max_tokens")  # the first that is set wins
_LIMIT_NAMES_AT = {
    RESPONSES.path: ("n_predict", "max_completion_tokens", "max_output_tokens", "max_tokens"),
    MESSAGES.path: ("max_tokens",),
}


def limit_names(endpoint: Endpoint) -> tuple[str, ...]:
    """Returns the names of the fields that limit an answer on this route, in order of precedence."""
    return _LIMIT_NAMES_AT.get(endpoint.path, USUAL_LIMIT_NAMES)


def answer_limit(endpoint: Endpoint, body: Body) -> int | None:
    """Returns the most tokens that the answer can have, or None if the request sets no limit.

    Only some builds and routes read `extra_params`, so it is not known whether a limit there or the top-level limit
    will apply. The larger of the two is returned, and a limit that is only in `extra_params` does not count.
    """
    limit = body.first_integer(limit_names(endpoint))
    extra_limit = body.first_integer(USUAL_LIMIT_NAMES, inside=EXTRA_PARAMS) or 0
    if limit is None or limit < 0 or extra_limit < 0:  # a negative number means no limit
        return None
    return max(limit, extra_limit)


def may_be_limited_to(tokens: int, endpoint: Endpoint, body: Body) -> bool:
    """Tells whether the request has a limit of at most `tokens`, at its top level or in `extra_params`."""
    limits = (body.first_integer(limit_names(endpoint)), body.first_integer(USUAL_LIMIT_NAMES, inside=EXTRA_PARAMS))
    return any(limit is not None and 0 <= limit <= tokens for limit in limits)
