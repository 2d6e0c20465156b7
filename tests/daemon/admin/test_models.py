"""`add`, `models`, `remove` and `pull --update`, with a hub on loopback."""

import codecs
import json
import os
import shlex
import shutil
import subprocess

import pytest

from llamasup.errors import ConfigError, LlamasupError
from tests.rig import quick
from tests.rig.daemon import cpu, error_of, gpu, presets, served_by
from tests.rig.hub import COMMIT, Hub, client_env, move_to_shared_store, put_in_cache
from tests.rig.parts import CHAT, TINY
from tests.rig.small_models import projector, sliding_model

REPOSITORY = "acme/Tiny-GGUF"
ADMIN = {"Authorization": "Bearer admin-key"}


@pytest.fixture
def hub():
    weights = TINY.read_bytes()
    return Hub(REPOSITORY, {"tiny-Q4_0.gguf": weights, "tiny-Q8_0.gguf": weights + bytes(32), "README.md": b"Hello"})


@pytest.fixture
def hub_env(upstream, hub, tmp_path):
    return client_env(upstream(hub), tmp_path / "hf-home")


def weights_in(daemon):
    return sorted(path.name for path in (daemon.folder / "hub").rglob("*.gguf"))


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file() and not path.is_symlink())


def test_a_model_goes_from_a_name_to_an_answer_and_is_removed_with_its_disk_freed(start, hub_env):
    daemon = start(servers={"gpu": gpu(presets("old"))})
    file = daemon.folder / "gpu.ini"
    before = file.read_bytes()

    added = daemon.cli("add", REPOSITORY, env=hub_env)
    assert added.returncode == 0, added.stderr
    assert ("Q4_0" in added.stdout, "gpu/tiny gets Q8_0" in added.stdout) == (True, True)
    assert served_by(daemon.chat("tiny")) == "gpu/tiny"
    assert file.read_bytes().startswith(before + b"\n[tiny]\n; From `llamasup add`")
    assert weights_in(daemon) == ["tiny-Q8_0.gguf"]

    rows = {row["target"]: row for row in quick.as_json(daemon, "models")["models"]}
    assert (rows["gpu/tiny"]["bytes"], rows["gpu/tiny"]["fit"]) == (TINY.stat().st_size + 32, "fits")
    assert (bool(rows["gpu/tiny"]["last_used"]), rows["gpu/old"]["last_used"]) == (True, None)

    unasked = daemon.cli("remove", "tiny", "--weights", input="")
    assert (unasked.returncode, "--yes" in unasked.stderr) == (1, True)
    assert served_by(daemon.chat("tiny")) == "gpu/tiny"

    assert quick.as_json(daemon, "remove", "tiny", "--weights", "--yes")["freed_bytes"] == TINY.stat().st_size + 32
    assert file.read_bytes() == before
    assert error_of(daemon.chat("tiny")) == (404, "model_not_found")
    assert bytes_in(daemon.folder / "hub") < 1000


def test_quants_of_one_file_name_are_named_and_sized_by_their_folders(make_daemon, hub, hub_env):
    hub.files = {"Q4_K_M/model.gguf": TINY.read_bytes(), "Q5_K_M/model.gguf": sliding_model().read_bytes()}
    daemon = make_daemon(servers={"cpu": cpu(presets())})
    added = json.loads(daemon.cli("add", REPOSITORY, "--dry-run", "--json", env=hub_env).stdout)
    assert set(hub.sent_names) == set(hub.files)
    assert {row["quant"] for row in added["quants"]} == {"Q4_K_M", "Q5_K_M"}

    added = json.loads(daemon.cli("add", f"{REPOSITORY}:Q4_K_M", "--dry-run", "--json", env=hub_env).stdout)
    assert "hf-file = Q4_K_M/model.gguf" in added["preset"]


@pytest.mark.slow
def test_the_fit_is_known_before_the_download(make_daemon, vulkan, hub, hub_env):
    hub.files = {"m-Q4_0.gguf": TINY.read_bytes(), "m-Q8_0.gguf": CHAT.read_bytes()}
    daemon = make_daemon(servers={"gpu": vulkan(presets(), vram_reserve="1948MiB")})
    added = json.loads(daemon.cli("add", REPOSITORY, "--dry-run", "--json", env=hub_env).stdout)
    assert [(row["quant"], row["fits"]) for row in added["quants"]] == [("Q4_0", True), ("Q8_0", False)]
    assert (added["quant"], added["is_added"], weights_in(daemon)) == ("Q4_0", False, [])
    assert hub.sent_bytes < CHAT.stat().st_size / 5

    refused = daemon.cli("add", f"{REPOSITORY}:Q8_0", env=hub_env)
    assert (refused.returncode, "it needs at least" in refused.stderr) == (1, True)


@pytest.mark.parametrize(
    ("mark", "codec", "line_end"), [(codecs.BOM_UTF8, "utf-8", "\r\n"), (codecs.BOM_UTF16_LE, "utf-16-le", "\r\n")]
)
def test_the_rest_of_a_file_stays_byte_for_byte(make_daemon, mark, codec, line_end):
    def saved(*lines):
        return mark + line_end.join(lines).encode(codec)

    above = ["; Grüße  ", "[first]", f"model = {TINY}", "", "; about the second"]
    section = ["[second]", f"  model = {TINY}  ; mine", "; inside", "c = 512"]
    below = ["", "; about the third", "[third]", f"model={TINY}"]
    daemon = make_daemon(servers={"gpu": gpu(presets())})
    file = daemon.folder / "gpu.ini"
    file.write_bytes(saved(*above, *section, *below))
    file.chmod(0o640)

    assert quick.run(daemon, "remove", "second").exit_code == 0
    assert file.read_bytes() == saved(*above, *below)
    assert "gpu/local gets tiny.gguf," in quick.run(daemon, "add", TINY, "--name", "local").stdout
    assert file.read_bytes().startswith(saved(*above, *below, "", "[local]", ""))
    assert file.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(("shared", "args"), [("", ["-c", "256"]), ("[*]\nparallel = 4\n", [])])
def test_add_reports_the_context_that_a_request_gets(make_daemon, shared, args):
    daemon = make_daemon(servers={"cpu": cpu(f"{shared}\n", args=args)})
    added = quick.as_json(daemon, "add", TINY)
    [listed] = quick.as_json(daemon, "models")["models"]
    assert added["context"] == listed["context"]
    assert "a request gets less" in added["note"]


def test_what_fails_changes_nothing(start, hub, hub_env):
    daemon = start(servers={"gpu": gpu(presets("a", "b"))}, pools={"coder": {"use": ["gpu/a"]}})
    file = daemon.folder / "gpu.ini"
    before = file.read_bytes()
    hub.corrupts = True
    for words, complaint in [
        (("add", REPOSITORY), "not a GGUF file"),
        (("add", "acme/Nothing"), "cannot find acme/Nothing"),
        (("add", TINY, "--name", "coder"), "already a model or a pool"),
        (("remove", "a"), "pools.coder"),
    ]:
        result = daemon.cli(*words, env=hub_env)
        assert (result.returncode, complaint in result.stderr) == (1, True), result.stderr
    assert file.read_bytes() == before

    broken = f"{before.decode()}[c]\nmodel = {TINY}\ntop_p = 1\n"
    file.write_text(broken)
    refused = daemon.cli("remove", "b")
    assert f"{file}:{len(broken.splitlines())}: error" in refused.stderr
    assert f"gpu/b is not removed, and {file} is unchanged" in refused.stderr
    with pytest.raises(ConfigError, match="no file is changed"):
        quick.run(daemon, "add", TINY)
    assert file.read_text() == broken


def test_two_broken_presets_are_removed_one_after_the_other(start):
    daemon = start(servers={"gpu": gpu(presets("a"))})
    file = daemon.folder / "gpu.ini"
    before = file.read_text()
    first = f"[b]\nmodel = {TINY}\ntop_p = 1\n"
    second = f"[c]\nmodel = {TINY}\nctx-size = many\n"
    file.write_text(before + first + second)

    removed = daemon.cli("remove", "b")
    assert removed.returncode == 0, removed.stderr
    assert "The daemon keeps its old config" in removed.stdout
    assert f"{file}:{len(file.read_text().splitlines())}: error" in removed.stdout
    assert file.read_text() == before + second
    assert served_by(daemon.chat("a")) == "gpu/a"

    last = daemon.cli_json("remove", "c")
    assert (last["reloaded"], last["errors"]) == (True, [])
    assert file.read_text().rstrip() == before.rstrip()


def test_a_broken_preset_stays_if_its_removal_would_delete_weights_that_the_daemon_may_serve(start, hub_env):
    daemon = start(servers={"gpu": gpu(presets("a"))})
    assert daemon.cli("add", REPOSITORY, "--name", "b", env=hub_env).returncode == 0
    file = daemon.folder / "gpu.ini"
    broken = f"{file.read_text()}top_p = 1\n"
    daemon.configure(pools={"dangling": {"use": ["gpu/nothing"]}})
    file.write_text(broken)

    refused = daemon.cli("remove", "b", "--weights", "--yes")
    assert "gpu/b is not removed" in refused.stderr
    assert file.read_text() == broken
    assert daemon.cli_json("remove", "b")["errors"]
    assert served_by(daemon.chat("b")) == "gpu/b"


@pytest.mark.parametrize(
    ("source", "instead"),
    [
        ("https://huggingface.co/org/repo/blob/main/m-Q4_K_M.gguf", "org/repo:Q4_K_M"),
        ("https://huggingface.co/org/repo/resolve/main/Q8_0/model.gguf?download=true", "org/repo:Q8_0"),
        ("org/repo:m-Q4_K_M-00001-of-00002.gguf", "org/repo:Q4_K_M"),
        ("org/repo/model.gguf", "org/repo"),
    ],
)
def test_add_says_how_to_name_a_file_on_the_hub(make_daemon, source, instead):
    with pytest.raises(LlamasupError, match=f"write {instead}$"):
        quick.run(make_daemon(servers={"cpu": cpu(presets())}), "add", source)


def test_a_projector_is_added_only_with_its_model(make_daemon, hub, hub_env):
    daemon = make_daemon(servers={"cpu": cpu(presets())})
    with pytest.raises(LlamasupError, match=f"Put `mmproj = {projector()}` in the section"):
        quick.run(daemon, "add", projector())
    hub.files = {"m-Q8_0.gguf": TINY.read_bytes(), "mmproj-F16.gguf": projector().read_bytes()}
    added = json.loads(daemon.cli("add", REPOSITORY, "--dry-run", "--json", env=hub_env).stdout)
    assert added.get("bytes") == sum(map(len, hub.files.values())), added


@pytest.mark.parametrize(
    ("weights", "encoder", "padding"), [("m-Q8_0", "m-vision-encoder", 0), ("m-Q4_0", "vision-Q5_0", 2**23)]
)
def test_a_projector_that_is_named_like_a_quant_is_passed_over(make_daemon, hub, hub_env, weights, encoder, padding):
    model = TINY if padding else CHAT
    hub.files = {f"{weights}.gguf": model.read_bytes(), f"{encoder}.gguf": projector().read_bytes() + bytes(padding)}
    assert (len(hub.files[f"{encoder}.gguf"]) > model.stat().st_size) == bool(padding)
    result = make_daemon(servers={"cpu": cpu(presets())}).cli("add", REPOSITORY, "--dry-run", "--json", env=hub_env)
    assert result.returncode == 0, result.stdout + result.stderr
    added = json.loads(result.stdout)
    assert [row["quant"] for row in added["quants"]] == [added["quant"]] == [weights.removeprefix("m-")]
    assert f"{encoder}.gguf" in added["note"]


@pytest.mark.parametrize("option", ["model", "mmproj", "model-draft"])
def test_a_folder_or_a_web_page_is_not_taken_for_weights(make_daemon, tmp_path, option):
    (tmp_path / "page.gguf").write_text("<!doctype html>")
    models = presets(folder={option: tmp_path}, page={option: tmp_path / "page.gguf"})
    checked = quick.run(make_daemon(servers={"cpu": cpu(models)}), "check").stdout
    assert f"[folder] is unavailable: {tmp_path} is not a GGUF file: it is a folder" in checked
    assert f"[page] is unavailable: {tmp_path}/page.gguf is not a GGUF file" in checked


def test_weights_that_another_preset_needs_stay_and_those_of_none_are_listed(make_daemon, tmp_path):
    own = shutil.copy(TINY, tmp_path / "own.gguf")
    shared = {"hf": "org/m"}
    daemon = make_daemon(servers={"gpu": gpu(presets(a=shared, own={"model": own})), "cpu": cpu(presets(b=shared))})
    put_in_cache(daemon.folder / "hub", "org/m", {"m-Q8_0.gguf": TINY})
    put_in_cache(daemon.folder / "hub", "org/m", {"m-Q4_0.gguf": sliding_model()}, commit="b" * 40)
    assert [row["file"] for row in quick.as_json(daemon, "models")["unused"]] == ["m-Q4_0.gguf"]

    assert list(quick.as_json(daemon, "remove", "a", "--weights", "--yes")["kept"].values()) == ["cpu/b needs it"]
    assert list(quick.as_json(daemon, "remove", "own", "--weights", "--yes")["kept"]) == [str(own)]
    assert (weights_in(daemon), own.exists()) == (["m-Q4_0.gguf", "m-Q8_0.gguf"], True)
    assert quick.run(daemon, "remove", "b", "--weights", "--yes").exit_code == 0
    assert (weights_in(daemon), TINY.exists()) == (["m-Q4_0.gguf"], True)

    [command] = [line for line in quick.run(daemon, "models").stdout.splitlines() if line.startswith("rm ")]
    subprocess.run(shlex.split(command), check=True)
    assert (weights_in(daemon), bytes_in(daemon.folder / "hub") < 1000) == ([], True)


def test_bytes_in_the_shared_store_stay_and_do_not_count_as_freed(make_daemon):
    daemon = make_daemon(servers={"gpu": gpu(presets(a={"hf": "org/m:Q8_0"}))})
    move_to_shared_store(put_in_cache(daemon.folder / "hub", "org/m", {"m-Q8_0.gguf": TINY}))
    store = move_to_shared_store(put_in_cache(daemon.folder / "hub", "org/copy", {"copy-Q8_0.gguf": TINY}))
    said = " ".join(quick.run(daemon, "remove", "a", "--weights", "--yes").stdout.split())
    assert ("Deleted" in said, "hf cache prune" in said) == (False, True)
    assert (weights_in(daemon), bytes_in(store)) == (["copy-Q8_0.gguf"], TINY.stat().st_size)


@pytest.mark.parametrize("typo", ["hf org/m:Q8_0", "hf-rep = org/m:Q8_0", "hf = org/m:Q8_0 \\"])
def test_no_weights_are_deleted_while_a_mistake_hides_what_another_preset_needs(make_daemon, typo):
    daemon = make_daemon(servers={"gpu": gpu(presets(a={"hf": "org/m:Q8_0"})), "cpu": cpu(f"[b]\n{typo}\n")})
    put_in_cache(daemon.folder / "hub", "org/m", {"m-Q8_0.gguf": TINY})
    refused = daemon.cli("remove", "a", "--weights", "--yes")
    assert (refused.returncode, weights_in(daemon)) == (1, ["m-Q8_0.gguf"])
    assert "cpu.ini:2" in refused.stderr

    assert quick.run(daemon, "remove", "b", "--weights", "--yes").exit_code == 0
    assert quick.run(daemon, "remove", "a", "--weights", "--yes").exit_code == 0
    assert weights_in(daemon) == []


def test_weights_are_not_called_unused_without_a_warning_while_a_preset_has_a_mistake(make_daemon):
    daemon = make_daemon(servers={"cpu": cpu("[b]\nhf org/m:Q8_0\n")})
    put_in_cache(daemon.folder / "hub", "org/m", {"m-Q8_0.gguf": sliding_model()})
    assert "not known which weights cpu/b needs" in " ".join(daemon.cli("models").stdout.split())
    daemon.configure(servers={"cpu": cpu(presets("b"))})
    listed = quick.as_json(daemon, "models")
    assert (len(listed["unused"]), listed["note"]) == (1, None)
    daemon.configure(servers={"cpu": cpu("[]\nhf = org/m:Q8_0\n")})
    assert "not known which weights cpu needs" in quick.as_json(daemon, "models")["note"]


def test_no_deletion_is_advised_on_a_machine_that_is_not_among_the_hosts(make_daemon):
    server = cpu(presets(a={"hf": "org/m:Q8_0"}), host="beast")
    daemon = make_daemon(hosts={"beast": "http://127.0.0.1:1"}, servers={"cpu": server})
    put_in_cache(daemon.folder / "hub", "org/m", {"m-Q8_0.gguf": TINY})
    said = quick.run(daemon, "models", "--host", "laptop").stdout
    assert ("\nrm " in said, "--host" in said) == (False, True)
    assert quick.as_json(daemon, "models", "--host", "beast")["unused"] == []


def test_pull_does_not_call_the_weights_complete_on_a_machine_that_is_not_among_the_hosts(make_daemon):
    server = cpu(presets(a={"hf": "org/m:Q8_0"}), host="beast")
    daemon = make_daemon(hosts={"beast": "http://127.0.0.1:1"}, servers={"cpu": server})
    said = quick.run(daemon, "pull", "--host", "laptop").stdout
    assert ("weights are here" in said, "give --host one of beast" in said) == (False, True)


def test_the_files_of_an_unfinished_pull_are_neither_called_unused_nor_removed(make_daemon):
    models = presets(big={"hf": "org/m:Q4_K_M"}, small={"hf": "org/m:Q2_K"})
    daemon = make_daemon(servers={"cpu": cpu(models)})
    arrived = {"m-Q4_K_M-00001-of-00002.gguf": sliding_model(), "mmproj-F16.gguf": projector()}
    put_in_cache(daemon.folder / "hub", "org/m", arrived | {"m-Q2_K.gguf": TINY, "m-Q8_0.gguf": CHAT})
    assert [row["file"] for row in quick.as_json(daemon, "models")["unused"]] == ["m-Q8_0.gguf"]
    assert list(quick.as_json(daemon, "remove", "small", "--weights", "--yes")["kept"].values()) == ["cpu/big needs it"]
    assert weights_in(daemon) == sorted([*arrived, "m-Q8_0.gguf"])


def test_the_files_of_an_unfinished_update_are_needed_and_those_that_it_replaced_are_not(make_daemon):
    daemon = make_daemon(servers={"cpu": cpu(presets(a={"hf": "org/m:Q8_0"}))})
    put_in_cache(daemon.folder / "hub", "org/m", {"old-Q8_0.gguf": TINY})
    root = put_in_cache(daemon.folder / "hub", "org/m", {"new-Q8_0.gguf": CHAT}, commit="b" * 40)
    assert [row["file"] for row in quick.as_json(daemon, "models")["unused"]] == ["old-Q8_0.gguf"]

    (root / "refs/main").write_text(COMMIT)
    os.utime(root / "refs/main", (0, 0))  # as it was before the update began
    assert quick.as_json(daemon, "models")["unused"] == []


def test_the_first_shard_of_an_update_is_needed_although_another_quant_has_moved_the_ref(make_daemon):
    daemon = make_daemon(servers={"cpu": cpu(presets(big={"hf": "org/m:Q8_0"}, small={"hf": "org/m:Q2_K"}))})
    put_in_cache(daemon.folder / "hub", "org/m", {"m-Q8_0.gguf": TINY})
    arrived = {"m-Q2_K.gguf": CHAT, "m-Q8_0-00001-of-00002.gguf": sliding_model()}
    put_in_cache(daemon.folder / "hub", "org/m", arrived, commit="b" * 40)
    assert quick.as_json(daemon, "models")["unused"] == []


def test_a_file_that_a_preset_names_and_this_user_may_not_read_is_not_called_unused(make_daemon, tmp_path, monkeypatch):
    root = put_in_cache(tmp_path / "cache", "org/m", {"m-Q8_0.gguf": TINY})
    file = root / "snapshots" / COMMIT / "m-Q8_0.gguf"
    daemon = make_daemon(hub_cache=str(tmp_path / "cache"), servers={"cpu": cpu(presets(a={"model": file}))})
    may_access = os.access
    # The tests may run as root, whom no file mode keeps out.
    monkeypatch.setattr(os, "access", lambda path, mode, **more: path != file and may_access(path, mode, **more))
    listed = quick.as_json(daemon, "models")
    assert (listed["models"][0]["bytes"], listed["unused"]) == (None, [])


@pytest.mark.parametrize(
    "word",
    [
        "{first_shard}",
        "--model={first_shard}",
        "org/m",
        "--hf-repo=org/m:Q8_0",
        "exec llama-server -hf org/m:Q8_0 --jinja",
        "exec llama-server -m 'my models/{first_shard.name}'",
        "{first_shard}:/m.gguf:ro",
        "/mounted/models--org--m/snapshots/main/{first_shard.name}",
        "{first_shard.parent}:/models",
    ],
)
def test_all_weights_that_a_command_names_stay(make_daemon, word):
    daemon = make_daemon()
    shards = {"m-Q8_0-00001-of-00002.gguf": TINY, "m-Q8_0-00002-of-00002.gguf": sliding_model()}
    first_shard = min(put_in_cache(daemon.folder / "hub", "org/m", shards).rglob("*.gguf"))
    (daemon.folder / "my models").symlink_to(first_shard.parent)
    command = ["true", word.format(first_shard=first_shard), "{port}"]
    program = {"device": "cpu", "command": command, "model": "m", "memory": "1MiB"}
    daemon.configure(servers={"gpu": gpu(presets(a={"hf": "org/m:Q8_0"})), "own": program})
    kept = quick.as_json(daemon, "remove", "a", "--weights", "--yes")["kept"]
    assert (list(kept.values()), weights_in(daemon)) == (["own/m needs it"] * 2, list(shards))


def test_a_command_keeps_neither_another_quant_nor_a_repository_of_a_similar_name(make_daemon):
    daemon = make_daemon()
    put_in_cache(daemon.folder / "hub", "org/m", {"m-Q8_0.gguf": TINY, "m-Q4_0.gguf": sliding_model()})
    put_in_cache(daemon.folder / "hub", "org/m2", {"n-Q8_0.gguf": CHAT})
    command = ["sh", "-c", "it's -m /mounted/models--org--m/snapshots/main/m-Q4_0.gguf /models--org--m2-x {port}"]
    daemon.configure(servers={"own": {"device": "cpu", "command": command, "model": "m", "memory": "1MiB"}})
    assert {row["file"] for row in quick.as_json(daemon, "models")["unused"]} == {"m-Q8_0.gguf", "n-Q8_0.gguf"}


def test_a_model_is_not_removed_from_a_file_that_two_servers_share(make_daemon):
    daemon = make_daemon(servers={"gpu": gpu(presets("a", "b")), "cpu": cpu("gpu.ini")})
    before = (daemon.folder / "gpu.ini").read_bytes()
    refused = daemon.cli("remove", "gpu/a")
    assert (refused.returncode, (daemon.folder / "gpu.ini").read_bytes()) == (1, before)
    assert "cpu/a would go too" in " ".join(refused.stderr.split())


@pytest.mark.slow
def test_pull_update_fetches_a_newer_revision_and_the_daemon_serves_it(make_daemon, hub, hub_env):
    daemon = make_daemon(servers={"gpu": gpu(presets(a={"hf": f"{REPOSITORY}:Q4_0"}))})
    assert daemon.cli("pull", env=hub_env).returncode == 0
    assert served_by(daemon.start().chat("a")) == "gpu/a"
    assert daemon.cli("pull", "--update", env=hub_env).stdout == "All the weights are here.\n"

    hub.commit = "b" * 40
    hub.files["tiny-Q4_0.gguf"] = sliding_model().read_bytes()
    assert daemon.cli("pull", "--update", env=hub_env).returncode == 0
    assert served_by(daemon.chat("a")) == "gpu/a"
    [child] = daemon.children()
    assert any(hub.commit in word for word in child.cmdline())


def test_the_routes_that_change_files_need_a_key_that_was_made_an_admin(make_daemon):
    daemon = make_daemon(key="plain-key", servers={"gpu": gpu(presets("a"))}, clients={"boss": {"admin": True}})
    (daemon.folder / "keys").write_text("plain-key\nadmin-key boss\n")
    daemon.start()
    fields = {"source": str(TINY), "name": "new"}
    assert error_of(daemon.admin("add", **fields)) == (403, "forbidden")

    assert daemon.http.post("/admin/add", json=fields, headers=ADMIN).json()["reloaded"]
    assert served_by(daemon.chat("new")) == "gpu/new"
    refused = daemon.http.post("/admin/remove", json={"name": "--help"}, headers=ADMIN)
    assert (refused.status_code, "no preset '--help'" in refused.text) == (400, True)


@pytest.fixture
def pulled(make_daemon, hub_env):
    daemon = make_daemon(servers={"gpu": gpu(presets(m={"hf": f"{REPOSITORY}:Q4_0"}))})
    assert daemon.cli("pull", env=hub_env).returncode == 0
    return daemon.start()


def test_a_new_hub_cache_is_taken_only_once_pull_has_filled_it(pulled, hub_env):
    pulled.configure(hub_cache="bigger-disk")
    assert "serves now, and would stop" in pulled.admin("reload").text
    assert served_by(pulled.chat("m")) == "gpu/m"
    assert pulled.cli("pull", env=hub_env).returncode == 0
    pulled.admin("reload").raise_for_status()
    shutil.rmtree(pulled.folder / "hub")
    pulled.admin("unload").raise_for_status()
    assert served_by(pulled.chat("m")) == "gpu/m"


def test_an_update_whose_reload_is_refused_says_how_to_put_it_to_use(pulled, hub, hub_env):
    hub.publish("b" * 40, {"tiny-Q4_0.gguf": sliding_model().read_bytes()})
    file = pulled.folder / "gpu.ini"
    file.write_text(f"{file.read_text()}\n[other]\nmodel = {TINY}\ntop_p = 1\n")
    update = pulled.cli("pull", "--update", env=hub_env)
    assert (update.returncode, "top_p" in update.stderr, "run `llamasup reload`" in update.stderr) == (1, True, True)


def test_add_does_not_replace_a_preset_that_took_its_name_during_the_download(start, hub, hub_env):
    daemon = start(servers={"gpu": gpu(presets("old"))})
    file = daemon.folder / "gpu.ini"

    def add_another(name):
        if hub.sent_names.count(name) == 2:  # the first time is for the header
            file.write_text(f"{file.read_text()}\n[tiny]\nmodel = {TINY}\n")

    hub.on_send = add_another
    added = daemon.cli("add", f"{REPOSITORY}:Q8_0", env=hub_env)
    assert (added.returncode, file.read_text().count("[tiny]")) == (1, 1)


def test_add_says_so_if_the_daemon_has_another_hub_cache_than_the_shell(make_daemon, hub_env, tmp_path):
    daemon = make_daemon(env={"HF_HOME": str(tmp_path / "daemons")})
    del daemon.config["hub_cache"]
    daemon.configure(servers={"gpu": gpu(presets("old", gone={"model": tmp_path / "gone.gguf"}))})
    added = daemon.start().cli("add", REPOSITORY, env=hub_env)
    assert ("[tiny] is unavailable" in added.stdout, "[gone]" in added.stdout) == (True, False)


@pytest.mark.parametrize("shared", [f"model = {TINY}", "hf = org/m\nhf-file = m-Q8_0.gguf"], ids=["model", "hf-file"])
def test_add_refuses_a_repository_whose_weights_a_shared_option_would_replace(make_daemon, hub_env, shared):
    daemon = make_daemon(servers={"gpu": gpu(f"[*]\n{shared}\n\n[cold]\ntemp = 0\n")})
    added = daemon.cli("add", REPOSITORY, env=hub_env)
    assert (added.returncode, "is set for all presets of gpu" in added.stderr, weights_in(daemon)) == (1, True, [])
