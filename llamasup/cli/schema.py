"""Defines the `llamasup schema` command."""

from llamasup.cli.options import AsJson
from llamasup.cli.output import print_json


def schema(as_json: AsJson = True) -> None:
    """Print the JSON Schema of the YAML file, for an editor."""
    from llamasup.setup.json_schema import config_schema

    print_json(config_schema())
