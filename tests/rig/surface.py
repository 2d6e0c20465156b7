"""Lists what users and their programs can depend on. It runs on a release and on today's package alike."""

import ast
import importlib
import inspect
import json
import pkgutil
import sys
from enum import Enum
from pathlib import Path

import typer
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel

from llamasup.cli import app
from llamasup.config.schema import Config
from llamasup.errors import Code, Refusal
from tests.rig.batches import requests, submit
from tests.rig.daemon import cpu, gpu, presets, served_by
from tests.rig.fleet import state_of, two_hosts
from tests.rig.ports import free_port
from tests.rig.upstream import refuse
from tests.rig.waiting import eventually

RELEASED = Path(__file__).parents[1] / "daemon/released"
LIBRARY = ("config", "errors", "llama", "policy", "system")
ROUTE_SPY = Path(__file__).with_name("route_spy.py")


def recorded(name):
    return json.loads((RELEASED / f"{name}.json").read_text())


def commands(command=None, name="llamasup"):
    """Yields each command, each spelling of its flags, and each of its arguments with its place."""
    command = command or typer.main.get_command(app)
    yield name
    arguments = [param for param in command.params if param.param_type_name == "argument"]
    for place, argument in enumerate(arguments, 1):
        yield f"{name}: argument {place} is {argument.name}"
        if not argument.required:
            yield f"{name}: argument {place} may be left out"
    for option in command.params:
        if option not in arguments:
            value = "" if option.is_flag else " VALUE"
            yield from (f"{name} {flag}{value}" for flag in (*option.opts, *option.secondary_opts))
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, f"{name} {word}")


def settings():
    """Returns the path of each setting, with `*` for a name of the user's and `[]` for an item of a list."""
    schema = Config.model_json_schema()

    def paths(node, path):
        if "$ref" in node:
            node = schema["$defs"][node["$ref"].rpartition("/")[2]]
        for key, child in node.get("properties", {}).items():
            yield f"{path}.{key}"
            yield from paths(child, f"{path}.{key}")
        for child in (*node.get("anyOf", ()), *node.get("oneOf", ()), *node.get("allOf", ())):
            yield from paths(child, path)
        for child in (node.get("additionalProperties"), *node.get("patternProperties", {}).values()):
            if isinstance(child, dict):
                yield from paths(child, f"{path}.*")
        if isinstance(node.get("items"), dict):
            yield from paths(node["items"], f"{path}[]")

    return {path.removeprefix(".") for path in paths(schema, "")}


def error_codes():
    return {f"{code} {Refusal(code, '').status}" for code in Code}


def of_the_package():
    return {"commands": sorted(commands()), "settings": sorted(settings()), "error codes": sorted(error_codes())}


def library_names():
    """Yields, as `module:name`, each public name that a module of the library defines."""
    for module in pkgutil.walk_packages(importlib.import_module("llamasup").__path__, "llamasup."):
        if module.name.split(".")[1] in LIBRARY and "._" not in module.name:
            source = Path(importlib.import_module(module.name).__file__).read_text()
            yield from (f"{module.name}:{name}" for name in _defined_in(ast.parse(source)))


def names_imported_in(folder):
    """Yields, as `module:name`, all that the files in a folder import from the package."""
    for file in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "llamasup":
                yield from (f"{node.module}:{alias.name}" for alias in node.names)


def with_members(name):
    """Yields the name and, for a class, those of its public methods, properties and constants."""
    yield name
    thing = find(name)
    if inspect.isclass(thing):
        ours = [base for base in thing.__mro__ if base.__module__.startswith("llamasup")]
        members = {member for base in ours for member in vars(base)} | set(getattr(thing, "__members__", ()))
        yield from (f"{name}.{member}" for member in members if not member.startswith(("_", "model_config")))


def find(name):
    """Returns what `module:name.member` names, or raises ImportError or AttributeError."""
    module, _, path = name.partition(":")
    first, *members = path.split(".")
    thing = getattr(__import__(module, fromlist=[first]), first)
    for member in members:
        thing = getattr(thing, member)
    return thing


def signature_of(name):
    """Returns the parameters as Python writes them, with `=...` for any default, or None if it is not called."""
    thing = find(name)
    # The fields of a config section are compared as settings, and the members of an enum as names.
    is_called = inspect.isroutine(thing) or (inspect.isclass(thing) and not issubclass(thing, Enum | BaseModel))
    if not is_called or not thing.__module__.startswith("llamasup"):
        return None
    try:
        parameters = inspect.signature(thing).parameters.values()
    except ValueError:  # an exception that keeps the built-in constructor
        return None
    bare = [each.replace(annotation=each.empty) for each in parameters]
    bare = [each if each.default is each.empty else each.replace(default=...) for each in bare]
    return str(inspect.Signature(bare)).replace("Ellipsis", "...")


def takes_every_call_of(old, new):
    """Whether the `new` signature has only gained parameters with defaults. Private ones may move."""
    if old is None or old == new:
        return True
    if new is None:
        return False
    before = {name: each for name, each in _parse_signature(old).items() if not name.startswith("_")}
    after = _parse_signature(new)
    places = [each.name for each in before.values() if each.kind is not each.KEYWORD_ONLY]
    new_places = [each.name for each in after.values() if each.kind is not each.KEYWORD_ONLY]
    return (
        before.keys() <= after.keys() and new_places[: len(places)] == places and _required(after) <= _required(before)
    )


def _parse_signature(text):
    return inspect.signature(eval(f"lambda {text[1:-1]}: None")).parameters


def _required(parameters):
    named = [each for each in parameters.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return {each.name for each in named if each.default is each.empty}


def _defined_in(module):
    names = []
    for node in module.body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.AnnAssign):
            names.append(node.target.id)
        elif isinstance(node, ast.Assign):
            names += [each.id for target in node.targets for each in ast.walk(target) if isinstance(each, ast.Name)]
    return [name for name in names if not name.startswith("_") and name != "log"]


def field_paths(value, path=""):
    """Yields the path of each field in some JSON, with `[]` for the items of a list."""
    if isinstance(value, dict):
        for key, child in value.items():
            yield f"{path}.{key}"
            yield from field_paths(child, f"{path}.{key}")
    elif isinstance(value, list):
        for child in value:
            yield from field_paths(child, f"{path}[]")


def metrics_in(text):
    """Yields each metric with its type, and each of its samples with each label."""
    for family in text_string_to_metric_families(text):
        if family.name.startswith("llamasup_"):
            yield f"{family.name} is a {family.type}"
            yield from (f"{sample.name}{{{label}}}" for sample in family.samples for label in sample.labels)


def of_a_daemon(make_daemon, upstream, folder):
    """Returns the routes, metrics and JSON fields of a host that has something of every kind to report."""
    routes_file = folder / "routes.jsonl"
    beast = _busy_host(make_daemon, upstream, wrapper=[sys.executable, "-P", ROUTE_SPY, routes_file])
    answers = _answers_of(beast)
    found = {f"fields of {name}": set(field_paths(answer)) for name, answer in answers.items()}
    found["metrics"] = set(metrics_in(beast.http.get("/metrics").raise_for_status().text))
    for routes in map(json.loads, routes_file.read_text().splitlines()):
        found["routes of the main port" if "GET /admin/status" in routes else "routes of a server's port"] = routes
    return {name: sorted(set(entries)) for name, entries in sorted(found.items())}


def _busy_host(make_daemon, upstream, wrapper):
    """Starts beast, with a peer, a url server that works, and one whose breaker is open."""
    paced = {"keys_env": "KEYS", "per_key": {"parallel": 2, "interval": "10ms"}}
    servers = {
        "mi25": gpu(presets("other", coder={"parallel": 1}, lost={"hf": "org/lost"}), host="beast", port=free_port()),
        "rx": cpu(presets("small"), host="athena"),
        "up": upstream().server(**paced),
        "broken": upstream(refuse(500)).server(backoff=["1h", "1h"]),
    }
    pools = {"mixed": {"use": ["broken/m", "up/m", "mi25/coder", "rx/small"]}}
    env = {"KEYS": "k1,k2"}
    each = ({"wrapper": wrapper, "env": env}, {"env": env})
    beast, athena = two_hosts(make_daemon, each=each, servers=servers, pools=pools)
    athena.start()
    beast.start()
    eventually(lambda: state_of("athena", beast) == "up")
    return beast


def _answers_of(daemon):
    def get(path, **query):
        return daemon.http.get(path, params=query).raise_for_status().json()

    def explain(reply):
        served_by(reply)
        return get("/admin/explain", name=reply.headers["X-Request-Id"])

    names = ["mixed", "mixed", "mixed", "rx/small", "coder"]
    answers = {"explain of a request": [explain(daemon.chat(name, stream=True)) for name in names]}
    answers["a batch"] = submit(daemon, requests(2)).wait()
    answers["POST /admin/probe"] = daemon.admin("probe", name="coder", agreed={"mi25/coder": []}).json()
    daemon.admin("pause", duration="1h").raise_for_status()
    submit(daemon, requests(2, "coder"))
    with daemon.stream("coder"), daemon.unread_chat("coder"):
        eventually(lambda: daemon.status()["queue"])
        for path in ("/admin/status", "/admin/heartbeat", "/admin/probe", "/v1/models"):
            answers[f"GET {path}"] = get(path)
        answers["explain of a pool"] = get("/admin/explain", name="mixed")
        answers["explain of a model"] = [get("/admin/explain", name=name) for name in ("coder", "up/m")]
    answers["check --json"] = daemon.cli_json("check")
    return answers
