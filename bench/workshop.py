"""What every benchmark needs: a scratch folder, the real parts, and a way to print."""

import resource
import tempfile
from contextlib import contextmanager
from pathlib import Path

from llamasup.policy.percentile import percentile
from tests.rig import parts


@contextmanager
def scratch():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 16384)), hard))
    parts.fetch_all()
    with tempfile.TemporaryDirectory(prefix="llamasup-bench-") as folder:
        yield Path(folder)


def p99(values):
    return percentile(sorted(values), 99)


def print_row(*cells, is_heading=False):
    print(f"| {' | '.join(cells)} |" + ("\n" + "|---" * len(cells) + "|") * is_heading, flush=True)
