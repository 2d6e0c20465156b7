import time
from contextlib import contextmanager

from tests.rig.waiting import in_background


def swap_storm(ask, models, clients=8, turns=12):
    """Every client asks for each model in turn, starting from another. Returns all that `ask` returned."""

    def client(number):
        return [ask(models[(number + turn) % len(models)]) for turn in range(turns)]

    running = [in_background(client, number) for number in range(clients)]
    return [result for future in running for result in future.result()]


@contextmanager
def counting_children(daemon):
    """Samples the process table while the block runs. The list then holds the counts seen."""
    counts = []
    is_running = True

    def sample():
        while is_running:
            counts.append(len(daemon.children()))
            time.sleep(0.01)

    sampler = in_background(sample)
    try:
        yield counts
    finally:
        is_running = False
        sampler.result()
