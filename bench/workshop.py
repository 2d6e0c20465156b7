"""What every benchmark needs: a scratch folder, the real parts, and a way to print."""

import resource
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.rig import parts


@contextmanager
def scratch():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 16384)), hard))
    parts.fetch_all()
    with tempfile.TemporaryDirectory(prefix="llamasup-bench-") as folder:
        yield Path(folder)


def percentile(values, share):
    return sorted(values)[min(int(share * len(values)), len(values) - 1)]


def print_row(*cells, is_heading=False):
    print(f"| {' | '.join(cells)} |" + ("\n" + "|---" * len(cells) + "|") * is_heading, flush=True)
