"""Applies a pool's `set` and `defaults` to a request. They use chat's field names, which are translated per route."""

from collections.abc import Mapping, Sequence

import msgspec

from llamasup.config.endpoints import DialectName, Endpoint
from llamasup.config.schema import Pool
from llamasup.protocol.body import EXTRA_PARAMS, JSON, Body
from llamasup.protocol.json import Json

_SYNONYMS = (("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"), ("stop", "stop_sequences"))
_OWN_NAMES = {
    DialectName.MESSAGES: ("max_tokens", "stop_sequences"),
    DialectName.RESPONSES: ("max_output_tokens", "stop"),
    DialectName.NATIVE: ("n_predict", "stop"),
}
# llama.cpp drops any other top-level field of a Messages request.
_KNOWN_TO_MESSAGES = frozenset(
    {"max_tokens", "stop_sequences", "temperature", "top_p", "top_k", "chat_template_kwargs", "thinking", "system"}
    | {"output_config", "metadata", "tools", "tool_choice"}
)


def has_fields_for(pools: Sequence[Pool], endpoint: Endpoint, body: Body) -> bool:
    return any(pool.set or pool.defaults for pool in pools) and endpoint.takes_pool_fields and body.content_type == JSON


def with_pool_fields(pools: Sequence[Pool], endpoint: Endpoint, body: Body) -> bytes:
    """Returns the body with each pool's `defaults` and then its `set` applied, in the order of `pools`.

    A default only fills a field that is missing or null, and `set` replaces the request's value. Where both values are
    objects, they are merged by the same rules.
    """
    fields: Json = dict(body.fields)
    extra: Json = dict(body.fields_inside(EXTRA_PARAMS))
    for pool in pools:
        for name, value in pool.defaults.items():
            _put(fields, extra, endpoint, name, value, is_forced=False)
        for name, value in pool.set.items():
            _put(fields, extra, endpoint, name, value, is_forced=True)
    if extra:
        fields[EXTRA_PARAMS] = extra
    elif body.fields_inside(EXTRA_PARAMS):  # the pools have replaced all that it held
        fields.pop(EXTRA_PARAMS, None)
    return msgspec.json.encode(fields)


def _put(fields: Json, extra: Json, endpoint: Endpoint, name: str, value: object, *, is_forced: bool) -> None:
    names = next((group for group in _SYNONYMS if name in group), (name,))
    given = [_decoded(place[each]) for place in (extra, fields) for each in names if each in place]
    theirs = next((each for each in given if each is not None), None)
    if theirs is not None and not (is_forced or isinstance(value, dict)):
        return
    for each in names:
        fields.pop(each, None)
        extra.pop(each, None)
    own_name = next((each for each in _OWN_NAMES.get(endpoint.dialect, ()) if each in names), name)
    place = extra if endpoint.dialect is DialectName.MESSAGES and own_name not in _KNOWN_TO_MESSAGES else fields
    merged = _merged(theirs, value) if is_forced or theirs is None else _merged(value, theirs)
    if merged is not None:
        place[own_name] = [merged] if own_name == "stop_sequences" and isinstance(merged, str) else merged


def _decoded(value: object) -> object:
    return msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else value


def _merged(under: object, over: object) -> object:
    if isinstance(under, Mapping) and isinstance(over, Mapping):
        return {**under, **{name: _merged(under.get(name), value) for name, value in over.items()}}
    return over
