"""/metrics, and the documents that promise what is in it."""

import re
from pathlib import Path

import pytest
import yaml

from tests.rig.batches import requests, submit
from tests.rig.daemon import gpu, presets
from tests.rig.reports import Scraped
from tests.rig.upstream import refuse

DOCS = Path(__file__).parents[3] / "docs"


def test_requests_tokens_swaps_and_memory_are_counted(start):
    servers = {"gpu": gpu(presets("b", a={"alias": "first"}))}
    daemon = start(servers=servers, pools={"p": {"use": ["gpu/first"]}})
    usages = [daemon.chat(name, 5).json()["usage"] for name in ("b", "p", "a")]
    daemon.chat("a", 3, stream=True)
    metric = Scraped(daemon)
    assert (metric("requests_total", target="gpu/a", outcome="ok"), metric("requests_total", pool="p")) == (3, 1)
    assert metric("output_tokens_total") == 18
    assert metric("input_tokens_total") == 4 * usages[0]["prompt_tokens"]
    assert 0 < metric("cached_tokens_total") < metric("input_tokens_total")
    assert metric("queue_seconds_count") == metric("request_seconds_bucket", le="+Inf") == 4
    assert metric("first_token_seconds_count") == 1
    assert 0 < metric("queue_seconds_sum") < metric("request_seconds_sum")
    assert (metric("model_loads_total"), metric("model_failures_total")) == (2, 0)
    assert (metric("model_loaded", target="gpu/a"), metric("model_loaded", target="gpu/b")) == (1, 0)
    assert metric("swap_seconds_total") > 0
    assert 0 < metric("model_memory_bytes") == metric("memory_models_bytes") < metric("memory_total_bytes")
    assert (metric("paused", by="session"), metric("paused", by="hand")) == (1, 0)


def test_breakers_cost_batches_and_a_refused_reload(start, upstream):
    servers = {"bad": upstream(refuse(500)).server(), "paid": upstream().server(price={"input": 2, "output": 10})}
    daemon = start(servers=servers, pools={"p": {"use": ["bad/m", "paid/m"]}})
    assert Scraped(daemon)("failovers_total", pool="p") == 0
    for _ in range(5):
        daemon.chat("p").raise_for_status()
    daemon.admin("pause")
    submit(daemon, requests(7, "p")).wait_for_reason("paused_by_hand")
    daemon.configure(nonsense=1)
    daemon.admin("reload")
    metric = Scraped(daemon)
    assert metric("cost_total", target="paid/m") == pytest.approx(5 * (3 * 2 + 1 * 10) / 1e6)
    assert (metric("failovers_total"), metric("failed_attempts_total", target="bad/m")) == (3, 3)
    assert (metric("breaker_open", target="bad/m"), metric("breaker_open", target="paid/m")) == (1, 0)
    assert (metric("pool_targets", state="suspect"), metric("pool_targets", state="ready")) == (1, 1)
    assert (metric("batches", state="paused"), metric("batch_lines_left"), metric("paused", by="hand")) == (1, 7, 1)
    assert metric("reload_refused") == 1


def test_clients_cannot_multiply_labels(start, upstream):
    servers = {"up": upstream().server(), "bad": upstream(refuse(500)).server(), "gpu": gpu(presets("a"))}
    daemon = start(servers=servers, pool_header="x-pool")

    def series_after(numbers):
        for number in numbers:
            for name in ("up/made-up", "bad/made-up", "gpu/made-up", "made-up"):
                daemon.chat(f"{name}{number}")
            daemon.chat("a", headers={"x-pool": f"made-up{number}"})
            daemon.chat("a", headers={"X-Llamasup-Forward-To": f"gpu/made-up{number}"})
        return {(sample.name, *sample.labels.items()) for sample in Scraped(daemon).samples}

    assert series_after([0]) == series_after(range(1, 20))
    metric = Scraped(daemon)
    assert (metric("requests_total", target="up/*"), "made-up" in metric.text) == (20, False)


def test_the_manual_and_the_alerts_name_the_metrics_that_exist(start):
    metric = Scraped(start())
    manual = (DOCS / "monitoring.md").read_text()
    names = {
        name for name in re.findall(r"^# TYPE (\S+)", metric.text, re.MULTILINE) if not name.startswith("process_")
    }
    table = manual.partition("| `llamasup_…` |")[2].partition("\n\n")[0]
    listed = {name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", row.split("|")[1])}
    assert {f"llamasup_{name}" for name in listed} == names
    rules = [rule for group in yaml.safe_load((DOCS / "alerts.yml").read_text())["groups"] for rule in group["rules"]]
    used = {name.removesuffix("_bucket") for rule in rules for name in re.findall(r"llamasup_\w+", rule["expr"])}
    assert used
    assert used <= names
