"""Long conversations, and what llama.cpp says that it reused of them."""

import random
from concurrent.futures import ThreadPoolExecutor

from tests.rig.daemon import CHAT_PATH, gpu, presets, text_of

_WORDS = "the a cat dog house river green small runs sees under over bread stone quiet early and but".split()  # noqa: SIM905


def server(**options):
    """`a` is the model under test, and `b` the one to swap to."""
    return {"gpu": gpu(presets("b", a={"c": 8192, **options}))}


def words(count, seed):
    return " ".join(random.Random(seed).choices(_WORDS, k=count))


class Talk:
    def __init__(self, daemon, seed=0, length=1000, model="a", system=None):
        self.daemon = daemon
        self.model = model
        self.messages = [{"role": "system", "content": system}] if system else []
        self.messages.append({"role": "user", "content": words(length, seed)})

    def ask(self, tokens=8, headers=None, **fields):
        """Sends the conversation as it stands, and leaves it so."""
        body = {"model": self.model, "messages": self.messages, "max_tokens": tokens, "temperature": 0}
        response = self.daemon.http.post(
            CHAT_PATH, json=body | {"ignore_eos": True, "n_probs": int(tokens < 10)} | fields, headers=headers
        )
        self.text = text_of(response)
        timings = response.json()["timings"]
        self.reused = timings["cache_n"] / (timings["cache_n"] + timings["prompt_n"])
        self.cached_tokens = timings["cache_n"]
        self.prompt_tokens = timings["cache_n"] + timings["prompt_n"]
        self.request_id = response.headers["X-Request-Id"]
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


def share_reused_by_a_crowd(daemon, conversations=20, rounds=3, start_words=0, at_once=1):
    """Has many conversations take turns in a random order, with two swaps a round.

    Returns the tokens that were reused, as a share of those that a cache with no limit would give: all of a
    conversation's last prompt, or the start that all share. What the daemon has computed by itself, such as that
    start, shows in a request's usage as reused, and so is taken off.
    """
    chance = random.Random(0)
    system = words(start_words, seed="start")
    talks = [Talk(daemon, seed, chance.randrange(550, 900), system=system) for seed in range(conversations)]
    possible = dict.fromkeys(talks, start_words)
    counts = []

    def take_a_turn(talk):
        talk.turn(remembered="Yes.")
        counts.append((min(talk.cached_tokens, possible[talk]), possible[talk]))
        possible[talk] = talk.prompt_tokens
        talk.messages[-1]["content"] = words(100, seed=talk.request_id)

    Talk(daemon, seed="first", length=550, system=system).turn()
    with ThreadPoolExecutor(at_once) as pool:
        for _ in range(rounds):
            chance.shuffle(talks)
            for half in (talks[: conversations // 2], talks[conversations // 2 :]):
                list(pool.map(take_a_turn, half))
                swap_away(daemon)
    reused, could_be = map(sum, zip(*counts, strict=True))
    return (reused - warm(daemon)["computed_tokens"]) / could_be


def reuse_of(talk):
    """Returns what `explain` says of the last turn's prompt."""
    return talk.daemon.http.get("/admin/explain", params={"name": talk.request_id}).json()["reuse"]


def swap_away(daemon):
    text_of(daemon.chat("b"))


def warm(daemon, target="gpu/a"):
    return daemon.model(target)["warm"]


def files(daemon):
    return sorted((daemon.state / "warm").glob("*.slot"))
