from dataclasses import replace

import pytest

from llamasup.config.keys import read_keys
from llamasup.config.loader import load_settings
from llamasup.config.units import GIB, parse_duration, parse_size
from llamasup.errors import ConfigError
from llamasup.fleet.plan import read_plan
from llamasup.policy.rights import rights_of_keys
from tests.rig.daemon import run_cli

GOOD = """\
# Grüße
listen: 127.0.0.1:2000
servers:
  gpu:
    device: gpu
    presets: gpu.ini
    vram_reserve: 1.5GiB
    env: {GGML_VK_VISIBLE_DEVICES: 0}
pools:
  1.10: {use: gpu/a}
"""
SERVERS = "servers:\n  g: {device: gpu, presets: g.ini}\n  cloud: {url: 'https://example.invalid/v1'}\n"


@pytest.fixture
def load(tmp_path):
    def load(text, **options):
        (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_settings(tmp_path / "c.yaml", **options)

    return load


@pytest.mark.parametrize(
    "saved",
    [
        GOOD.encode("utf-8-sig"),
        GOOD.encode("utf-16"),
        GOOD.encode("cp1252"),
        GOOD.replace("\n", "\r\n"),
        GOOD.replace("\n", " \t\n\n"),
        GOOD.replace("  ", "\xa0\xa0"),
        GOOD.strip(),
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(load, saved):
    assert load(saved).config == load(GOOD).config


def test_values_keep_what_was_typed_and_paths_are_relative_to_the_file(load, tmp_path):
    config = load(GOOD).config
    server = config.servers["gpu"]
    assert (server.presets, server.vram_reserve) == (tmp_path / "gpu.ini", 1.5 * GIB)
    assert (server.env, list(config.pools)) == ({"GGML_VK_VISIBLE_DEVICES": "0"}, ["1.10"])


def test_text_that_is_data_keeps_its_white_space_and_names_lose_theirs(load, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    config = load(r"""
servers:
  " c ":
    device: cpu
    model: " m "
    command: [" serve ", "{port}", --separator, "\n", " ~/m.bin "]
    env: {" PREFIX ": " a "}
  u: {url: " http://a/v1 "}
pools:
  " p ":
    use: " c/m "
    set: {" stop ": ["\n\n", "\nUser:"], logit_bias: {" no": -5}}
    defaults: {input_prefix: "    "}
""").config
    server = config.servers["c"]
    pool = config.pools["p"]
    assert pool.set == {"stop": ["\n\n", "\nUser:"], "logit_bias": {" no": -5}}
    assert pool.defaults == {"input_prefix": "    "}
    assert server.command == ("serve", "{port}", "--separator", "\n", "/home/ada/m.bin")
    assert server.env == {"PREFIX": " a "}
    assert (server.model, pool.targets, config.servers["u"].url) == ("m", ["c/m"], "http://a/v1")


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("\nlisen: 2000", 2, "lisen: unknown setting. Did you mean 'listen'?"),
        (GOOD.replace("vram_reserve", "vram-reserve"), 7, "Did you mean 'vram_reserve'?"),
        ("servers:\n  u:\n    url: http://a\n    per_key: {paralel: 1}", 4, "Did you mean 'parallel'?"),
        ("pause:\n  linger: 60", 2, "needs a number and a unit"),
        ("servers:\n  g: {device: tpu, presets: x}", 2, "expected 'gpu' or 'cpu'"),
        ("servers:\n  g: {device: gpu}", 2, "presets: this setting is required"),
        ("pause:\n\tlinger: 1s", 2, "no tabs"),
        ("listen: 2000\nlisten: 2001", 2, "already set on line 1"),
        ("listen: 0.0.0.0:2000", 1, "set api_keys_file"),
        ("allow_hosts: [*]", 1, 'in quotes, as in "*"'),
        ("allow_hosts:\n  - a\n  - *", 3, 'in quotes, as in "*"'),
        ("allow_origins: *app", 1, 'in quotes, as in "*"'),
        ("pause: {linger: 1h2hr}", 1, "unknown unit 'hr'; the units are ms, s, sec, m, min, h, d"),
        (GOOD.replace("1.5GiB", "1G"), 7, "unknown unit 'G'; the units are B, KB, MB, GB, TB, KiB, MiB, GiB, TiB"),
        ("warm_return: off", 1, "write warm_return: {enabled: false}"),
        ("warm_return: true", 1, "on by default"),
        ("history: off", 1, "write history: {disk: 0}"),
        ("pause: 10s", 1, "The settings here are linger, patience, batch_hours."),
        ("pause.linger: 10s", 1, "Write it as pause: {linger: ...}."),
        ("pause: {batch_hours: always}", 1, "To run batches at any hour, leave the setting out."),
        ("servers:\n  g: {device: gpu, presets: x, idle_unload: never}", 2, "leave the setting out"),
        ("servers:\n  g: {device: gpu, presets: x, idle_unload: 0s}", 2, "leave the setting out"),
        ("servers:\n  u: {url: 'http://a', parallel: no limit}", 2, "leave the setting out"),
        ("servers:\n  u: {url: 'http://a', per_key: {parallel: 0}}", 2, "leave the setting out"),
        (SERVERS + "pools:\n  p: {use: g/a, spill_after: never}", 5, "leave the setting out"),
        ("version: 2", 1, "needs an upgrade"),
        ("- a", 1, "expected `key: value` pairs"),
        ("servers:\n  u: {url: 'https://me:secret@a/v1'}", 2, "keys_env"),
        ("servers:\n  g: {device: gpu, presets: x, port: 2000}", 2, "already used by listen"),
        ("hosts: {beast: 'http://a'}\nservers:\n  g: {device: gpu, presets: x, host: beest}", 3, "mean 'beast'?"),
        (SERVERS + "pools:\n  p: {use: [gg/a]}", 5, "no server 'gg'. Did you mean 'g'?"),
        (SERVERS + "pools:\n  p:\n    use:\n    - g/a\n    - cloud/a", 8, "set allow_cloud"),
        (SERVERS + "pools:\n  p: {use: [{g/a: 0}]}", 5, "greater than 0"),
        (SERVERS + "pools:\n  p: {use: g/a, redirect: {when: {has: tools}, pool: p}}", 5, "circle: p -> p"),
        (
            SERVERS + "pools:\n  p: {use: g/a, redirect: {when: {has: tools}, pool: q}}\n"
            "  q: {use: cloud/a, allow_cloud: true}",
            5,
            "q can reach a cloud server",
        ),
        (SERVERS + "pools:\n  p: {use: g/a, default_for: /infil}", 5, "Did you mean '/infill'?"),
    ],
)
def test_an_error_gives_the_file_the_line_and_the_fix(load, text, line, words):
    with pytest.raises(ConfigError) as raised:
        load(text)
    (problem,) = raised.value.problems
    assert (problem.file.name, problem.line) == ("c.yaml", line)
    assert words in problem.message
    assert "secret" not in problem.message


def test_check_reports_all_errors_at_once(tmp_path):
    (tmp_path / "c.yaml").write_text("lisen: 1\npause: {lingr: 1s}\n")
    result = run_cli("check", "--config", tmp_path / "c.yaml")
    assert result.returncode == 1
    assert [line.split(": ")[0] for line in result.stderr.splitlines()] == [f"{tmp_path}/c.yaml:{n}" for n in (1, 2)]


@pytest.mark.parametrize("text", ["", "# servers:\n"])
def test_check_warns_of_a_file_with_no_settings(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    result = run_cli("check", "--config", tmp_path / "c.yaml")
    assert result.returncode == 0
    assert f"{tmp_path}/c.yaml: warning: is empty" in result.stdout


def test_a_client_whose_models_are_all_commented_out_may_use_none(load, tmp_path):
    (tmp_path / "keys").write_text("sk-a editor\nsk-b ada\n")
    settings = load("api_keys_file: keys\nclients:\n  editor:\n    models:\n#     - complete\n  ada:\n")
    assert [rights.models for rights in rights_of_keys(settings).values()] == [(), None]


def test_a_blank_setting_that_would_have_restricted_something_is_pointed_out(load):
    settings = load("""\
admin_keys_file:
allow_origins:
clients:
  editor: {models: , may_swap: , admin: false}
servers:
  u: {url: http://a, private: true}
pools:
  a: {use: u/m, redirect: {when: {has: tools, path: }, pool: b}}
  b: {use: u/m, set: {admin_keys_file: }}
""")
    blanks = [problem for problem in read_plan(settings).problems if "has no value" in problem.message]
    assert [(problem.line, problem.message.partition(":")[0]) for problem in blanks] == [
        (1, "admin_keys_file"),
        (4, "clients.editor.models"),
        (4, "clients.editor.may_swap"),
        (8, "pools.a.redirect.0.when.path"),
    ]


@pytest.mark.parametrize(
    ("setting", "entry", "words"),
    [
        ("allow_hosts", "llm.lan:38710", "Write llm.lan"),
        ("allow_hosts", "http://LLM.lan/v1", "Write llm.lan"),
        ("allow_hosts", "*.lan", "List each name in full"),
        ("allow_hosts", ".lan", "List each name in full"),
        ("allow_hosts", "192.168.1.0/24", "Take it out"),
        ("allow_hosts", "a.lan, b.lan", "one name in each entry"),
        ("allow_hosts", "[a", "one name in each entry"),
        ("allow_origins", "localhost:3000", "Write http://localhost:3000"),
        ("allow_origins", "localhost:*", "Write http://localhost:*"),
        ("allow_origins", "192.168.1.*", "Write http://192.168.1.*"),
        ("allow_origins", "http://localhost:3000/chat", "Write http://localhost:3000"),
        ("allow_origins", "https://*.example.com/*", "Write https://*.example.com"),
        ("allow_origins", "*.example.com/chat", 'Write "*.example.com"'),
        ("allow_origins", "https://chat.lan:443", "Write https://chat.lan"),
        ("allow_origins", "file://", "Write file://*"),
        ("allow_origins", "http://a, http://b", "one origin in each entry"),
    ],
)
def test_an_allowed_host_or_origin_that_never_matches_is_pointed_out(load, setting, entry, words):
    (problem,) = read_plan(load(f'{setting}:\n  - "*"\n  - "{entry}"\n')).problems
    assert (problem.severity, problem.line) == ("warning", 3)
    assert words in problem.message
    assert f"{words}/" not in problem.message and f"{words}:" not in problem.message


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("pools:\n  p: {use: u/m, set: {temperature:0.7, seed: null}}", "Put a space after the colon"),
        ("pools:\n  p: {use: u/m, set: {chat_template_kwargs: {effort:low}}}", "Put a space after the colon"),
        ("pools:\n  p: {use: u/m, defaults: {temperature:0.7}}", "Put a space after the colon"),
        ("hosts:\n  here: http://a:2000/v1/", "has no /v1"),
        ("hosts: {here: 'http://a:2000',\n  there: 'http://a:2000/'}", "here has this address too"),
        ("\n  v: {url: 'http://a/api/chat/completions'}", "take /chat/completions out"),
    ],
)
def test_a_slip_that_would_pass_unnoticed_gets_a_warning(load, text, words):
    settings = load(f"servers:\n  u: {{url: 'http://a/v1', private: true}}\n{text}\n")
    (problem,) = read_plan(replace(settings, host="here")).problems
    assert (problem.severity, problem.line) == ("warning", 4)
    assert words in problem.message


def test_allowed_hosts_and_origins_that_can_match_get_no_warning(load):
    settings = load("""\
allow_hosts: ["*", LLM.lan, my_box, 10.0.0.2, "::1"]
allow_origins: ["*", "null", "HTTP://a.lan:3000/", "moz-extension://*", "*.example.com", "*://a.lan", "http*://a.lan",
  "chrome-extension*", "tauri:*", "http://[::1]:8080", "http://a.lan:443", "*//a.lan"]
""")
    assert read_plan(settings).problems == []


@pytest.mark.parametrize("servers", ["", "servers: {u: {url: 'http://a'}}\n"])
def test_a_client_with_all_as_its_models_is_told_what_to_write(load, tmp_path, servers):
    (tmp_path / "keys").write_text("sk-a kid\n")
    settings = load(f"api_keys_file: keys\nclients:\n  kid: {{models: all}}\n{servers}")
    (problem,) = read_plan(settings).problems
    assert (problem.severity, problem.line) == ("warning", 3)
    assert "To allow every model, leave `models` out." in problem.message
    assert rights_of_keys(settings)["sk-a"].models == ("all",)


def test_a_pool_may_be_called_all(load, tmp_path):
    (tmp_path / "keys").write_text("sk-a kid\n")
    rest = "servers: {u: {url: 'http://a', private: true}}\npools: {all: {use: u/m}}"
    assert read_plan(load(f"api_keys_file: keys\nclients: {{kid: {{models: all}}}}\n{rest}")).problems == []


def test_each_host_runs_the_servers_that_name_it(load):
    text = "hosts: {beast: 'http://a', athena: 'http://b'}\nservers:\n  g: {device: gpu, presets: x, host: beast}"
    own = [list(load(text, host=host).own_servers) for host in ("Beast.lan", "athena", "laptop")]
    assert own == [["g"], [], []]


def test_units():
    assert [parse_duration(text) for text in ("1h30m", "500 ms", "0")] == [5400, 0.5, 0]
    assert [parse_size(text) for text in ("1850MiB", "1GB", "2 kib")] == [1850 * 2**20, 10**9, 2048]


def test_a_keys_file_forgives_its_editor_and_never_quotes_a_key(tmp_path):
    keys = tmp_path / "keys"
    keys.write_bytes(b"\xef\xbb\xbf one \r\n\r\n# laptop\r\ntwo")
    assert read_keys(keys) == ("one", "two")
    keys.write_text("one\nsecret # laptop\n")
    with pytest.raises(ConfigError, match="keys:2") as raised:
        read_keys(keys)
    assert "secret" not in str(raised.value).removeprefix(str(keys))
