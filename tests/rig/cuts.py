"""Streams on all four routes, read by the official SDKs, and cut at a chosen event."""

import json
import os
import signal
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import anthropic
import httpx
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.rig.agents import CALLS_TOOLS, END_OF_TURN
from tests.rig.daemon import cpu, presets, text_of
from tests.rig.parts import CHAT
from tests.rig.waiting import in_background

ROUTES = ("chat", "completions", "messages", "responses")
NOW = {"X-Llamasup-Priority": "interactive"}
SDK_ERRORS = (openai.APIError, anthropic.APIError)
THINKS = {"chat-template-file": Path(__file__).with_name("thinking_template.jinja")}
THINKING_TOKENS = 10  # the chat model never ends its reasoning by itself
CITY = {
    "type": "object",
    "properties": {name: {"type": "string", "maxLength": 24} for name in ("city", "country", "river")},
    "required": ["city", "country", "river"],
    "additionalProperties": False,
}
PLACES = [f"the {side} bank of the long river, where the old mill stands by the bridge" for side in ("left", "right")]
TRIP = {
    "type": "object",
    "properties": {name: {"enum": PLACES} for name in ("start", "end")},
    "required": ["start", "end"],
    "additionalProperties": False,
}
# Makes the model say one word, and then call the tool.
FORCED_CALL = {"logit_bias": [["Well", 70], ["@", 40], [END_OF_TURN, 100]], "presence_penalty": 60, "repeat_last_n": 1}
MODEL_FOR = {"text": "plain", "reasoning": "thinks", "after reasoning": "thinks", "schema": "plain", "tool": "calls"}


def one_slot_server(calling_model=CHAT, **options):
    """A CPU server, on which an interactive request puts a background stream back. It has a model for each kind."""
    chat = {"model": CHAT, "parallel": 1, "context-shift": "false", **options}
    calls = chat | CALLS_TOOLS | {"model": calling_model}
    return {"cpu": cpu(presets(plain=chat, thinks=chat | THINKS, calls=calls))}


def kill_child(daemon, target):
    os.kill(daemon.pid(target), signal.SIGKILL)


def push_in(daemon, target):
    """Sends an interactive request, which takes the model's only slot. Returns its future."""
    return in_background(lambda: text_of(daemon.chat(target, 1, headers=NOW)))


@dataclass
class Heard:
    """What a client has made of one answer."""

    reasoning: str = ""
    content: str = ""
    arguments: str = ""
    stop: str = ""
    prompt_tokens: int = 0
    answer_tokens: int = 0
    cached_tokens: int = field(default=0, compare=False)
    ids: set = field(default_factory=set, compare=False)
    request_id: str = field(default="", compare=False)
    events: int = field(default=0, compare=False)
    error: str = ""


class Reader:
    """Reads one stream, and calls `cut` once so many of its events have added something."""

    def __init__(self, daemon, kind="text", prompt="Tell me about rivers.", tokens=32, model=None, **options):
        self.kind = kind
        self.prompt = prompt
        self.tokens = tokens
        self.options = options
        self.model = model or MODEL_FOR[kind]
        key = daemon.http.headers.get("Authorization", "Bearer none").removeprefix("Bearer ")
        access = {"api_key": key, "max_retries": 0, "timeout": 90}
        self.openai = openai.OpenAI(base_url=f"{daemon.url}/v1", http_client=daemon.http, **access)
        self.anthropic = anthropic.Anthropic(base_url=daemon.url, **access)

    def read(self, route, cut=None, after=()):
        self.heard = Heard()
        self.cut = cut
        self.after = after
        try:
            getattr(self, f"_{route}")()
        except (*SDK_ERRORS, httpx.HTTPError) as error:
            self.heard.error = str(error)
        return self.heard

    def _add(self, part, text):
        if not text:
            return
        setattr(self.heard, part, getattr(self.heard, part) + text)
        self.heard.events += 1
        if self.heard.events in self.after:
            self.cut()

    def _request(self, **extra_body):
        options = dict(self.options)
        extra_body = {"temperature": 0, **extra_body, **options.pop("extra_body", {})}
        return {"model": self.model, "extra_body": extra_body, **options}

    def _chat(self):
        fields = {
            "text": {},
            "reasoning": {},
            "after reasoning": {"thinking_budget_tokens": THINKING_TOKENS},
            "schema": {"response_format": {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}},
            "tool": {
                "tools": [{"type": "function", "function": {"name": "visit", "parameters": TRIP}}],
                **FORCED_CALL,
                "tool_choice": "required",
                "parallel_tool_calls": False,
            },
        }[self.kind]
        stream = self.openai.chat.completions.create(
            messages=[{"role": "user", "content": self.prompt}],
            max_tokens=self.tokens,
            stream=True,
            stream_options={"include_usage": True},
            **self._request(**fields),
        )
        self.heard.request_id = stream.response.headers["X-Request-Id"]
        state = ChatCompletionStreamState()
        for chunk in stream:
            state.handle_chunk(chunk)
            self.heard.ids.add(chunk.id)
            for choice in chunk.choices:
                self._add("reasoning", getattr(choice.delta, "reasoning_content", None))
                self._add("content", choice.delta.content)
                for call in choice.delta.tool_calls or ():
                    self._add("arguments", call.function.arguments)
        whole = state.current_completion_snapshot
        [choice] = whole.choices
        assert choice.message.role == "assistant"
        assert [call.function.name for call in choice.message.tool_calls or ()] in ([], ["visit"])
        self._end(choice.finish_reason, whole.usage, "prompt_tokens", "completion_tokens")

    def _completions(self):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # llama.cpp still serves the route
            stream = self.openai.completions.create(
                prompt=f"{self.prompt}\nRivers", max_tokens=self.tokens, stream=True, **self._request()
            )
        self.heard.request_id = stream.response.headers["X-Request-Id"]
        for chunk in stream:
            self.heard.ids.add(chunk.id)
            self._add("content", chunk.choices[0].text)
        self._end(chunk.choices[0].finish_reason, chunk.usage, "prompt_tokens", "completion_tokens")

    def _messages(self):
        fields = {
            "text": {},
            "reasoning": {},
            "after reasoning": {"thinking": {"type": "enabled", "budget_tokens": THINKING_TOKENS}},
            "schema": {"extra_params": {"json_schema": CITY}},
            "tool": {
                "tools": [{"name": "visit", "input_schema": TRIP}],
                "tool_choice": {"type": "any"},
                "extra_params": {**FORCED_CALL, "parallel_tool_calls": False},
            },
        }[self.kind]
        messages = [{"role": "user", "content": self.prompt}]
        with self.anthropic.messages.stream(
            messages=messages, max_tokens=self.tokens, **self._request(**fields)
        ) as stream:
            self.heard.request_id = stream.response.headers["X-Request-Id"]
            for event in stream:
                if event.type == "message_start":
                    assert not self.heard.ids
                    self.heard.ids.add(event.message.id)
                elif event.type == "content_block_delta":
                    self._add("reasoning", getattr(event.delta, "thinking", None))
                    self._add("content", getattr(event.delta, "text", None))
                    self._add("arguments", getattr(event.delta, "partial_json", None))
            whole = stream.get_final_message()
        assert len({block.type for block in whole.content}) == len(whole.content)
        assert "".join(block.text for block in whole.content if block.type == "text") == self.heard.content
        self.heard.stop = whole.stop_reason
        self.heard.cached_tokens = whole.usage.cache_read_input_tokens
        self.heard.prompt_tokens = whole.usage.input_tokens + whole.usage.cache_read_input_tokens
        self.heard.answer_tokens = whole.usage.output_tokens

    def _responses(self):
        fields = {
            "text": {},
            "reasoning": {},
            "after reasoning": {"thinking_budget_tokens": THINKING_TOKENS},
            "schema": {"json_schema": CITY},
            "tool": {
                "tools": [{"type": "function", "name": "visit", "parameters": TRIP}],
                **FORCED_CALL,
                "tool_choice": "required",
                "parallel_tool_calls": False,
            },
        }[self.kind]
        stream = self.openai.responses.create(
            input=self.prompt, max_output_tokens=self.tokens, stream=True, **self._request(**fields)
        )
        self.heard.request_id = stream.response.headers["X-Request-Id"]
        parts = {"reasoning_text": "reasoning", "output_text": "content", "function_call_arguments": "arguments"}
        items = []
        for event in stream:
            if event.type == "response.output_item.added":
                assert event.output_index in (None, len(items))
            if hasattr(event, "response"):
                self.heard.ids.add(event.response.id)
            if event.type == "response.output_item.added":
                items.append(event.item.id or event.item.call_id)
            elif event.type.endswith(".delta"):
                assert event.item_id in items
                self._add(parts[event.type.split(".")[1]], event.delta)
            elif event.type == "error":
                self.heard.error = event.message
                return
        whole = event.response
        assert [item.id or item.call_id for item in whole.output] == items
        assert whole.output_text == self.heard.content
        assert "".join(item.arguments for item in whole.output if item.type == "function_call") == self.heard.arguments
        self._end(whole.status, whole.usage, "input_tokens", "output_tokens")

    def _end(self, stop, usage, prompt_name, answer_name):
        self.heard.stop = stop
        self.heard.prompt_tokens = getattr(usage, prompt_name)
        self.heard.answer_tokens = getattr(usage, answer_name)
        self.heard.cached_tokens = getattr(usage, f"{prompt_name}_details").cached_tokens
        assert usage.total_tokens == self.heard.prompt_tokens + self.heard.answer_tokens


def is_a_city(text):
    return json.loads(text).keys() == CITY["properties"].keys()


def is_a_trip(text):
    return [place in PLACES for place in json.loads(text).values()] == [True, True]


def cuts_of(daemon, heard):
    """Returns what `explain` says of each time that the answer was cut and continued."""
    return daemon.http.get("/admin/explain", params={"name": heard.request_id}).json()["continuations"]


def continuations(daemon, heard):
    """Returns the causes for which the answer was continued."""
    return [cut["cause"] for cut in cuts_of(daemon, heard)]
