"""Two real daemons that share one config, as beast and athena do."""

from tests.rig.daemon import cpu, gpu, presets
from tests.rig.network import ADDRESSES
from tests.rig.ports import free_port
from tests.rig.waiting import eventually

KEY = "shared-key"
POOLS = {
    "coder": {"use": ["mi25/coder", "spare/coder32"]},
    "complete": {"use": ["rx/small"], "default_for": ["/completion", "/infill"]},
    "overnight": {"use": ["xeon/big"]},
}


def two_hosts(make_daemon, *, coder=None, addresses=("127.0.0.1", "127.0.0.1"), each=({}, {}), **changes):
    """beast and athena, not yet started. `coder` holds options for beast's model of that name."""
    names = ("beast", "athena")
    ports = (free_port(), free_port())
    config = {
        "hosts": {name: f"http://{at}:{port}" for name, at, port in zip(names, addresses, ports, strict=True)},
        "failover": {"recover_after": "2s"},
        "pause": {"linger": "0s"},
        "servers": {
            "mi25": gpu(presets("other", coder=coder or {}), host="beast"),
            "xeon": cpu(presets("big"), host="beast"),
            "rx": gpu(presets("small"), host="athena"),
            "spare": cpu(presets("coder32"), host="athena", standby_for="beast", idle_unload="2s"),
        },
        "pools": dict(POOLS),
    } | changes
    return [
        make_daemon(host=name, port=port, key=KEY, **config, **own)
        for name, port, own in zip(names, ports, each, strict=True)
    ]


def started_hosts(make_daemon, **changes):
    """beast and athena, running. beast starts first and finds athena down, so this waits for its next heartbeat."""
    beast, athena = (daemon.start() for daemon in two_hosts(make_daemon, **changes))
    eventually(lambda: state_of("athena", beast) != "down")
    return beast, athena


def started_on(lan, make_daemon):
    """beast and athena, each in its own network namespace."""
    daemons = two_hosts(make_daemon, addresses=ADDRESSES, each=[{"wrapper": lan.wrapper(end)} for end in (0, 1)])
    for daemon in daemons:
        daemon.configure(listen=f"0.0.0.0:{daemon.port}")
        daemon.start()
    return daemons


def state_of(host, seen_from):
    return next(entry["state"] for entry in seen_from.status()["hosts"] if entry["name"] == host)
