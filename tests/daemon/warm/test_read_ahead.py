import ctypes
import mmap
import os
import shutil
from contextlib import contextmanager

import numpy as np
import pytest

from llamasup.config.units import MIB
from llamasup.supervisor._read_ahead import RESERVE_BYTES
from tests.rig.cards import put
from tests.rig.daemon import cpu, gpu, presets, text_of
from tests.rig.parts import CHAT, MODELS, TINY
from tests.rig.waiting import eventually, in_background


def cached_share(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        pages = (ctypes.c_ubyte * -(-len(mapped) // mmap.PAGESIZE))()
        address = np.frombuffer(mapped, np.uint8).ctypes.data
        assert ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(len(mapped)), pages) == 0
    return sum(page & 1 for page in pages) / len(pages)


@pytest.fixture
def weights():
    """Beside the other models, since a temporary folder may itself be in RAM."""
    path = shutil.copy(TINY, MODELS / f"read-ahead-{os.getpid()}.gguf")
    yield path
    path.unlink()


@contextmanager
def waiting_for_a_drain(daemon, weights):
    with daemon.stream("a"):
        with weights.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        rival = in_background(daemon.chat, "b")
        yield
    text_of(rival.result())


@pytest.mark.slow
def test_the_next_weights_are_read_during_the_drain_unless_a_cpu_model_needs_the_room(start, tmp_path, weights):
    put(tmp_path / "proc/self/cgroup", "0::/")
    put(tmp_path / "sys/fs/cgroup/memory.max", RESERVE_BYTES + 100 * MIB)
    daemon = start(
        env={"LLAMASUP_PROCFS": str(tmp_path / "proc"), "LLAMASUP_SYSFS": str(tmp_path / "sys")},
        servers={
            "gpu": gpu(presets("a", b={"model": weights}), vram_reserve=0),
            "cpu": cpu(presets(big={"model": CHAT})),
        },
        pause={"linger": "0s"},
    )
    text_of(daemon.chat("b"))  # so that the guard has done its own reading
    with waiting_for_a_drain(daemon, weights):
        eventually(lambda: cached_share(weights) == 1)
        assert daemon.model("gpu/b")["state"] == "unloaded"

    text_of(daemon.chat("big", 1))
    with waiting_for_a_drain(daemon, weights):
        eventually(lambda: "gpu/b: not read ahead" in daemon.log)
        assert cached_share(weights) < 0.5
