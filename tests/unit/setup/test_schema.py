import json

import pytest
import yaml
from jsonschema import Draft202012Validator

from llamasup.config.loader import read_config
from llamasup.errors import ConfigError
from llamasup.setup.layout import SHIPPED_PRESETS
from tests.rig.daemon import run_cli


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(run_cli("schema").stdout)
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


@pytest.mark.parametrize("name", ["fleet.yaml", "single.yaml"])
def test_the_shipped_files_pass(validator, name):
    assert [*validator.iter_errors(yaml.safe_load((SHIPPED_PRESETS / name).read_text()))] == []


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ("servers:", True),
        ("servers: {a: {device: cpu, presets: a.ini, env: {OMP_NUM_THREADS: 8}}}", True),
        ("lissten: 2000", False),
        ("pause: {linger: 60}", False),
        ("servers: {a: {device: tpu, presets: a.ini}}", False),
        ("servers: {a: {url: 'http://a', presets: a.ini}}", False),
    ],
)
def test_it_judges_as_the_daemon_does(validator, tmp_path, text, is_valid):
    (file := tmp_path / "llamasup.yaml").write_text(text)
    assert validator.is_valid(yaml.safe_load(text)) == is_readable(file) == is_valid


def is_readable(file):
    try:
        return bool(read_config(file))
    except ConfigError:
        return False
