"""Times requests to llamasup and to a rival, in turns."""

import http.client
import json
import math
import statistics
import time
from urllib.parse import urlsplit

from bench.workshop import print_row
from llamasup.policy.kept import UNSAVED_SHARE_IF_LOST
from tests.rig.daemon import CHAT_PATH, chat_body

TOKENS_OF_A_FACT = 10


class Endpoint:
    """Keeps its connection, except to llama.cpp where that closes it unannounced."""

    def __init__(self, url, **headers):
        self._connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=300)
        self._headers = {"Content-Type": "application/json", **headers}

    def ask(self, body):
        """Returns the seconds that it took, and keeps the answer."""
        data = json.dumps(body).encode()
        began = time.perf_counter()
        self._connection.request("POST", CHAT_PATH, data, self._headers)
        reply = self._connection.getresponse()
        self.answer = reply.read()
        seconds = time.perf_counter() - began
        assert reply.status == 200, self.answer
        if "Connection" in self._headers:
            self._connection.close()
        return seconds


def url_of_child(process):
    words = process.cmdline()
    return f"http://127.0.0.1:{words[words.index('--port') + 1]}"


def child_of(daemon):
    (child,) = daemon.children()
    url = url_of_child(child)
    key = child.environ()["LLAMA_API_KEY"]
    return lambda: Endpoint(url, Authorization=f"Bearer {key}", Connection="close")


def in_turns(rounds, *measures):
    results = [[measure() for measure in measures] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*results, strict=True)]


def report(work, ours, theirs, unit, *, at_most=None, at_least=None):
    ratio = ours / theirs
    goal = verdict = ""
    if at_most or at_least:
        goal = f"at most {at_most}" if at_most else f"at least {at_least}"
        is_met = ratio <= at_most if at_most else ratio >= at_least
        verdict = "yes" if is_met else "**no**"
    print_row(work, f"{ours:,.5g} {unit}", f"{theirs:,.5g} {unit}", f"{ratio:.2f}", goal, verdict)


def there_and_back(endpoint):
    """Returns a measure of one swap between the models `a` and `b`, in milliseconds."""
    return lambda: 500 * (endpoint.ask(chat_body("a", 1)) + endpoint.ask(chat_body("b", 1)))


def compare_next_turns(ours, theirs, tokens, *, at_most=None):
    """Times a conversation's turns with `chat`, and the requests for `other` that evict that model between them."""
    our_away, our_turn, their_away, their_turn = in_turns(
        3, *_conversation(ours, tokens), *_conversation(theirs, tokens)
    )
    work = f"Next turn at {tokens:,} tokens, after a swap; against the bare router"
    report(work, our_turn, their_turn, "s", at_most=at_most)
    timings = json.loads(ours.answer)["timings"]
    total = timings["cache_n"] + timings["prompt_n"]
    report("Of its prompt, reused; against all of it", timings["cache_n"], total, "tokens", at_least=0.95)
    report("The swap away from it, with its save; against the bare router", our_away, their_away, "s")


def _conversation(endpoint, tokens):
    """Begins a conversation of at least so many tokens, and returns two measures: a swap away, and the next turn."""

    def reply_with(text):
        answer = json.loads(endpoint.answer)["choices"][0]["message"]
        messages.extend([answer, {"role": "user", "content": text}])

    def swap_away():
        # A conversation that has hardly grown is not saved again, so an untimed turn makes it grow by enough.
        reply_with(" ".join(facts[: math.ceil(UNSAVED_SHARE_IF_LOST * len(facts))]))
        take_a_turn()
        reply_with("Go on.")
        return endpoint.ask(chat_body("other", 1))

    def take_a_turn():
        return endpoint.ask(chat_body("chat", 8, messages=messages))

    facts = [f"Fact {(tokens + number) % 997:03} is that rivers flow." for number in range(tokens // TOKENS_OF_A_FACT)]
    messages = [{"role": "user", "content": " ".join(facts)}]
    take_a_turn()
    return swap_away, take_a_turn
