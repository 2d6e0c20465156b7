"""Builds the fields that llama.cpp's router would report for a model, without loading or waking the model."""

from dataclasses import dataclass

from llamasup.llama.catalog import Model
from llamasup.llama.child import context_in
from llamasup.llama.router import Router
from llamasup.protocol.json import Json

# The router's `status` field is left out, since it holds the child's command line and port.
_FROM_THE_ROUTER = ("tags", "architecture", "sidecars")
_FROM_THE_CHILD = ("architecture", "meta")


@dataclass(frozen=True)
class LastSeen:
    """Holds a child's /props and its /v1/models entry from the model's last run. Both are empty if it has never run."""

    props: Json
    listed: Json


def context_length_of(model: Model, seen: LastSeen) -> int | None:
    return context_in(seen.props) or model.context_length


def listed_fields(model: Model, seen: LastSeen, router: Router | None) -> Json:
    """Returns the llama.cpp fields for the model's entry in a model list.

    Until the model has been loaded once, the field `meta` holds only its context lengths.
    """
    entry = router.entries.get(model.name, {}) if router else {}
    fields: Json = {"tags": [], "source": "preset", "can_remove": False}
    context_length = context_length_of(model, seen)
    if context_length:
        fields["meta"] = {"n_ctx": context_length, "n_ctx_train": model.context.trained_tokens}
    fields |= {name: entry[name] for name in _FROM_THE_ROUTER if name in entry}
    return fields | {name: seen.listed[name] for name in _FROM_THE_CHILD if name in seen.listed}


def props_of(model: Model, seen: LastSeen, router: Router | None) -> Json:
    """Returns the model's /props from its last run. If it has never run, they are built from its preset."""
    if seen.props:
        return seen.props
    inputs = listed_fields(model, seen, router).get("architecture", {}).get("input_modalities", [])
    return {
        "default_generation_settings": {"params": {}, "n_ctx": model.context_length or 0},
        "total_slots": model.context.slots,
        "model_path": model.options.get("model", ""),
        "modalities": {"vision": "image" in inputs, "video": "video" in inputs, "audio": "audio" in inputs},
        "endpoint_slots": True,
        "endpoint_props": False,
        "endpoint_metrics": True,
        "build_info": router.props.get("build_info", "") if router else "",
        "is_sleeping": False,
    }
