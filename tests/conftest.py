import gc
import itertools
import os
import resource
import signal

import pytest
from hypothesis import HealthCheck, settings

from llamasup.config.units import MIB
from llamasup.llama.build import find_build
from tests.rig import parts, tiers, trained
from tests.rig.cards import FakeCard
from tests.rig.daemon import Daemon, gpu
from tests.rig.gate import LoadGate
from tests.rig.home import Home
from tests.rig.upstream import Upstream


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="add the tests that the quick run leaves out")
    parser.addoption("--explore", type=int, metavar="N", help="try N new, random examples of each property test")


def pytest_configure(config):
    """Makes property tests repeatable, unless `--explore` is given. `--all` tries more examples of each."""
    explored = config.getoption("--explore")
    settings.register_profile(
        "seeded",
        max_examples=explored or (60 if config.getoption("--all") else 12),
        derandomize=not explored,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_sessionstart(session):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 8192)), hard))
    # A shell's background job ignores Ctrl-C, and so would every command that we start.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    is_worker = hasattr(session.config, "workerinput")
    if not is_worker and not tiers.are_all_unit_tests(named_paths(session.config)):
        parts.fetch_all()


def pytest_collection_modifyitems(config, items):
    if config.getoption("--all"):
        return
    named = named_paths(config)
    left_out = {item for item in items if not tiers.is_quick(item) and not tiers.is_asked_for(item, named)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish(session):
    """Keeps the collector away from all that was imported. It would stall a test that must act in mid-answer."""
    gc.freeze()


def named_paths(config):
    """Returns the files and folders on the command line, or pytest's `testpaths` if there are none."""
    return [(config.invocation_params.dir / word.partition("::")[0]).resolve() for word in config.args]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Tests that need root or a system package say so and are skipped, except in CI."""
    report = yield
    if report.skipped and os.environ.get("LLAMASUP_TEST_NO_SKIPS"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session", autouse=True)
def _no_config_of_the_user(tmp_path_factory):
    home = tmp_path_factory.mktemp("xdg")
    for name in ("LLAMASUP_URL", "LLAMASUP_API_KEY"):
        os.environ.pop(name, None)
    os.environ["LLAMASUP_RELEASES_URL"] = parts.NO_RELEASES
    os.environ.update(LLAMASUP_CONFIG=str(home / "none.yaml"), XDG_STATE_HOME=str(home))


@pytest.fixture
def current():
    """The llama-server of llama.cpp 1.0."""
    if not parts.is_built():
        pytest.skip("needs llama.cpp 1.0, which scripts/build-llama-cpp builds")
    return str(parts.llama_server(parts.CURRENT))


@pytest.fixture
def older():
    return str(parts.llama_server(parts.OLDER))


@pytest.fixture(params=["current", "older"])
def each_build(request):
    """Runs a test on both builds, for what differs between them. The quick run takes only the usual one."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def may_fork(request):
    """Tells whether daemons and commands may be forked. The system tests start a fresh Python, as a user does."""
    return not request.path.resolve().is_relative_to(tiers.SYSTEM)


@pytest.fixture
def make_daemon(tmp_path, may_fork):
    """Writes a daemon's files, without starting it."""
    daemons = []

    def make(**config):
        daemon = Daemon(tmp_path / f"daemon{len(daemons)}", **config)
        daemon.may_fork = may_fork
        daemons.append(daemon)
        return daemon

    yield make
    for daemon in daemons:
        daemon.close()
        print(daemon.log[-8000:])
    assert not any("Traceback" in daemon.log for daemon in daemons)


@pytest.fixture
def start(make_daemon):
    return lambda **config: make_daemon(**config).start()


@pytest.fixture
def upstream():
    upstreams = []

    def make(*args, **options):
        upstreams.append(Upstream(*args, **options))
        return upstreams[-1]

    yield make
    for each in upstreams:
        each.close()


@pytest.fixture
def load_gate(tmp_path):
    numbers = itertools.count()
    return lambda: LoadGate(tmp_path / f"gate{next(numbers)}")


@pytest.fixture
def home(tmp_path, may_fork):
    return Home(tmp_path, may_fork)


@pytest.fixture(scope="session")
def vulkan():
    """Makes the settings of a server on Mesa's software device."""
    binary = str(parts.conda_llama_server())
    if [device.total_bytes for device in find_build(binary, parts.VULKAN).list_gpus()] != [2048 * MIB]:
        pytest.skip("needs llvmpipe as the first Vulkan device (Debian: mesa-vulkan-drivers, and no real GPU)")

    def settings_of(text, **settings):
        text = text.replace("fit = off", "fit = on")  # on a card, llama.cpp's fitting is part of what is tested
        return gpu(text, env=parts.VULKAN, llama_server=binary, require_gpu=True, **settings)

    return settings_of


@pytest.fixture
def card(tmp_path):
    return FakeCard(tmp_path)


@pytest.fixture
def speech():
    if not trained.SPEECH.exists():
        pytest.skip("needs a recording from Debian's pocketsphinx-testdata")
    return trained.SPEECH
