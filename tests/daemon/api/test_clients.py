"""The official SDKs and plain HTTP against a real model, on the main port and on a server's own."""

import json

import anthropic
import openai
import pytest

from tests.rig.daemon import CHAT_PATH, Daemon, chat_body, cpu, error_of, gpu, presets, served_by, text_of
from tests.rig.parts import CHAT
from tests.rig.ports import free_port

pytestmark = pytest.mark.xdist_group("clients")
QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    models = presets(
        "tiny",
        chat={"model": CHAT, "alias": "smol", "c": 2048},
        embed={"embeddings": "true", "pooling": "mean"},
        split={"c": 4096, "parallel": 2},
    )
    servers = {"gpu": gpu(models, port=free_port(), models_max=3), "cpu": cpu(presets("big"), port=free_port())}
    with Daemon(tmp_path_factory.mktemp("clients"), servers=servers, pause={"linger": "0s"}) as daemon:
        daemon.gpu_url, daemon.cpu_url = (f"http://127.0.0.1:{server['port']}" for server in servers.values())
        yield daemon


@pytest.fixture(params=["main port", "own port"])
def base_url(daemon, request):
    return daemon.url if request.param == "main port" else daemon.gpu_url


def test_the_openai_sdk_gets_paris_over_chat_and_responses(base_url):
    client = openai.OpenAI(base_url=f"{base_url}/v1", api_key="none", max_retries=0)
    ask = {"model": "chat", "temperature": 0}
    plain = client.chat.completions.create(messages=MESSAGES, max_tokens=8, **ask)
    chunks = client.chat.completions.create(messages=MESSAGES, max_tokens=8, stream=True, **ask)
    assert "Paris" in plain.choices[0].message.content
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)
    assert "Paris" in client.responses.create(input=QUESTION, max_output_tokens=8, **ask).output_text
    events = client.responses.create(input=QUESTION, max_output_tokens=8, stream=True, **ask)
    assert "Paris" in "".join(event.delta for event in events if event.type == "response.output_text.delta")


def test_the_anthropic_sdk_gets_paris_over_messages(base_url):
    client = anthropic.Anthropic(base_url=base_url, api_key="none", max_retries=0)
    ask = {"model": "smol", "messages": MESSAGES}
    greedy = {"max_tokens": 8, "extra_body": {"temperature": 0}}
    assert "Paris" in client.messages.create(**ask, **greedy).content[0].text
    with client.messages.stream(**ask, **greedy) as stream:
        assert "Paris" in "".join(stream.text_stream)
    assert client.messages.count_tokens(**ask).input_tokens > 5
    with pytest.raises(anthropic.NotFoundError) as refusal:
        client.messages.create(model="chta", messages=MESSAGES, max_tokens=1)
    assert refusal.value.body["type"] == "error"
    assert "Did you mean 'chat'" in refusal.value.body["error"]["message"]


def test_llama_cpps_own_routes_work(daemon):
    def post(path, **body):
        return daemon.http.post(path, json={"model": "tiny", **body}).raise_for_status()

    tokens = post("/tokenize", content="Hello there").json()["tokens"]
    assert post("/detokenize", tokens=tokens).json()["content"] == "Hello there"
    assert QUESTION in post("/apply-template", messages=MESSAGES).json()["prompt"]
    three = {"prompt": "Hi", "n_predict": 3, "ignore_eos": True, "temperature": 0}
    assert post("/completion", **three).json()["tokens_predicted"] == 3
    assert post("/v1/completions", **three).json()["usage"]["completion_tokens"] == 3
    assert json.loads(post("/completion", stream=True, **three).text.split("data: ")[-1])["stop"] is True
    assert len(post("/v1/embeddings", model="embed", input="Hi").json()["data"][0]["embedding"]) == 64


@pytest.mark.parametrize("path", ["/infill", "/v1/rerank"])
def test_a_feature_that_the_model_lacks_gets_llama_cpps_own_answer(daemon, path):
    body = {"model": "tiny", "query": "a", "documents": ["b"], "input_prefix": "a", "input_suffix": "b"}
    reply = daemon.http.post(path, json=body)
    assert (reply.status_code, reply.json()["error"]["type"]) == (501, "not_supported_error")
    assert reply.headers["X-Llamasup-Target"] == "gpu/tiny"


def test_a_transcription_form_is_routed_by_its_model_field(daemon):
    reply = daemon.http.post("/v1/audio/transcriptions", data={"model": "tiny"}, files={"file": ("a.wav", b"RIFF")})
    assert reply.headers["X-Llamasup-Target"] == "gpu/tiny"


@pytest.mark.parametrize("stream", [False, True])
def test_llama_cpps_own_400_passes_unchanged(daemon, stream):
    reply = daemon.chat("chat", prompt="word " * 2500, stream=stream)
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "exceed_context_size_error")


def test_a_model_answers_to_its_name_alias_and_target(daemon):
    assert {served_by(daemon.chat(name, 1)) for name in ("chat", "smol", "gpu/chat", "gpu/smol")} == {"gpu/chat"}


def test_a_stream_is_marked_against_buffering(daemon):
    reply = daemon.chat("tiny", stream=True)
    assert reply.headers["X-Accel-Buffering"] == "no"
    assert reply.headers["X-Request-Id"].startswith("req_")


def test_the_model_list_gives_state_and_context_before_and_after_a_load(daemon):
    def seen():
        entry = openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="none").models.retrieve("gpu/split")
        return entry.state, entry.context_length

    assert seen() == ("unloaded", 2048)
    daemon.chat("split")
    assert seen() == ("loaded", 2048)
    assert error_of(daemon.http.get("/v1/models/nothing")) == (404, "model_not_found")


def test_a_servers_port_offers_only_its_own_models(daemon):
    assert [entry["id"] for entry in daemon.http.get(f"{daemon.cpu_url}/models").json()["data"]] == ["big"]
    assert served_by(daemon.chat("big", url=daemon.cpu_url)) == "cpu/big"
    for name in ("tiny", "gpu/tiny"):
        assert error_of(daemon.chat(name, url=daemon.cpu_url)) == (404, "model_not_found")


def test_a_servers_port_loads_and_unloads_like_a_router(daemon):
    def state():
        return daemon.http.get(f"{daemon.cpu_url}/models").json()["data"][0]["status"]["value"]

    assert daemon.http.post(f"{daemon.cpu_url}/models/load", json={"model": "big"}).json() == {"success": True}
    assert state() == "loaded"
    assert daemon.http.get(f"{daemon.cpu_url}/props?model=big").json()["total_slots"] == 4
    assert daemon.http.post(f"{daemon.cpu_url}/models/unload", json={"model": "big"}).json() == {"success": True}
    assert daemon.http.get(f"{daemon.cpu_url}/props?model=big&autoload=true").status_code == 200
    assert state() == "unloaded"


def test_a_servers_port_has_the_chat_page_and_health(daemon):
    assert "<html" in daemon.http.get(f"{daemon.gpu_url}/").text
    assert daemon.http.get(f"{daemon.gpu_url}/props").json()["role"] == "router"
    assert daemon.http.get(f"{daemon.gpu_url}/health").json() == {"status": "ok"}


@pytest.mark.parametrize(
    "route",
    ["POST /models", "DELETE /models", "GET /tools", "POST /slots/0?action=save", "POST /props", "GET /admin/status"],
)
def test_other_paths_do_not_reach_a_router_or_a_child(daemon, route):
    method, path = route.split()
    reply = daemon.http.request(method, daemon.gpu_url + path, json={"model": "tiny", "filename": "x"})
    assert error_of(reply) in ((404, "not_found"), (405, "method_not_allowed"))


def test_a_child_refuses_whoever_lacks_our_private_key(daemon):
    daemon.chat("tiny")
    command = next(child for child in daemon.children() if child.pid == daemon.pid("gpu/tiny")).cmdline()
    child_url = f"http://127.0.0.1:{command[command.index('--port') + 1]}"
    assert daemon.http.post(child_url + CHAT_PATH, json=chat_body("tiny")).status_code == 401


def test_load_unload_and_status_commands(daemon):
    assert daemon.cli_json("load", "big") == {"loaded": "cpu/big"}
    assert any(line.split()[:2] == ["cpu/big", "loaded"] for line in daemon.cli("status").stdout.splitlines())
    assert daemon.cli_json("unload", "cpu") == {"unloaded": ["cpu/big"]}
    wrong = daemon.cli("load", "bgi")
    assert (wrong.returncode, wrong.stderr) == (1, "llamasup: There is no model or pool 'bgi'. Did you mean 'big'?\n")
    assert daemon.cli("load").returncode == 2


def test_the_demos_random_model_never_samples_half_a_character(daemon):
    answers = [text_of(daemon.chat("tiny", 200, temperature=1, seed=seed)) for seed in range(10)]
    assert len(set(answers)) == 10
    assert "".join(answers).isascii()
