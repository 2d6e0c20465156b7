"""The most that a url server's limits allow, as explain words it."""

import pytest

from llamasup.config.schema import UrlServer
from llamasup.policy.pacer import Key, Pacer
from llamasup.reports.findings import show_rate


@pytest.mark.parametrize(
    ("latency", "rate", "limit", "cause"),
    [
        (70, "12 a minute", "per_key.parallel", "latency: 14 keys x 1 in flight / 70s a call"),
        (2, "140 a minute", "per_key.interval", "pacing: 14 keys, each starting one call every 6s"),
    ],
)
def test_the_ceiling_of_fourteen_keys_names_the_limit_that_binds(latency, rate, limit, cause):
    server = UrlServer(url="http://127.0.0.1/v1", per_key={"parallel": 1, "interval": "6s"})
    ceiling = Pacer(server, [Key(number) for number in range(14)]).ceiling(latency)
    assert (show_rate(ceiling.per_minute), ceiling.limit, ceiling.cause) == (rate, limit, cause)
