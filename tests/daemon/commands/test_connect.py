"""What `connect` prints, run by the two SDKs and parsed in every other client's own format."""

import json
import os
import re
import subprocess
import sys
import tomllib

import pytest
import yaml

from llamasup.cli.recipes.book import RECIPES
from tests.rig import quick
from tests.rig.daemon import Daemon, cpu, gpu, presets
from tests.rig.manual import ROOT
from tests.rig.parts import CHAT
from tests.rig.ports import free_port
from tests.rig.program import program

pytestmark = pytest.mark.xdist_group("connect")
KEY = "the-real-key"
AWKWARD = """it's: "a" #1 \\n $(touch made) `x` {é}"""


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    models = presets(
        "tiny",
        chat={"model": CHAT, "alias": "smol", "c": 4096, "temp": 0, "n-predict": 8},
        embed={"embeddings": "true", "pooling": "mean"},
        lost={"model": "nowhere.gguf"},
    )
    servers = {"cpu": cpu(presets("big")), "gpu": gpu(models), "far": {"url": f"http://127.0.0.1:{free_port()}/v1"}}
    pools = {
        "hardest": {"use": ["far/huge"], "allow_cloud": True},
        "sly": {"use": ["gpu/chat"], "allow_cloud": True, "redirect": {"when": {"has": "tools"}, "pool": "hardest"}},
        "overnight": {"use": ["cpu/big"]},
        "complete": {"use": ["gpu/tiny"], "default_for": ["/infill"]},
        AWKWARD: {"use": ["gpu/smol"]},
        "1e3": {"use": ["gpu/tiny"]},
        "{file:keys}": {"use": ["gpu/tiny"]},
    }
    with Daemon(tmp_path_factory.mktemp("connect"), key=KEY, servers=servers, pools=pools) as daemon:
        yield daemon


def connect(daemon, *words):
    result = quick.run(daemon, "connect", *words)
    assert result.exit_code == 0, result.output
    return result.stdout


def snippets(daemon, *words):
    return {each["syntax"]: each["text"] for each in json.loads(connect(daemon, *words, "--json"))["snippets"]}


def exported(script, folder):
    dump = f"{sys.executable} -S -c 'import json, os; print(json.dumps(dict(os.environ)))'"
    env = {"LLAMASUP_API_KEY": "a key", "PATH": os.defpath, "LANG": "C.UTF-8"}
    printed = subprocess.check_output(["sh", "-euc", script + dump], env=env, cwd=folder)
    assert not list(folder.iterdir())
    return json.loads(printed)


def without_comments(jsonc):
    return json.loads(re.sub(r"(?m)^//.*", "", jsonc))


@pytest.mark.slow
@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_an_sdk_gets_paris_by_running_what_was_printed(daemon, sdk):
    source = daemon.cli("connect", sdk).stdout
    env = os.environ | {"LLAMASUP_API_KEY": KEY}
    assert "Paris" in subprocess.check_output([sys.executable, "-"], input=source, env=env, text=True)


def test_the_agents_program_names_the_model_and_sends_no_traces(daemon):
    source = connect(daemon, "openai-agents")
    assert AWKWARD in compile(source, "agent.py", "exec").co_consts
    assert "set_tracing_disabled(True)" in source


def test_dsh_gets_two_providers_and_keeps_its_default(daemon):
    settings = yaml.safe_load(connect(daemon, "dsh"))
    assert list(settings) == ["llm-pi-ai"]
    now, later = settings["llm-pi-ai"]["providers"].values()
    assert [each["headers"] for each in (now, later)] == [
        {"X-Llamasup-Priority": "interactive"},
        {"X-Llamasup-Priority": "background"},
    ]
    assert (now["baseURL"], now["apiKeyEnv"]) == (f"{daemon.url}/v1", "LLAMASUP_API_KEY")
    assert now["models"][0] == {"id": AWKWARD, "contextWindow": 4096, "maxTokens": 1024}
    assert later["streamIdleTimeoutMs"] > now["streamIdleTimeoutMs"] == 30 * 60 * 1000


def test_only_names_that_can_chat_are_listed(daemon):
    names = {model["model_name"] for model in yaml.safe_load(snippets(daemon, "llm")["yaml"])}
    assert names == {*daemon.config["pools"], "tiny", "chat", "big"}


def test_a_name_that_looks_like_a_number_is_quoted_for_newer_yaml_readers(daemon):
    assert "id: '1e3'" in connect(daemon, "dsh")


def test_codex(daemon):
    settings = tomllib.loads(connect(daemon, "codex", "--timeout", "90s"))
    provider = settings["model_providers"][settings["model_provider"]]
    assert (settings["model"], settings["model_context_window"]) == (AWKWARD, 4096)
    assert (provider["base_url"], provider["env_key"]) == (f"{daemon.url}/v1", "LLAMASUP_API_KEY")
    assert (provider["wire_api"], provider["stream_idle_timeout_ms"]) == ("responses", 90_000)


def test_claude_code_uses_one_model_for_everything(daemon, tmp_path):
    env = exported(connect(daemon, "Claude Code"), tmp_path)
    assert {value for name, value in env.items() if name.endswith("_MODEL")} == {AWKWARD}
    assert (env["ANTHROPIC_BASE_URL"], env["ANTHROPIC_AUTH_TOKEN"]) == (daemon.url, "a key")
    assert env["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "4096"


def test_claude_code_is_left_room_to_work_or_is_told_what_context_it_needs(daemon, tmp_path):
    empty_session = 12_400
    kept_for_compacting = 13_000
    env = exported(connect(daemon, "claude-code", "--model", "hardest", "--context", "32768"), tmp_path)
    assert 32768 - int(env["CLAUDE_CODE_MAX_OUTPUT_TOKENS"]) - kept_for_compacting > empty_session
    notes = json.loads(connect(daemon, "claude-code", "--json"))["notes"]
    assert any("wants 32768 or more" in note for note in notes)


def test_opencode_gets_no_name_that_it_would_expand(daemon):
    settings = without_comments(connect(daemon, "opencode"))
    provider = settings["provider"]["llamasup"]
    assert settings["model"] == settings["small_model"] == f"llamasup/{AWKWARD}"
    assert provider["models"][AWKWARD]["limit"] == {"context": 4096, "output": 1024}
    assert provider["options"]["apiKey"] == "{env:LLAMASUP_API_KEY}"
    assert "{file:keys}" not in provider["models"]


def test_aider(daemon, tmp_path):
    parts = snippets(daemon, "aider")
    settings = yaml.safe_load(parts["yaml"])
    sizes = json.loads(parts["json"])[settings["model"]]
    assert (settings["model"], settings["openai-api-base"]) == (f"openai/{AWKWARD}", f"{daemon.url}/v1")
    assert sizes["max_input_tokens"] + sizes["max_output_tokens"] == 4096
    assert exported(parts["shell"], tmp_path)["AIDER_OPENAI_API_KEY"] == "a key"


def test_continue_gets_a_model_for_each_role(daemon):
    models = yaml.safe_load(connect(daemon, "continue"))["models"]
    first = {role: model["model"] for model in reversed(models) for role in model["roles"]}
    assert first == {"chat": AWKWARD, "edit": AWKWARD, "apply": AWKWARD, "autocomplete": "complete", "embed": "embed"}
    assert len({model["name"] for model in models}) == len(models)


def test_llama_vim_starts_with_the_completion_pool(daemon):
    def settings(*words):
        strings = re.findall(
            r"(?m)^let g:llama_config\.(\w+) = '((?:[^']|'')*)'$", connect(daemon, "llama.vim", *words)
        )
        return {name: value.replace("''", "'") for name, value in strings}

    assert settings() == {"endpoint_fim": f"{daemon.url}/infill", "model_fim": "complete"}
    assert settings("--model", AWKWARD)["model_fim"] == AWKWARD


@pytest.mark.parametrize("address", ["beast:2000", "http://beast:2000/v1/", f"http://me:{KEY}@beast:2000"])
def test_open_webui_at_another_address(daemon, tmp_path, address):
    env = exported(connect(daemon, "OpenWebUI", "--address", address), tmp_path)
    assert (env["OPENAI_API_BASE_URL"], env["DEFAULT_MODELS"]) == ("http://beast:2000/v1", AWKWARD)


def test_no_key_is_ever_printed_and_nothing_is_loaded(daemon):
    own_key = json.loads((daemon.state / "contact.json").read_text())["key"]
    loads = daemon.loads()
    for client in RECIPES:
        printed = connect(daemon, client)
        assert "LLAMASUP_API_KEY" in printed
        assert KEY not in printed and own_key not in printed
    assert daemon.loads() == loads


def test_the_cloud_is_chosen_only_by_name_and_is_pointed_out(daemon):
    assert "cloud" not in connect(daemon, "codex")
    assert "cloud server through: hardest, sly." in connect(daemon, "dsh")
    unsized, sized = (connect(daemon, "codex", "--model", "hardest", *more) for more in ((), ("--context", "65536")))
    assert "model_context_window" not in tomllib.loads(unsized) and "--context" in unsized
    assert tomllib.loads(sized)["model_context_window"] == 65536


@pytest.mark.parametrize("name", ["smol", "gpu/chat"])
def test_a_model_can_be_chosen_by_any_of_its_names(daemon, name):
    assert tomllib.loads(connect(daemon, "codex", "--model", name))["model"] == "chat"


@pytest.mark.parametrize(
    ("words", "status", "hint"),
    [
        (["codx"], 2, "Did you mean 'codex'"),
        (["codex", "--timeout", "30"], 2, "needs a number and a unit"),
        (["codex", "--address", "http://a b"], 2, "http://HOST:PORT"),
        (["codex", "--model", "tiyn"], 1, "Did you mean 'tiny'"),
    ],
)
def test_a_mistake_is_named(daemon, words, status, hint):
    result = daemon.cli("connect", *words)
    assert (result.returncode, result.stdout) == (status, "")
    assert hint in result.stderr


def test_without_keys_no_variable_is_needed(start, upstream):
    daemon = start(servers={"lan": upstream().server()}, pools={"chat": {"use": ["lan/model"]}})
    assert not [client for client in RECIPES if "LLAMASUP_API_KEY" in connect(daemon, client)]


def test_a_clients_own_key_gets_settings_for_what_it_may_use(make_daemon, upstream, monkeypatch):
    far = upstream().server(private=False)
    to_far = {"when": {"has": "tools"}, "pool": "hardest"}
    pools = {
        "hardest": {"use": ["far/m"], "allow_cloud": True},
        "hidden": {"use": ["lan/m"]},
        "burst": {"use": ["lan/m", "far/m"], "allow_cloud": True},
        "mine": {"use": ["lan/m"], "allow_cloud": True, "redirect": to_far},
        "complete": {"use": ["lan/small"], "default_for": ["/infill"]},
    }
    clients = {"editor": {"models": ["burst", "mine", "complete"]}}
    daemon = make_daemon(key=KEY, servers={"far": far, "lan": upstream().server()}, pools=pools, clients=clients)
    (daemon.folder / "keys").write_text(f"{KEY}\nthe-editors-key editor\n")
    daemon.start()
    monkeypatch.setenv("LLAMASUP_API_KEY", "the-editors-key")
    printed = connect(daemon, "continue")
    first = {role: model["model"] for model in reversed(yaml.safe_load(printed)["models"]) for role in model["roles"]}
    assert (first["chat"], first["autocomplete"]) == ("mine", "complete")
    assert "cloud server through: burst." in printed
    listing = daemon.http.get("/v1/models", headers={"Authorization": "Bearer the-editors-key"}).text
    assert not re.search("hidden|hardest", printed + listing)


@pytest.mark.parametrize(("llamasup", "printed"), [("false", ""), ("echo A=set", "set\n")])
def test_the_manuals_line_starts_claude_code_only_with_its_settings(llamasup, printed):
    line = re.search("(?m)^.*llamasup connect claude-code.*", (ROOT / "docs/clients.md").read_text())[0]
    script = f'llamasup() {{ {llamasup}; }}; claude() {{ echo "$A"; }}; {line}'
    assert subprocess.run(["sh", "-c", script], capture_output=True, text=True, env={}).stdout == printed


def test_open_webui_is_told_to_make_images_only_if_a_model_can(daemon, start):
    servers = {
        "talk": program(model="talker", routes=["/v1/chat/completions"]),
        "edit": program(model="editor", routes=["/v1/images/edits"]),
        "draw": program(model="painter", routes=["/v1/images/generations"]),
    }
    printed = connect(start(servers=servers), "open-webui")
    assert "export ENABLE_IMAGE_GENERATION=true\n" in printed
    assert "export IMAGE_GENERATION_MODEL=painter\n" in printed
    assert "IMAGE" not in connect(daemon, "open-webui")


def test_a_context_is_to_be_raised_only_below_the_trained_one(start):
    daemon = start(servers={"gpu": gpu(presets(part={"model": CHAT}, whole={"model": CHAT, "c": 8192}))})

    def advice(name):
        return quick.as_json(daemon, "connect", "claude-code", "--model", name)["notes"][-1]

    assert "Raise `c`" in advice("part")
    assert "choose another model" in advice("whole")


def test_the_trained_context_includes_yarn_before_the_first_load_as_it_does_after(start, current):
    yarn = {"model": CHAT, "c": 8192, "rope-scaling": "yarn", "rope-scale": 4}
    daemon = start(llama_server=current, servers={"gpu": gpu(presets(a=yarn))})
    assert "Raise `c`" in quick.as_json(daemon, "connect", "claude-code", "--model", "a")["notes"][-1]

    expected = daemon.http.get("/v1/models/a").json()["meta"]["n_ctx_train"]
    daemon.admin("load", model="a").raise_for_status()
    reported = daemon.http.get("/v1/models/a").json()["meta"]
    assert (reported["n_ctx_train"], "n_params" in reported) == (expected, True)


def test_a_client_gets_only_names_that_serve_its_route(start):
    routes = {"talk": "/v1/chat/completions", "fill": "/infill", "respond": "/v1/responses", "message": "/v1/messages"}
    daemon = start(servers={name: program(model=name, routes=[route]) for name, route in routes.items()})
    chosen = {"llm": "talk", "llama.vim": "fill", "codex": "respond", "claude-code": "message", "anthropic": "message"}
    assert {client: quick.as_json(daemon, "connect", client)["model"] for client in chosen} == chosen
    assert [model["model_name"] for model in yaml.safe_load(connect(daemon, "llm"))] == ["talk"]
    refused = daemon.cli("connect", "claude-code", "--model", "talk")
    assert (refused.returncode, "does not serve /v1/messages" in refused.stderr) == (1, True)
    assert "`routes`" in refused.stderr
    reply = daemon.http.post("/v1/messages", json={"model": "talk", "max_tokens": 1, "messages": []})
    assert (reply.status_code, "servers.talk.routes" in reply.text) == (400, True)
    redirect = {"when": {"path": "/v1/messages"}, "pool": "second"}
    daemon.reload(pools={"first": {"use": "talk/talk", "redirect": redirect}, "second": {"use": "message/message"}})
    assert quick.as_json(daemon, "connect", "claude-code")["model"] == "first"


def test_a_pool_is_for_what_its_default_routes_are_for(start, upstream):
    kinds = {
        "/embeddings": "embeddings",
        "/v1/audio/translations": "transcription",
        "/v1/images/edits": "images",
        "/v1/images/variations": "images",
        "/tts": "speech",
        "/tokenize": "chat",
    }
    pools = {f"p{number}": {"use": f"lan/m{number}", "default_for": path} for number, path in enumerate(kinds)}
    daemon = start(servers={"lan": upstream().server()}, pools=pools)
    assert [target["kind"] for target in daemon.http.get("/admin/probe").json()["targets"]] == list(kinds.values())
    roles = {model["model"]: model["roles"][0] for model in yaml.safe_load(connect(daemon, "continue"))["models"]}
    assert roles == {"p5": "chat", "p0": "embed"}


def test_a_pool_whose_only_model_is_missing_is_not_the_one_to_start_with(start, tmp_path):
    servers = {"gpu": gpu(presets("small", big={"model": tmp_path / "not-pulled.gguf", "alias": "best"}))}
    daemon = start(servers=servers, pools={"coder": {"use": ["gpu/best"]}, "chat": {"use": ["gpu/big", "gpu/small"]}})
    assert quick.as_json(daemon, "connect", "openai")["model"] == "chat"
    assert quick.as_json(daemon, "connect", "openai", "--model", "coder")["model"] == "coder"
