"""What every benchmark needs: a scratch folder, the real parts, and a way to print."""

import resource
import tempfile
from contextlib import contextmanager
from pathlib import Path

from llamasup.demo import models
from llamasup.policy.percentile import percentile
from tests.rig import parts


@contextmanager
def scratch():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 16384)), hard))
    parts.fetch_all()
    with tempfile.TemporaryDirectory(prefix="llamasup-bench-") as folder:
        yield Path(folder)


def tiny_model(seed):
    """Returns a tiny model with weights of its own, since Ollama would take equal files for one model."""
    return models.tiny_model(parts.MODELS / f"seed-{seed}", seed=seed)


def p99(values):
    return percentile(sorted(values), 99)


def print_row(*cells, is_heading=False):
    print(f"| {' | '.join(cells)} |" + ("\n" + "|---" * len(cells) + "|") * is_heading, flush=True)
