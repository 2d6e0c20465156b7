"""Writes short programs for the Python SDKs, each of which asks one question."""

from llamasup.cli.recipes.offer import KEY_VARIABLE, NO_KEY, Offer
from llamasup.cli.recipes.snippets import Snippet, quoted

_QUESTION = quoted("What is the capital of France?")
_ANSWER_TOKENS = 512


def openai(offer: Offer) -> list[Snippet]:
    return _program(
        offer,
        f"""\
from openai import OpenAI

client = OpenAI({_connection(offer, offer.api)})
answer = client.chat.completions.create({_chat(offer)})
print(answer.choices[0].message.content)
""",
    )


def anthropic(offer: Offer) -> list[Snippet]:
    return _program(
        offer,
        f"""\
from anthropic import Anthropic

client = Anthropic({_connection(offer, offer.url)})
answer = client.messages.create({_chat(offer)})
print("".join(block.text for block in answer.content if block.type == "text"))
""",
    )


def openai_agents(offer: Offer) -> list[Snippet]:
    return _program(
        offer,
        f"""\
from agents import Agent, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
from openai import AsyncOpenAI

set_tracing_disabled(True)  # traces hold prompts, and go to OpenAI
client = AsyncOpenAI({_connection(offer, offer.api)})
model = OpenAIChatCompletionsModel({quoted(offer.main.name)}, client)
agent = Agent(name="assistant", instructions="Answer briefly.", model=model)
print(Runner.run_sync(agent, {_QUESTION}).final_output)
""",
    )


def _program(offer: Offer, text: str) -> list[Snippet]:
    return [Snippet("python", "import os\n\n" + text if offer.needs_key else text)]


def _connection(offer: Offer, base_url: str) -> str:
    key = f"os.environ[{quoted(KEY_VARIABLE)}]" if offer.needs_key else quoted(NO_KEY)
    return _arguments(base_url=quoted(base_url), api_key=key, timeout=offer.timeout)


def _chat(offer: Offer) -> str:
    messages = f'[{{"role": "user", "content": {_QUESTION}}}]'
    tokens = min(offer.main.answer_tokens or _ANSWER_TOKENS, _ANSWER_TOKENS)
    return _arguments(model=quoted(offer.main.name), messages=messages, max_tokens=tokens)


def _arguments(**source: object) -> str:
    return "".join(f"\n    {name}={value}," for name, value in source.items()) + "\n"
