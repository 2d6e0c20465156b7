"""Makes the JSON Schema of the YAML file. It describes the values as people write them, not as they are parsed."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from llamasup.config.schema import Config


class _AsWritten(GenerateJsonSchema):
    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        """Allows a setting to be null, and omits a default that could not be written in the file as it is.

        For example, a duration's default is stored as 60, but the file must say `60s`.
        """
        described = super().default_schema(schema)
        default = described.pop("default", None)
        is_as_written = isinstance(default, str) or described.get("type") in ("boolean", "integer", "number")
        choices = described.get("anyOf", [described])
        blank = [] if {"type": "null"} in choices else [{"type": "null"}]
        return {"anyOf": [*choices, *blank], **({"default": default} if is_as_written else {})}

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        """Allows numbers and booleans in a mapping of strings, since llamasup reads `OMP_NUM_THREADS: 8` as text."""
        described = super().dict_schema(schema)
        if described.get("additionalProperties") == {"type": "string"}:
            described["additionalProperties"] = {"type": ["string", "number", "boolean"]}
        return described

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def config_schema() -> JsonSchemaValue:
    schema = Config.model_json_schema(schema_generator=_AsWritten)
    return {"$schema": _AsWritten.schema_dialect, **schema, "title": "llamasup.yaml"}
