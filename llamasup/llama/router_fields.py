"""What a bare router would say of one of this host's models, found without loading or waking it."""

from typing import Any

from llamasup.llama.catalog import Model
from llamasup.llama.child import Child
from llamasup.supervisor._controller import Controller

Json = dict[str, Any]

# Not its `status`, which holds the child's command line and port.
_FROM_THE_ROUTER = ("tags", "architecture", "sidecars")
_FROM_THE_CHILD = ("architecture", "meta")


def listed_fields(controller: Controller, model: Model) -> Json:
    """Returns the model's fields in a model list. `meta` has only the context until the model has been loaded once."""
    router = controller.routers.current
    entry = router.entries.get(model.name, {}) if router else {}
    seen = controller.last_listed.get(model.fingerprint, {})
    fields: Json = {"tags": [], "source": "preset", "can_remove": False}
    if context_length := controller.context_length(model):
        fields["meta"] = {"n_ctx": context_length, "n_ctx_train": model.header.context_length}
    fields |= {name: entry[name] for name in _FROM_THE_ROUTER if name in entry}
    return fields | {name: seen[name] for name in _FROM_THE_CHILD if name in seen}


def answering_child(controller: Controller, model: Model) -> Child | None:
    """Returns the model's process if it is loaded, and not frozen."""
    child = controller.children.get(model.name)
    return child if child and child.is_well and not child.frozen.is_running else None


async def props_of(controller: Controller, model: Model) -> Json:
    """Returns the model's /props as they are now, or were when it last ran, or else as far as its preset tells."""
    child = answering_child(controller, model)
    if child and (props := await child.get("/props")):
        return dict(props)
    return dict(controller.last_props.get(model.fingerprint) or _implied_props(controller, model))


def _implied_props(controller: Controller, model: Model) -> Json:
    router = controller.routers.current
    inputs = listed_fields(controller, model).get("architecture", {}).get("input_modalities", [])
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
