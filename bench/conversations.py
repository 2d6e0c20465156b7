"""Twenty conversations on four slots, with swaps between: how much of their prompts is reused."""

from bench.workshop import print_row, scratch
from tests.rig.daemon import Daemon
from tests.rig.parts import TINY
from tests.rig.small_models import hybrid_model, sliding_model
from tests.rig.talk import server, share_reused_by_a_crowd

SHARED = {"parallel": 4, "kv-unified": "true", "c": 16384}
PRESETS = {
    "shared": SHARED,
    "shared, 1 MiB of RAM cache": SHARED | {"cache-ram": 1},
    "divided": {"parallel": 4, "c": 16384},
    "shared, sliding": SHARED | {"model": sliding_model()},
    "shared, `swa-full`": SHARED | {"model": sliding_model(), "swa-full": "true"},
    "shared, hybrid": SHARED | {"model": hybrid_model()},
}
CROWDS = {
    "Unrelated": {},
    "With one start": {"start_words": 1500},
    "With one start, 4 at once": {"start_words": 1500, "at_once": 4},
}


def share_reused(options, crowd):
    with scratch() as folder, Daemon(folder, servers=server(**{"model": TINY, **options})) as daemon:
        return share_reused_by_a_crowd(daemon, **crowd)


if __name__ == "__main__":
    print_row("Cache", *CROWDS, is_heading=True)
    for name, options in PRESETS.items():
        print_row(name, *(f"{share_reused(options, crowd):.1%}" for crowd in CROWDS.values()))
