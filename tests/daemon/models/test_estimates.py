"""What llamasup expects of a preset is what the real llama-server then takes and gives."""

import re
import subprocess
from itertools import takewhile
from pathlib import Path

import pytest

from llamasup.config.loader import load_settings
from llamasup.config.units import MIB
from llamasup.fleet.plan import read_plan
from llamasup.policy.ledger import RAM, used_bytes
from llamasup.supervisor.measurements import Measurements
from llamasup.supervisor.sizing import Sizing
from tests.rig.daemon import cpu, presets
from tests.rig.small_models import repacked_model, sliding_model


def sizing_of(daemon):
    """Returns the sizing of a daemon's only server, which is called `one`, and that server's models."""
    models = read_plan(load_settings(daemon.config_file)).model_sets["one"]
    sizing = Sizing([models], Measurements(daemon.state))
    assert not sizing.why_down("one")
    return sizing, models.by_name


def private_bytes_of_child(daemon, name):
    daemon.admin("load", model=name).raise_for_status()
    status = Path(f"/proc/{daemon.pid(f'one/{name}')}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) * 1024


def test_repacked_weights_are_counted_and_each_child_has_its_own(start, current):
    options = {"model": repacked_model(), "c": 256, "warmup": "false"}
    text = presets(usual=options, mapped=options | {"repack": "false"})
    daemon = start(llama_server=current, servers={"one": cpu(text)})
    sizing, models = sizing_of(daemon)
    weights_bytes = sizing.estimate("one", models["usual"]).asked.weights
    assert weights_bytes == pytest.approx(repacked_model().stat().st_size, rel=0.05)

    def charge_for_a_second(name):
        charges = sizing.need("one", models[name]).charges
        return used_bytes(2 * charges)[RAM] - used_bytes(charges)[RAM]

    copied_bytes = private_bytes_of_child(daemon, "usual") - private_bytes_of_child(daemon, "mapped")
    assert charge_for_a_second("usual") - charge_for_a_second("mapped") == pytest.approx(copied_bytes, abs=10 * MIB)


YARN = "rope-scaling = yarn\nrope-scale = 4"
CONTEXTS = {
    "zero": "c = 0\nparallel = 4",
    "zero-unfitted": "c = 0\nparallel = 4\nfit = off",
    "overridden": "override-kv = gemma3.context_length=int:1024,gemma3.context_length=int:512",
    "yarn": f"{YARN}\nyarn-orig-ctx = 4096\nc = 32768",
    "yarn-fitted": f"{YARN}\nparallel = 2",
    "yarn-unfitted": f"{YARN}\nfit = off",
}


@pytest.mark.slow
def test_a_request_gets_the_context_that_was_expected(start, each_build):
    sections = "".join(f"[{name}]\n{lines}\n" for name, lines in CONTEXTS.items())
    text = f"[*]\nmodel = {sliding_model()}\nwarmup = false\nthreads = 1\n{sections}"
    daemon = start(llama_server=each_build, servers={"one": cpu(text)})
    _, models = sizing_of(daemon)
    given = {}
    for name in CONTEXTS:
        daemon.admin("load", model=name).raise_for_status()
        given[name] = daemon.http.get(f"/props?model={name}").json()["default_generation_settings"]["n_ctx"]
    assert {name: model.context_length for name, model in models.items()} == given


def logged_cache_bytes(spec, socket):
    """Starts the preset's llama-server, and adds up the caches that it logs before it reserves its compute buffers."""
    arguments = spec.build.options.arguments(spec.options | {"fit": "off", "host": str(socket), "log-verbosity": "4"})
    with subprocess.Popen([spec.build.binary, *arguments], stderr=subprocess.PIPE, text=True) as server:
        try:
            log = "".join(takewhile(lambda line: "compute buffer size" not in line, server.stderr))
        finally:
            server.kill()
    return sum(float(size) * MIB for size in re.findall(r"KV buffer size = +([\d.]+) MiB", log))


def test_each_slot_has_a_sliding_window_in_a_shared_cache(make_daemon, current, tmp_path):
    options = {"model": sliding_model(), "c": 32768, "parallel": 16, "kv-unified": "true"}
    options["override-kv"] = "gemma3.attention.sliding_window=int:1024"
    sizing, models = sizing_of(make_daemon(llama_server=current, servers={"one": cpu(presets(a=options))}))
    logged_bytes = logged_cache_bytes(models["a"], tmp_path / "a.sock")
    assert sizing.estimate("one", models["a"]).asked.context == pytest.approx(logged_bytes, abs=MIB)
