from types import SimpleNamespace

import pytest

from llamasup.llama.ram_cache import options_that_keep_idle_slots

BUILD = SimpleNamespace(options={"cache-idle-slots"})


@pytest.mark.parametrize(
    ("options", "is_added"),
    [
        ({}, False),
        ({"cache-ram": "1024"}, True),
        ({"cache-ram": "0"}, False),  # llama.cpp then leaves idle slots alone
        ({"cache-ram": "-1"}, False),
        ({"cache-ram": "8192"}, False),
        ({"swa-full": "true"}, True),
        ({"swa-full": "true", "cache-idle-slots": "true"}, False),
    ],
)
def test_idle_slots_stay_only_where_ram_would_lose_them_and_the_preset_does_not_say(options, is_added):
    assert options_that_keep_idle_slots(options, BUILD) == ({"cache-idle-slots": "false"} if is_added else {})


def test_a_build_without_the_option_is_not_given_it():
    assert options_that_keep_idle_slots({"swa-full": "true"}, SimpleNamespace(options=set())) == {}
