"""A request's settings count, and reach the model, however large the object that holds them is."""

import json

import msgspec
import pytest

from llamasup.config.endpoints import CHAT, COMPLETIONS, ENDPOINT_AT, MESSAGES, RESPONSES
from llamasup.config.schema import Pool
from llamasup.llama.as_chat import template_settings
from llamasup.protocol.body import LARGE_BYTES, MAX_SETTING_BYTES, read_json
from llamasup.protocol.pool_fields import with_pool_fields

each_size = pytest.mark.parametrize("size", [10, MAX_SETTING_BYTES + 1, LARGE_BYTES + 1])


def body_of(**fields):
    return read_json(json.dumps(fields, indent=1).encode(), 128)


def through_a_pool(body, endpoint=MESSAGES, **options):
    return json.loads(with_pool_fields([Pool(use="gpu/a", **options)], endpoint, body))


@each_size
def test_a_pool_keeps_the_extra_params_that_it_does_not_name(size):
    theirs = {"grammar": "a" * size, "min_p": 0.3, "seed": 1}
    sent = through_a_pool(body_of(extra_params=theirs), defaults={"min_p": 0.1, "temperature": 0.2}, set={"seed": 2})
    assert sent == {"temperature": 0.2, "extra_params": theirs | {"seed": 2}}


def test_a_pools_forced_field_is_not_overridden_from_extra_params():
    assert through_a_pool(body_of(extra_params={"n_predict": 9}), set={"max_tokens": 3}) == {"max_tokens": 3}


def test_extra_params_that_are_no_object_are_left_for_the_model_to_judge():
    assert through_a_pool(body_of(extra_params="x"), set={"max_tokens": 3}) == {"extra_params": "x", "max_tokens": 3}


NAMED_TOOL = {"type": "function", "function": {"name": "visit"}}
CHAT_SCHEMA = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [1]}}}


@pytest.mark.parametrize(
    ("endpoint", "theirs", "pools", "forced"),
    [
        (
            RESPONSES,
            {"reasoning": {"effort": "high", "summary": "auto"}},
            {"reasoning_effort": "low"},
            {"reasoning": {"effort": "low", "summary": "auto"}},
        ),
        (
            ENDPOINT_AT["/v1/responses/input_tokens"],
            {"reasoning": {"effort": "high"}},
            {"reasoning_effort": None},
            {},
        ),
        (
            MESSAGES,
            {"extra_params": {"reasoning_effort": "high"}},
            {"reasoning_effort": "low"},
            {"output_config": {"effort": "low"}},
        ),
        (
            MESSAGES,
            {"thinking": {"type": "enabled", "budget_tokens": 8000}},
            {"reasoning_budget_tokens": 2000},
            {"thinking": {"type": "enabled", "budget_tokens": 2000}},
        ),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 8000}}, {"thinking_budget_tokens": None}, {}),
        (
            CHAT,
            {"chat_template_kwargs": {"reasoning_effort": "high", "a": 1}},
            {"reasoning_effort": "low"},
            {"chat_template_kwargs": {"a": 1}, "reasoning_effort": "low"},
        ),
        (CHAT, {"reasoning_budget_tokens": 8000}, {"thinking_budget_tokens": 9}, {"thinking_budget_tokens": 9}),
        (
            MESSAGES,
            {"tool_choice": {"type": "tool", "name": "leave", "disable_parallel_tool_use": True}},
            {"tool_choice": "required"},
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
        ),
        (
            MESSAGES,
            {"tool_choice": {"type": "auto"}},
            {"tool_choice": NAMED_TOOL},
            {"tool_choice": {"type": "tool", "name": "visit"}},
        ),
        (
            MESSAGES,
            {"tool_choice": {"type": "any"}},
            {"tool_choice": {"type": "auto"}},
            {"tool_choice": {"type": "auto"}},
        ),
        (
            RESPONSES,
            {"tool_choice": "auto"},
            {"tool_choice": NAMED_TOOL},
            {"tool_choice": {"type": "function", "name": "visit"}},
        ),
        (
            RESPONSES,
            {"text": {"format": {"type": "json_object"}, "verbosity": "low"}},
            {"response_format": CHAT_SCHEMA},
            {
                "text": {"format": {"type": "json_schema", "name": "a", "schema": {"enum": [1]}}, "verbosity": "low"},
                "response_format": CHAT_SCHEMA,
            },
        ),
        (
            MESSAGES,
            {"output_config": {"format": {"type": "json_schema", "schema": {}}}},
            {"response_format": CHAT_SCHEMA},
            {
                "output_config": {"format": {"type": "json_schema", "schema": {"enum": [1]}}},
                "extra_params": {"response_format": CHAT_SCHEMA},
            },
        ),
        (CHAT, {"json_schema": {"type": "array"}}, {"response_format": CHAT_SCHEMA}, {"response_format": CHAT_SCHEMA}),
        (
            CHAT,
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "array"}}}},
            {"response_format": CHAT_SCHEMA},
            {"response_format": CHAT_SCHEMA},
        ),
    ],
)
def test_a_field_in_any_spelling_is_kept_by_defaults_and_replaced_by_set(endpoint, theirs, pools, forced):
    assert through_a_pool(body_of(**theirs), endpoint, defaults=pools) == theirs
    assert through_a_pool(body_of(**theirs), endpoint, set=pools) == forced


@each_size
def test_a_template_gets_its_settings(size):
    arguments = {"enable_thinking": False, "documents": "a" * size}
    body = body_of(chat_template_kwargs=arguments, output_config={"format": "a" * size, "effort": "low"})
    settings = json.loads(msgspec.json.encode(template_settings(body, MESSAGES)))
    assert settings == {"chat_template_kwargs": arguments, "reasoning_effort": "low"}


def test_a_forced_format_leaves_the_schema_of_a_plain_prompt_which_is_all_that_llama_cpp_reads_there():
    sent = through_a_pool(body_of(json_schema={"type": "array"}), COMPLETIONS, set={"response_format": CHAT_SCHEMA})
    assert sent["json_schema"] == {"type": "array"}


def test_a_forced_budget_does_not_turn_thinking_on():
    sent = through_a_pool(body_of(thinking={"type": "disabled"}), MESSAGES, set={"thinking_budget_tokens": 512})
    assert sent["thinking"] == {"type": "disabled"}


@pytest.mark.parametrize(
    ("endpoint", "theirs"), [(CHAT, {"reasoning_effort": "high"}), (RESPONSES, {"reasoning": {"effort": "high"}})]
)
def test_an_effort_that_a_pool_sets_for_the_template_replaces_the_requests_own(endpoint, theirs):
    forced = {"chat_template_kwargs": {"reasoning_effort": "low"}}
    assert through_a_pool(body_of(**theirs), endpoint, set=forced) == forced


@pytest.mark.parametrize("option", ["set", "defaults"])
@pytest.mark.parametrize("order", [list, reversed])
def test_a_pool_may_give_the_effort_in_both_of_its_places(option, order):
    both = dict(order([("reasoning_effort", "low"), ("chat_template_kwargs", {"reasoning_effort": "low"})]))
    assert through_a_pool(body_of(), CHAT, **{option: both}) == both
