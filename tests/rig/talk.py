"""Long conversations, and what llama.cpp says that it reused of them."""

import random

from tests.rig.daemon import CHAT_PATH, gpu, presets, text_of

_WORDS = "the a cat dog house river green small runs sees under over bread stone quiet early and but".split()  # noqa: SIM905


def server(**options):
    """`a` is the model under test, and `b` the one to swap to."""
    return {"gpu": gpu(presets("b", a={"c": 8192, **options}))}


def words(count, seed):
    return " ".join(random.Random(seed).choices(_WORDS, k=count))


class Talk:
    def __init__(self, daemon, seed=0, length=1000, model="a"):
        self.daemon, self.model = daemon, model
        self.messages = [{"role": "user", "content": words(length, seed)}]

    def ask(self, tokens=8, **fields):
        """Sends the conversation as it stands, and leaves it so."""
        body = {"model": self.model, "messages": self.messages, "max_tokens": tokens, "temperature": 0}
        response = self.daemon.http.post(
            CHAT_PATH, json=body | {"ignore_eos": True, "n_probs": int(tokens < 10)} | fields
        )
        self.text, timings = text_of(response), response.json()["timings"]
        self.reused = timings["cache_n"] / (timings["cache_n"] + timings["prompt_n"])
        probabilities = response.json()["choices"][0].get("logprobs")
        self.certainty = probabilities and probabilities["content"][0]["logprob"]  # of the first token
        return self

    def turn(self, tokens=8, remembered=None, **fields):
        """`remembered` stands in for the answer in the history, as when a client drops the model's reasoning."""
        self.ask(tokens, **fields)
        self.messages += [
            {"role": "assistant", "content": remembered or self.text},
            {"role": "user", "content": "And?"},
        ]
        return self


def swap_away(daemon):
    text_of(daemon.chat("b"))


def warm(daemon, target="gpu/a"):
    return daemon.model(target)["warm"]


def files(daemon):
    return sorted((daemon.state / "warm").glob("*.slot"))
