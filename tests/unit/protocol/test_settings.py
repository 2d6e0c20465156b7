"""A request's settings count, and reach the model, however large the object that holds them is."""

import json

import msgspec
import pytest

from llamasup.config.endpoints import MESSAGES
from llamasup.config.schema import Pool
from llamasup.llama.as_chat import template_settings
from llamasup.protocol.body import LARGE_BYTES, MAX_SETTING_BYTES, read_json
from llamasup.protocol.pool_fields import with_pool_fields

each_size = pytest.mark.parametrize("size", [10, MAX_SETTING_BYTES + 1, LARGE_BYTES + 1])


def body_of(**fields):
    return read_json(json.dumps(fields, indent=1).encode(), 128)


def through_a_pool(body, **options):
    return json.loads(with_pool_fields([Pool(use="gpu/a", **options)], MESSAGES, body))


@each_size
def test_a_pool_keeps_the_extra_params_that_it_does_not_name(size):
    theirs = {"grammar": "a" * size, "min_p": 0.3, "seed": 1}
    sent = through_a_pool(body_of(extra_params=theirs), defaults={"min_p": 0.1, "temperature": 0.2}, set={"seed": 2})
    assert sent == {"temperature": 0.2, "extra_params": theirs | {"seed": 2}}


def test_a_pools_forced_field_is_not_overridden_from_extra_params():
    assert through_a_pool(body_of(extra_params={"n_predict": 9}), set={"max_tokens": 3}) == {"max_tokens": 3}


def test_extra_params_that_are_no_object_are_left_for_the_model_to_judge():
    assert through_a_pool(body_of(extra_params="x"), set={"max_tokens": 3}) == {"extra_params": "x", "max_tokens": 3}


@each_size
def test_a_template_gets_its_settings(size):
    arguments = {"enable_thinking": False, "documents": "a" * size}
    body = body_of(chat_template_kwargs=arguments, output_config={"format": "a" * size, "effort": "low"})
    settings = json.loads(msgspec.json.encode(template_settings(body)))
    assert settings == {"chat_template_kwargs": arguments, "reasoning_effort": "low"}
