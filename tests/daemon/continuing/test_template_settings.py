"""A template is probed with the settings that llama.cpp itself takes from the request."""

import json

import msgspec

from llamasup.config.endpoints import CHAT, MESSAGES, RESPONSES
from llamasup.llama.as_chat import template_settings
from llamasup.protocol.body import read_json
from tests.rig.daemon import gpu, presets

HI = [{"role": "user", "content": "Hi"}]


def test_each_route_has_its_own_order_of_places_for_a_setting(start, current, tmp_path):
    template = tmp_path / "settings.jinja"
    template.write_text("{{ reasoning_effort }}{{ motto }}{% for each in messages %}{{ each.content }}{% endfor %}")
    daemon = start(llama_server=current, servers={"gpu": gpu(presets(a={"chat-template-file": template}))})

    def tokens_of(endpoint, request):
        return daemon.http.post(endpoint.counted_at, content=request).json()["input_tokens"]

    # Each place holds another number of words, so a prompt's length shows which place was read.
    top = {"reasoning_effort": "a", "chat_template_kwargs": {"motto": " b" * 16}}
    nested = {"reasoning": {"effort": "a a"}, "output_config": {"effort": "a a a a"}}
    extra = {"extra_params": {"reasoning_effort": "a a a a a a a a", "chat_template_kwargs": {"motto": " b" * 32}}}
    question = {"model": "a", "messages": HI, "input": HI}
    for endpoint in (CHAT, MESSAGES, RESPONSES):
        for fields in (top, nested, top | nested, top | nested | extra):
            body = read_json(json.dumps(question | fields).encode(), 128)
            probe = msgspec.json.encode(question | template_settings(body, endpoint))
            assert tokens_of(CHAT, probe) == tokens_of(endpoint, body.raw), (endpoint.path, fields)
