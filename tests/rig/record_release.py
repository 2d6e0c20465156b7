"""Writes tests/daemon/released from an export of a release. It is run once for a release, and never to pass a test.

git archive COMMIT | tar -x -C OLD && mv OLD/tests OLD/its-tests && cd OLD
LLAMASUP_TEST_BUILD=9222 PYTHONPATH=CHECKOUT CHECKOUT/.venv/bin/python -m tests.rig.record_release its-tests
"""

import json
import shutil
import sys
import tempfile
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path

from llamasup.dispatch.measurements import Measurements

import llamasup
from tests.rig import released_host, surface
from tests.rig.batches import by_prompt, echo, requests, submit
from tests.rig.daemon import Daemon, gpu, presets
from tests.rig.talk import Talk, files, swap_away
from tests.rig.upstream import Upstream, refuse, stay_silent
from tests.rig.waiting import eventually


def record_names(its_tests):
    names = {*surface.library_names(), *surface.names_imported_in(its_tests)}
    members = {member for name in names for member in surface.with_members(name)}
    write("names", {name: surface.signature_of(name) for name in sorted(members)})


def record_host(make_daemon, upstream):
    up = upstream(by_prompt({"id-1": refuse(400)}))
    models = presets("b", "retired", a={"hf": f"{released_host.REPOSITORY}:Q8_0", "c": 8192})
    pools = {"day": {"use": ["gpu/b"]}, "night": {"use": ["up/m"]}}
    daemon = make_daemon(key=released_host.KEY, servers={"gpu": gpu(models), "up": up.server()}, pools=pools)
    released_host.fill_hub(daemon)
    daemon.start()

    Talk(daemon).turn()
    swap_away(daemon)
    eventually(lambda: files(daemon))

    submit(daemon, requests(3), metadata={"name": "finished"}).wait()
    up.behaviour = by_prompt({"id-1": stay_silent}, echo)
    unfinished = submit(daemon, requests(3), metadata={"name": "unfinished"})
    eventually(lambda: unfinished.done == 2)

    daemon.admin("pause").raise_for_status()
    daemon.admin("divert", pool="day", to="night").raise_for_status()
    daemon.admin("maintenance", target="gpu/retired").raise_for_status()
    assert daemon.stop() == 0
    Measurements(daemon.state).record("0123456789abcdef01234567", "gpu/a", 123_456_789)
    shutil.rmtree(released_host.FOLDER, ignore_errors=True)
    released_host.store(daemon, up)


def write(name, data):
    (surface.RELEASED / f"{name}.json").write_text(json.dumps(data, indent=1) + "\n")


def main(its_tests):
    assert Path(llamasup.__file__).is_relative_to(Path.cwd()), "run it in the export"
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        numbers = count()

        def make_daemon(**config):
            return stack.enter_context(closing(Daemon(Path(scratch, f"daemon{next(numbers)}"), **config)))

        def upstream(*behaviour):
            return stack.enter_context(closing(Upstream(*behaviour)))

        record_names(its_tests)
        write("package", surface.of_the_package())
        write("daemon", surface.of_a_daemon(make_daemon, upstream, Path(scratch)))
        record_host(make_daemon, upstream)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
