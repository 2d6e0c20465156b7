"""Made-up requests, for filling a history."""

import random
import time

from llamasup.config.target import Target
from llamasup.errors import Code
from llamasup.history.database import Ended
from llamasup.history.trace import Attempt, RequestOutcome, Trace
from llamasup.protocol.usage import TokenUsage
from tests.rig.daemon import CHAT_PATH

CLIENTS = ("ada", "editor", "night", "search")
TARGETS = (Target("gpu", "qwen3-coder-30b"), Target("gpu", "gpt-oss-20b"), Target("cpu", "gpt-oss-120b"))


def ended_requests(count, seconds, until=None):
    """Yields requests that ended evenly over so many seconds, by default the last. One in a hundred has failed."""
    chance = random.Random(0)
    until = until or time.time()
    for number in range(count):
        target = chance.choice(TARGETS)
        outcome = RequestOutcome.OK if number % 100 else Code.NO_TARGET
        trace = Trace(path=CHAT_PATH, asked="coder", pool="coder", client="127.0.0.1", agent="OpenAI/Python")
        trace.owner = chance.choice(CLIENTS)
        trace.outcome = outcome
        trace.seconds = chance.uniform(1, 60)
        trace.usage = TokenUsage(input=chance.randrange(60_000), output=chance.randrange(2000))
        trace.attempts.append(Attempt(target, target, started=trace.arrived, seconds=trace.seconds, outcome=outcome))
        yield Ended(until - seconds * (1 - number / count), trace)
