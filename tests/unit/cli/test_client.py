"""How a command finds the daemon while the default config is broken."""

import pytest

from llamasup.cli.client import Client
from llamasup.config import locations
from llamasup.errors import ConfigError
from llamasup.system.contact import Contact, published


def test_only_the_systems_broken_config_leads_to_the_systems_daemon(tmp_path, monkeypatch):
    systems_config = tmp_path / "system.yaml"
    users_config = tmp_path / "user.yaml"
    for file in (systems_config, users_config):
        file.write_text("servers: [")
    monkeypatch.setattr(locations, "SYSTEM_CONFIG", systems_config)
    monkeypatch.setattr(locations, "SYSTEM_STATE", tmp_path / "state")

    with published(Contact("http://127.0.0.1:9", "sk-own"), tmp_path / "state"):
        monkeypatch.setenv("LLAMASUP_CONFIG", str(systems_config))
        client = Client(None, None)
        assert (client.url, client.http.headers["Authorization"]) == ("http://127.0.0.1:9", "Bearer sk-own")

        monkeypatch.setenv("LLAMASUP_CONFIG", str(users_config))
        with pytest.raises(ConfigError, match="not valid YAML"):
            Client(None, None)
