"""A batch's window does not follow the wall clock, which jumps ahead after a suspend."""

import threading

from tests.rig.batches import echo, requests, submit
from tests.rig.upstream import hold_until
from tests.rig.waiting import eventually

TWO_DAYS = 48 * 3600
STEPPED_CLOCK = """
import os, time
real_time = time.time
time.time = lambda: real_time() + ({seconds} if os.path.exists({flag!r}) else 0)
"""


def test_a_batch_outlasts_a_forward_step_of_the_wall_clock(start, upstream, tmp_path):
    has_stepped = tmp_path / "has_stepped"
    (tmp_path / "sitecustomize.py").write_text(STEPPED_CLOCK.format(seconds=TWO_DAYS, flag=str(has_stepped)))
    release = threading.Event()
    up = upstream(hold_until(release, then=echo))
    daemon = start(servers={"up": up.server(parallel=1)}, env={"PYTHONPATH": str(tmp_path)})
    batch = submit(daemon, requests(10))
    eventually(lambda: up.in_flight)
    expiry = batch.get()["expires_at"]

    has_stepped.touch()
    assert batch.get()["expires_at"] >= expiry + TWO_DAYS - 1
    release.set()
    assert batch.wait()["request_counts"] == {"total": 10, "completed": 10, "failed": 0}
    assert len(batch.outputs()) == 10
