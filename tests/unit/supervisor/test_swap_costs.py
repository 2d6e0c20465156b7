"""Load and unload times across a restart."""

import asyncio

from llamasup.policy.timings import Timings
from llamasup.supervisor.schedule import Schedule
from llamasup.supervisor.swap_costs import SwapCosts


def loads_after_a_restart(folder, schedule):
    asyncio.run(SwapCosts(folder).record(schedule))
    timings = Timings()
    SwapCosts(folder).recall(timings)
    return {model: timing.loads for model, timing in timings.of.items()}


def test_a_server_that_replaced_another_takes_over_its_times_and_stores_them_under_their_name(tmp_path):
    schedule = Schedule(on_change=lambda: None)
    timings = schedule.scheduler.turns.timings
    old = schedule.join("gpu", runner=None)
    timings.of[f"{old}/a"].on_load(30)
    timings.of[f"{old}/b"].on_load(20)
    assert loads_after_a_restart(tmp_path, schedule) == {"gpu/a": [30], "gpu/b": [20]}
    new = schedule.join("gpu", runner=None)
    assert timings.load_seconds(f"{new}/b") == 20
    timings.of[f"{new}/a"].on_load(5)
    assert loads_after_a_restart(tmp_path, schedule) == {"gpu/a": [30, 5], "gpu/b": [20]}
    schedule.leave(old)
    assert loads_after_a_restart(tmp_path, schedule) == {"gpu/a": [30, 5], "gpu/b": [20]}
