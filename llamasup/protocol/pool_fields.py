"""Applies a pool's `set` and `defaults` to a request.

Both settings use the field names of chat completions, and this module translates them for the request's route. The
target has not been chosen yet, and may be a cloud provider. So each field is written as the route's own API spells it,
and the chat completions spelling is used only where llama.cpp needs it.
"""

from collections.abc import Mapping, Sequence

import msgspec

from llamasup.config.endpoints import COMPLETIONS, DialectName, Endpoint
from llamasup.config.schema import Pool
from llamasup.protocol.body import EXTRA_PARAMS, JSON, Body
from llamasup.protocol.json import Json
from llamasup.protocol.spellings import (
    BUDGET,
    EFFORT,
    FORMAT,
    KNOWN_TO_MESSAGES,
    NESTED,
    TOOL_CHOICE,
    Nested,
    own_format,
    own_tool_choice,
    request_dialect,
)

_SYNONYMS = (
    ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict"),
    ("stop", "stop_sequences"),
    (BUDGET, "reasoning_budget_tokens"),
    (FORMAT, "json_schema"),
)
_OWN_NAMES = {
    DialectName.MESSAGES: ("max_tokens", "stop_sequences"),
    DialectName.RESPONSES: ("max_output_tokens", "stop"),
    DialectName.NATIVE: ("n_predict", "stop"),
}
# Each of these objects is one choice, and a blend of two would be what neither the pool nor the client asked for.
_NEVER_MERGED = (FORMAT, TOOL_CHOICE)
_TEMPLATE_SETTINGS = "chat_template_kwargs"  # llama.cpp reads an effort here too, unless the request has another
_ONE_CALL_AT_MOST = "disable_parallel_tool_use"  # a setting of its own, which Messages keeps inside `tool_choice`


def has_fields_for(pools: Sequence[Pool], endpoint: Endpoint, body: Body) -> bool:
    return any(pool.set or pool.defaults for pool in pools) and endpoint.takes_pool_fields and body.content_type == JSON


def with_pool_fields(pools: Sequence[Pool], endpoint: Endpoint, body: Body) -> bytes:
    """Returns the body with each pool's `defaults` and then its `set` applied, in the order of `pools`.

    A field may have several spellings, such as `max_tokens` and `n_predict`. A default applies only if the request has
    no value other than null under any of them. A value in `set` replaces the request's value under all of them.

    If the pool's value and the request's are both objects, they are merged key by key, by the same rules. A response
    format or a `tool_choice` is never merged.
    """
    draft = _Draft(endpoint, body)
    for pool in pools:
        # A pool may give the reasoning effort both as a field and inside `chat_template_kwargs`. So this looks for the
        # request's own effort first, or it could mistake the pool's for the request's.
        has_an_effort = draft.has_an_effort_for_the_template()
        for name, value in pool.defaults.items():
            if not (name == EFFORT and has_an_effort):
                draft.put(name, value, is_forced=False)
        if _names_an_effort(pool.set):
            draft.remove_the_effort()
        for name, value in pool.set.items():
            draft.put(name, value, is_forced=True)
    if draft.extra:
        draft.fields[EXTRA_PARAMS] = draft.extra
    elif body.fields_inside(EXTRA_PARAMS):  # the pools have replaced all that it held
        draft.fields.pop(EXTRA_PARAMS, None)
    return msgspec.json.encode(draft.fields)


class _Draft:
    """Holds a request's top-level fields and its `extra_params` while pools change them."""

    def __init__(self, endpoint: Endpoint, body: Body) -> None:
        self.fields: Json = dict(body.fields)
        self.extra: Json = dict(body.fields_inside(EXTRA_PARAMS))
        self._dialect = request_dialect(endpoint)
        self._is_a_plain_prompt = endpoint is COMPLETIONS or endpoint.dialect is DialectName.NATIVE

    def put(self, name: str, value: object, *, is_forced: bool) -> None:
        names = self._spellings_of(name)
        nested = NESTED.get((self._dialect, names[0]))
        theirs = self._given(names, nested)
        if theirs is not None and isinstance(value, dict) and names[0] not in _NEVER_MERGED:
            value = _merged(theirs, value) if is_forced else _merged(value, theirs)
        elif theirs is not None and not is_forced:
            return
        self._remove(names, nested)
        if value is None:
            return
        if name == TOOL_CHOICE:
            self._write_tool_choice(value, theirs)
        elif not nested:
            own_name = next((each for each in _OWN_NAMES.get(self._dialect, ()) if each in names), name)
            self._write(own_name, [value] if own_name == "stop_sequences" and isinstance(value, str) else value)
        elif BUDGET in names:
            self._write_budget(nested, value, is_forced=is_forced)
        elif FORMAT in names:
            self._write_format(nested, name, value)
        else:
            self._write_inside(nested, value)

    def has_an_effort_for_the_template(self) -> bool:
        return self._object(_TEMPLATE_SETTINGS).get(EFFORT) is not None

    def remove_the_effort(self) -> None:
        self._remove((EFFORT,), NESTED.get((self._dialect, EFFORT)))
        self._remove_inside(Nested(_TEMPLATE_SETTINGS, EFFORT))

    def _spellings_of(self, name: str) -> tuple[str, ...]:
        names = next((group for group in _SYNONYMS if name in group), (name,))
        # Without a chat template, llama.cpp reads only `json_schema`, which `response_format` then cannot replace.
        return (name,) if FORMAT in names and self._is_a_plain_prompt else names

    def _given(self, names: tuple[str, ...], nested: Nested | None) -> object:
        """Returns the request's value under any of these spellings, or None if it has none."""
        values = [place.get(name) for place in (self.extra, self.fields) for name in names]
        if nested:
            values.append(self._object(nested.holder).get(nested.name))
        return next((value for value in map(_decoded, values) if value is not None), None)

    def _remove(self, names: tuple[str, ...], nested: Nested | None) -> None:
        for name in names:
            self.fields.pop(name, None)
            self.extra.pop(name, None)
        if nested:  # `thinking` goes with its budget, since it is not valid without one
            self._remove_inside(nested, takes_its_holder=BUDGET in names)

    def _remove_inside(self, nested: Nested, *, takes_its_holder: bool = False) -> None:
        holder = self._object(nested.holder)
        if holder.pop(nested.name, None) is None:
            return
        if holder and not takes_its_holder:
            self.fields[nested.holder] = holder
        else:
            del self.fields[nested.holder]

    def _write(self, name: str, value: object) -> None:
        is_dropped_at_the_top = self._dialect is DialectName.MESSAGES and name not in KNOWN_TO_MESSAGES
        place = self.extra if is_dropped_at_the_top else self.fields
        place[name] = value

    def _write_inside(self, nested: Nested, value: object) -> None:
        self.fields[nested.holder] = self._object(nested.holder) | {nested.name: value}

    def _write_budget(self, nested: Nested, tokens: object, *, is_forced: bool) -> None:
        thinking = self._object(nested.holder)
        kind = thinking.get("type", "enabled")
        if kind == "enabled" or (is_forced and kind != "disabled"):
            self.fields[nested.holder] = thinking | {"type": "enabled", nested.name: tokens}
        else:  # a default must not change the client's kind of thinking, and no budget may turn thinking on
            self._write(BUDGET, tokens)

    def _write_format(self, nested: Nested, name: str, value: object) -> None:
        """Writes a response format both under its chat completions name, and in the route's own field `nested`.

        A provider reads the route's own field. llama.cpp reads only the chat completions name on Messages, and build
        9222 does the same on Responses.
        """
        self._write(name, value)
        translated = own_format(self._dialect, value) if name == FORMAT else None
        if translated:
            self._write_inside(nested, translated)

    def _write_tool_choice(self, value: object, theirs: object) -> None:
        choice = own_tool_choice(self._dialect, value)
        if self._dialect is DialectName.MESSAGES and choice == {"type": "none"}:
            self.extra[TOOL_CHOICE] = "none"  # llama.cpp ignores Anthropic's spelling of this one choice
        elif isinstance(choice, dict) and isinstance(theirs, dict) and _ONE_CALL_AT_MOST in theirs:
            choice = {_ONE_CALL_AT_MOST: theirs[_ONE_CALL_AT_MOST], **choice}
        self.fields[TOOL_CHOICE] = choice

    def _object(self, name: str) -> Json:
        """Returns a copy of the top-level object `name`, or {} if that field is missing or is not an object."""
        value = _decoded(self.fields.get(name))
        return dict(value) if isinstance(value, dict) else {}


def _names_an_effort(fields: Mapping[str, object]) -> bool:
    for_the_template = fields.get(_TEMPLATE_SETTINGS)
    return EFFORT in fields or (isinstance(for_the_template, Mapping) and EFFORT in for_the_template)


def _decoded(value: object) -> object:
    return msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else value


def _merged(under: object, over: object) -> object:
    if isinstance(under, Mapping) and isinstance(over, Mapping):
        return {**under, **{name: _merged(under.get(name), value) for name, value in over.items()}}
    return over
