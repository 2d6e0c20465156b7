"""What a bare llama-server reuses after a restore: `bench/run warm_return` prints the table in the docs."""

import os
import random
import subprocess
import tempfile
from contextlib import contextmanager, suppress

import httpx

from llamasup.policy.warm import REWIND_TOKENS
from tests.rig.parts import NO_GPU, TINY, VOCABULARY, fetch_all, llama_server
from tests.rig.ports import free_port
from tests.rig.small_models import hybrid_model, sliding_model
from tests.rig.waiting import eventually

PROMPT, MORE = (random.Random(count).choices(range(100, VOCABULARY), k=count) for count in (1500, 20))
ANSWER_TOKENS = 900


@contextmanager
def fresh_server(arguments, folder):
    port = free_port()
    command = [llama_server(), "-t", "1", "-c", "8192", "--port", str(port), "--slot-save-path", folder, *arguments]
    with (
        subprocess.Popen(command, env=os.environ | NO_GPU, stderr=subprocess.DEVNULL) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
    ):
        try:
            eventually(lambda: is_ready(http))
            yield http
        finally:
            process.kill()


def is_ready(http):
    with suppress(httpx.TransportError):
        return http.get("/health").is_success
    return False


def complete(http, prompt, tokens=1):
    request = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "ignore_eos": True, "return_tokens": True}
    return http.post("/completion", json=request).raise_for_status().json()


def complete_and_save(http, file, prompt, tokens=1):
    answer = complete(http, prompt, tokens)
    http.post(f"/slots/{answer['id_slot']}?action=save", json={"filename": file}).raise_for_status()
    return answer


def row(arguments, folder):
    with fresh_server(arguments, folder) as http:
        answer = complete_and_save(http, "end", PROMPT, ANSWER_TOKENS)["tokens"]
        rewind = complete_and_save(http, "rewound", PROMPT[:-REWIND_TOKENS])["timings"]["prompt_n"]
    cases = [("end", PROMPT + answer), ("end", PROMPT + answer[:-100]), ("end", PROMPT), ("rewound", PROMPT)]
    for file, prompt in cases:
        with fresh_server(arguments, folder) as http:
            http.post("/slots/0?action=restore", json={"filename": file}).raise_for_status()
            yield complete(http, prompt + MORE)["timings"]["cache_n"]
    yield rewind


if __name__ == "__main__":
    fetch_all()
    kinds = {
        "full": ["-m", TINY],
        "sliding": ["-m", sliding_model()],
        "sliding, swa-full": ["-m", sliding_model(), "--swa-full"],
        "hybrid": ["-m", hybrid_model()],
    }
    print("cache | answer kept | its end changed | answer dropped | rewound, answer dropped | cost of the rewind")
    with tempfile.TemporaryDirectory() as folder:
        for kind, arguments in kinds.items():
            print(kind, *row(arguments, folder), sep=" | ")
