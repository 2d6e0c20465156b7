"""Scoped caches, and `pull`."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest
from aiohttp import web

from llamasup.llama.download import TRIES_WHILE_BUSY
from tests.rig.daemon import LLAMASUP, cpu, error_of, gpu, presets, served_by
from tests.rig.hub import COMMIT, Hub, client_env, put_in_cache
from tests.rig.parts import TINY, conda_llama_server
from tests.rig.small_models import projector
from tests.rig.upstream import stay_silent
from tests.rig.waiting import eventually

SHARDS = [f"UD-Q4_K_XL/m-UD-Q4_K_XL-0000{n}-of-00002.gguf" for n in (1, 2)]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    split = [conda_llama_server().with_name("llama-gguf-split"), "--split-max-tensors", "10", TINY, folder / "m"]
    subprocess.run(split, check=True, capture_output=True)
    return dict(zip(SHARDS, sorted(folder.iterdir()), strict=True))


def gguf_links(folder):
    assert all(path.is_symlink() for path in folder.rglob("*.gguf"))
    return sorted(str(path).partition(f"{COMMIT}/")[2] for path in folder.rglob("*.gguf"))


def tree(folder):
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_ino) for path in folder.rglob("*")}


def test_each_cache_links_exactly_what_its_presets_name(make_daemon, shards):
    daemon = make_daemon(pause={"linger": "0s"})
    put_in_cache(daemon.folder / "hub", "org/m", shards | {"m-F16.gguf": TINY, "m-BF16.gguf": TINY})
    put_in_cache(daemon.folder / "hub", "org/eyes", {"e-Q8_0.gguf": TINY, "mmproj-F16.gguf": TINY})
    put_in_cache(daemon.folder / "hub", "org/draft", {"d-Q8_0.gguf": TINY})
    hub_before = tree(daemon.folder / "hub")
    gpu_models = presets(small={"hf": "org/m:F16"}, eyes={"hf": "org/eyes", "hfd": "org/draft:Q8_0"})
    big = cpu(presets(**{"org/m:Q4_K_XL": {"hf": "org/m:Q4_K_XL"}}))
    daemon.configure(servers={"gpu": gpu(gpu_models, hf_cache="hf-gpu"), "cpu": big})
    daemon.start()
    assert gguf_links(daemon.folder / "hf-gpu") == ["d-Q8_0.gguf", "e-Q8_0.gguf", "m-F16.gguf", "mmproj-F16.gguf"]
    assert gguf_links(daemon.state / "hf" / "cpu") == SHARDS
    assert [entry["id"] for entry in daemon.http.get("/v1/models").json()["data"]] == ["small", "eyes", "org/m:Q4_K_XL"]
    for outsider in ("org/m:BF16", "org/m:F16", "gpu/org/m:Q4_K_XL"):
        assert error_of(daemon.chat(outsider)) == (404, "model_not_found")
    assert daemon.loads() == 0
    assert served_by(daemon.chat("org/m:Q4_K_XL")) == "cpu/org/m:Q4_K_XL"
    daemon.reload(servers={"gpu": gpu(presets(small={"hf": "org/m:BF16"}), hf_cache="hf-gpu"), "cpu": big})
    assert gguf_links(daemon.folder / "hf-gpu") == ["m-BF16.gguf"]
    assert served_by(daemon.chat("small")) == "gpu/small"
    assert tree(daemon.folder / "hub") == hub_before


@pytest.mark.slow
def test_a_hand_linked_cache_keeps_working_and_is_never_changed(make_daemon):
    daemon = make_daemon(servers={"gpu": gpu(presets(a={"hf": "org/m:Q8_0"}), hf_cache="mine")})
    repository = put_in_cache(daemon.folder / "hub", "org/m", {"m-Q8_0.gguf": TINY, "m-Q4_0.gguf": TINY})
    mine = daemon.folder / "mine"
    put_in_cache(mine, "org/only-here", {"o-Q8_0.gguf": TINY})
    (mine / repository.name).symlink_to(repository)
    before = tree(mine) | tree(repository)
    assert served_by(daemon.start().chat("a")) == "gpu/a"
    assert error_of(daemon.chat("org/m:Q4_0")) == (404, "model_not_found")
    assert [path.rpartition("/")[2] for path in daemon.cli_json("check")["strays"]] == ["m-Q4_0.gguf", "o-Q8_0.gguf"]
    daemon.reload(servers={"gpu": gpu(presets(b={"hf": "org/only-here:Q8_0"}), hf_cache="mine")})
    assert served_by(daemon.chat("b")) == "gpu/b"
    assert tree(mine) | tree(repository) == before


def test_links_that_a_damaged_manifest_has_lost_are_reported_and_not_served(make_daemon):
    daemon = make_daemon(servers={"gpu": gpu(presets(a={"hf": "org/m:Q8_0"}))})
    put_in_cache(daemon.folder / "hub", "org/m", {"m-Q8_0.gguf": TINY, "m-Q4_0.gguf": TINY})
    daemon.start()
    (daemon.state / "hf/gpu/.llamasup-links.json").write_text('{"vers')
    daemon.reload(servers={"gpu": gpu(presets(b={"hf": "org/m:Q4_0"}))})
    assert served_by(daemon.chat("b")) == "gpu/b"
    assert [entry["id"] for entry in daemon.http.get("/v1/models").json()["data"]] == ["b"]
    assert error_of(daemon.chat("org/m:Q8_0")) == (404, "model_not_found")
    eventually(lambda: "m-Q8_0.gguf; it is left alone, and not served" in daemon.log)


@pytest.fixture
def pulling(make_daemon, upstream, shards):
    hub = Hub("org/m", {name: path.read_bytes() for name, path in shards.items()} | {"m-F16.gguf": b"other"})
    daemon = make_daemon(servers={"gpu": gpu(presets("local", a={"hf": "org/m:Q4_K_XL"}))})
    return daemon, hub, client_env(upstream(hub), daemon.folder / "home")


@pytest.mark.slow
def test_pull_goes_on_where_a_killed_one_stopped_and_a_running_daemon_finds_the_model(pulling):
    daemon, hub, env = pulling
    assert "llamasup pull" in daemon.start().chat("a").text
    hub.stall_after = 500_000
    with subprocess.Popen([*LLAMASUP, "pull", "--config", daemon.config_file], env=os.environ | env) as first:
        try:
            eventually(lambda: any(path.stat().st_size > 400_000 for path in daemon.folder.rglob("*.partial")))
        finally:
            first.kill()
    hub.stall_after = None
    assert daemon.cli("pull", "a", env=env).returncode == 0
    assert hub.sent_bytes < sum(len(hub.files[name]) for name in SHARDS) + 100_000
    assert gguf_links(daemon.folder / "hub") == SHARDS
    eventually(lambda: daemon.chat("a").status_code == 200)
    assert daemon.cli("pull", env=env).stdout == "All the weights are here.\n"


def test_pull_fetches_the_weights_last_and_a_draft_that_is_asked_for_later(pulling):
    daemon, hub, env = pulling
    draft = [f"mtp-m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    hub.files |= {name: f"GGUF: the bytes of {name}".encode() for name in ("mmproj-F16.gguf", *draft)}
    text = {"hf": "org/m:Q4_K_XL", "no-mmproj": "true"}
    daemon.configure(servers={"gpu": gpu(presets(text=text, eyes={"hf": "org/m:Q4_K_XL"}))})
    assert daemon.cli("pull", env=env).returncode == 0
    assert hub.sent_names == ["mmproj-F16.gguf", *SHARDS]

    put_in_cache(daemon.folder / "hub", "org/m", {draft[0]: TINY})
    hub.commit = "b" * 40
    hub.files[SHARDS[0]] = b"GGUF: a newer revision, which only --update fetches"
    hub.sent_names.clear()
    daemon.configure(servers={"gpu": gpu(presets(text=text | {"spec-type": "draft-mtp"}))})
    hub.statuses = [404]
    without_the_hub = daemon.cli("pull", env=env)
    assert (without_the_hub.returncode, "Could not look for a draft" in without_the_hub.stdout) == (0, True)
    assert "llamasup reload" in daemon.cli("pull", env=env).stdout
    assert hub.sent_names == draft


def test_pull_keeps_to_one_commit_and_moves_main_once_it_is_whole(make_daemon, upstream):
    old = {name: f"GGUF: the old {name}".encode() for name in SHARDS}
    new = {name: f"GGUF: the new {name}".encode() for name in SHARDS}
    hub = Hub("org/m", old)
    daemon = make_daemon(servers={"gpu": gpu(presets(a={"hf": "org/m:Q4_K_XL"}))})
    root = daemon.folder / "hub/models--org--m"

    async def publish_during_the_look_up(request, seen):
        response = await hub(request, seen)
        if request.method == "HEAD" and hub.commit == COMMIT:
            hub.publish("b" * 40, new)
        return response

    def files_of_main():
        snapshot = root / "snapshots" / (root / "refs/main").read_text()
        return {str(path.relative_to(snapshot)): path.read_bytes() for path in snapshot.rglob("*.gguf")}

    env = client_env(upstream(publish_during_the_look_up), daemon.folder / "home")
    assert daemon.cli("pull", env=env).returncode == 0
    assert (files_of_main(), hub.sent_names) == (old, SHARDS)

    hub.on_send = lambda name: hub.statuses.extend([403] if name == SHARDS[1] else [])  # refuses the last link
    assert daemon.cli("pull", "--update", env=env).returncode == 1
    assert files_of_main() == old
    assert daemon.cli("pull", "--update", env=env).returncode == 0
    assert files_of_main() == new


def test_a_first_pull_that_fails_leaves_a_ref_so_that_prune_keeps_what_has_arrived(make_daemon, upstream):
    hub = Hub("org/m", {name: f"GGUF: {name}".encode() for name in SHARDS})
    hub.on_send = lambda name: hub.statuses.extend([403] if name == SHARDS[1] else [])
    daemon = make_daemon(servers={"gpu": gpu(presets(a={"hf": "org/m:Q4_K_XL"}))})
    assert daemon.cli("pull", env=client_env(upstream(hub), daemon.folder / "home")).returncode == 1
    assert (daemon.folder / "hub/models--org--m/refs/main").read_text() == COMMIT


@pytest.mark.parametrize("name", ["m-Q4_0.gguf", "mmproj-F16.gguf"])
def test_the_advice_for_a_cached_file_that_is_cut_short_brings_it_back(make_daemon, upstream, name):
    files = {"m-Q4_0.gguf": TINY.read_bytes(), "mmproj-F16.gguf": projector().read_bytes()}
    daemon = make_daemon(servers={"gpu": gpu(presets(a={"hf": "org/m:Q4_0"}))})
    env = client_env(upstream(Hub("org/m", files)), daemon.folder / "home")
    assert daemon.cli("pull", env=env).returncode == 0
    blob = (daemon.folder / "hub/models--org--m/snapshots" / COMMIT / name).resolve()
    blob.write_bytes(files[name][:-1000])
    refused = daemon.cli("pull", env=env).stdout
    assert f"{blob} is incomplete" in refused
    blob.unlink()
    advised = refused.partition("delete it, and run `llamasup ")[2].partition("`")[0]
    assert daemon.cli(*shlex.split(advised), env=env).returncode == 0
    assert blob.read_bytes() == files[name]


def test_pull_asks_a_busy_hub_again_at_each_step(pulling):
    daemon, hub, env = pulling
    listing = [429, 500, None]
    description = [503, None]
    download = [502, None]
    linking = [503, None]
    hub.statuses = listing + description * len(SHARDS) + download + linking
    result = daemon.cli("pull", env=env)
    assert result.returncode == 0, result.stdout + result.stderr
    assert not hub.statuses
    assert gguf_links(daemon.folder / "hub") == SHARDS


def pull_with_limits(daemon, env, **limits):
    """Runs `pull` with other values for the download module's time limits, which are too long for a test."""
    change = f"from llamasup.llama import download; vars(download).update({limits})"
    code = f"{change}; import runpy; runpy.run_module('llamasup', run_name='__main__')"
    command = [sys.executable, "-c", code, "pull", "--config", daemon.config_file]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=30)


def test_a_download_outlasts_an_outage_but_not_its_limit(pulling, upstream):
    daemon, hub, _ = pulling
    drops_left = 0

    async def drop_downloads(request, seen):
        nonlocal drops_left
        if "Range" in request.headers and drops_left:
            drops_left -= 1
            request.transport.abort()
            return web.Response()
        return await hub(request, seen)

    env = client_env(upstream(drop_downloads), daemon.folder / "home")
    drops_left = 1000
    result = pull_with_limits(daemon, env, LONGEST_WAIT_SECONDS=0.05, OUTAGE_SECONDS=0.3)
    assert (result.returncode, "no progress" in result.stderr) == (1, True)

    drops_left = 8
    hub.statuses = [None] * (1 + len(SHARDS)) + [502] * 8
    result = pull_with_limits(daemon, env, LONGEST_WAIT_SECONDS=0.05)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("Trying again") == 16
    assert gguf_links(daemon.folder / "hub") == SHARDS


def test_pull_gives_up_on_a_hub_that_stays_busy_during_the_look_up(pulling):
    daemon, hub, env = pulling
    hub.statuses = [None] + [429] * 20
    result = daemon.cli("pull", env=env)
    assert result.returncode == 1
    assert len(hub.statuses) == 20 - TRIES_WHILE_BUSY
    assert "429" in result.stdout + result.stderr


def test_pull_follows_the_pages_of_a_listing_and_gives_up_on_one_that_never_comes(pulling, upstream):
    daemon, _, _ = pulling

    async def hang_at_the_second_page(request, seen):
        if "cursor" in request.query:
            return await stay_silent(request, seen)
        return web.json_response([], headers={"Link": f'<{request.url.with_query(cursor="2")}>; rel="next"'})

    env = client_env(upstream(hang_at_the_second_page), daemon.folder / "home")
    result = pull_with_limits(daemon, env, LISTING_SECONDS=0.5)
    assert (result.returncode, result.stdout) == (1, "cannot find org/m:Q4_K_XL: timed out\n")


def test_pull_checks_the_disk_first(pulling):
    daemon, hub, env = pulling
    hub.claimed_size = 2**55
    result = daemon.cli("pull", env=env)
    assert (result.returncode, hub.sent_bytes) == (1, 0)
    assert "not enough room" in result.stderr


def test_pull_keeps_no_corrupt_file_and_names_what_does_not_exist(pulling):
    daemon, hub, env = pulling
    hub.corrupts = True
    assert "checksum" in daemon.cli("pull", env=env).stderr
    assert gguf_links(daemon.folder / "hub") == []
    daemon.configure(servers={"gpu": gpu(presets(a={"hf": "org/m:Q2_K"}, b={"hf": "org/none:Q8_0"}))})
    result = daemon.cli("pull", env=env)
    assert result.returncode == 1
    assert "org/m:Q2_K: it has F16, Q4_K_XL" in result.stdout
    assert "org/none:Q8_0: no such repository" in result.stdout


def test_the_links_follow_a_hub_cache_that_has_moved(make_daemon):
    daemon = make_daemon(servers={"gpu": gpu(presets(m={"hf": "org/m:Q8_0"}))})
    put_in_cache(daemon.folder / "hub", "org/m", {"m-Q8_0.gguf": TINY})

    def move(old, new):
        shutil.rmtree(daemon.folder / old)
        put_in_cache(daemon.folder / new, "org/m", {"m-Q8_0.gguf": TINY})
        daemon.configure(hub_cache=new)

    daemon.start().stop()
    move("hub", "second")
    assert served_by(daemon.start().chat("m")) == "gpu/m"
    move("second", "third")
    daemon.reload()
    [link] = (daemon.state / "hf").rglob("*.gguf")
    assert link.readlink().is_relative_to(daemon.folder / "third")
    assert served_by(daemon.chat("m")) == "gpu/m"
