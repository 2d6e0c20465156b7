"""Defines the settings, their types and their defaults. docs/configuration.md explains each."""

import re
import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    JsonValue,
    PlainValidator,
    StringConstraints,
    Tag,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from llamasup.config import locations
from llamasup.config.endpoints import CHAT, COMPLETIONS, RESPONSES
from llamasup.config.routes import CANONICAL_PATHS
from llamasup.config.target import Target
from llamasup.config.units import (
    GIB,
    MIB,
    Address,
    Hours,
    parse_address,
    parse_duration,
    parse_hours,
    parse_share,
    parse_size,
)
from llamasup.errors import did_you_mean

CONFIG_VERSION = 1
STANDBY_IDLE_UNLOAD = 10 * 60
COMMAND_IDLE_UNLOAD = 10 * 60
DEFAULT_VRAM_RESERVE = GIB
PORT_MARK = "{port}"
SMALLEST_HISTORY = MIB

_FIELDS_OF_THE_CLIENT = ("model", "messages", "prompt", "input", "stream", "extra_params")


def _path(value: object, info: ValidationInfo) -> Path:
    if not isinstance(value, str) or not value:
        raise ValueError("expected a path")
    return locations.beside((info.context or {}).get("folder", Path.cwd()), value)


def _program(value: str, info: ValidationInfo) -> str:
    """Resolves a program's path. A bare name stays as it is, to be looked up on PATH."""
    return str(_path(value, info)) if "/" in value else value


def _command(words: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
    """Resolves the program's path, and expands a leading `~/` in its arguments, since no shell runs the command."""
    program = words[0].strip()
    if not program or any("\0" in word for word in words):
        raise ValueError("expected a program, and then its arguments")
    return _program(program, info), *(_with_home(word, info) for word in words[1:])


def _with_home(text: str, info: ValidationInfo) -> str:
    """Expands a path that starts with `~/`, and returns any other text unchanged."""
    path = text.strip()
    return str(_path(path, info)) if path.startswith("~/") else text


def _as_written(value: object, validate: ValidatorFunctionWrapHandler) -> object:
    """Validates `value`, but returns it as it was, since validation strips the white space around each string in it."""
    validate(value)
    return value


def _listed_words(value: object) -> object:
    if not isinstance(value, list | tuple):
        raise ValueError('expected a list, such as [whisper-server, --port, "{port}"], since no shell reads it')
    if {"port": None} in value:
        raise ValueError('write "{port}" in quotes')
    return value


def _url_path(value: str) -> str:
    if not (value.startswith("/") and value.isascii() and value.isprintable()) or " " in value:
        raise ValueError("expected a path, such as /health")
    return value


def _model_name(value: str) -> str:
    if not value or not value.isprintable():
        raise ValueError("expected the name that clients ask for")
    return value


def _words(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


def _name(value: str) -> str:
    if not value.isascii() or not value.replace("-", "").replace("_", "").replace(".", "").isalnum():
        raise ValueError(f"'{value}' cannot be a name here; use letters, digits, '-', '_' and '.'")
    return value


def _url(value: str) -> str:
    parts = urlsplit(value)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or " " in value:
        raise ValueError("expected an address such as http://beast:2000")
    if parts.username or parts.query or parts.fragment:
        raise ValueError("a password or a query would show in logs; put keys in the variable that keys_env names")
    return value.rstrip("/")


def _url_or_more(value: object) -> object:
    return {"url": value} if isinstance(value, str) else value


def _mac(value: object) -> bytes:
    digits = re.sub("[:-]", "", str(value).strip())
    if not re.fullmatch("[0-9a-fA-F]{12}", digits):
        raise ValueError(f"'{value}' is not a MAC address; write it as aa:bb:cc:dd:ee:ff")
    return bytes.fromhex(digits)


def _history_size(value: object) -> int:
    size = parse_size(value)
    if 0 < size < SMALLEST_HISTORY:
        raise ValueError("expected at least 1MiB, or 0 to keep nothing on disk")
    return size


def _request_fields(fields: dict[str, JsonValue]) -> dict[str, JsonValue]:
    for name in _FIELDS_OF_THE_CLIENT:
        if name in fields:
            raise ValueError(f"a pool cannot set `{name}`; take it out")
    return fields


def _one_or_many(value: object) -> object:
    return [value] if isinstance(value, str | dict) else value


def _tier(value: object) -> object:
    """Turns a tier written as `a/b` or `[a/b, c/d]` into the form with weights, `{a/b: 1, c/d: 1}`."""
    names = [value] if isinstance(value, str) else value
    if isinstance(names, list) and all(isinstance(name, str) for name in names):
        return dict.fromkeys(names, 1)
    return value


def _seconds_or_auto(value: object) -> float | None:
    if str(value).strip().lower() == "auto":
        return None
    try:
        return parse_duration(value)
    except ValueError as error:
        raise ValueError(f"{error}; or write auto") from None


def _route(value: str) -> str:
    """Returns the main path of the endpoint that `value` names by any of its paths, or raises a ValueError."""
    path = "/" + value.strip("/")
    if path not in CANONICAL_PATHS:
        raise ValueError(f"'{value}' is not a route that takes a model.{did_you_mean(path, CANONICAL_PATHS)}")
    return CANONICAL_PATHS[path]


Seconds = Annotated[float, PlainValidator(parse_duration, json_schema_input_type=str)]
SecondsOrAuto = Annotated[float | None, PlainValidator(_seconds_or_auto, json_schema_input_type=str)]
Period = Annotated[float, Field(gt=0), BeforeValidator(parse_duration, json_schema_input_type=str)]
Bytes = Annotated[int, PlainValidator(parse_size, json_schema_input_type=str)]
Share = Annotated[float, PlainValidator(parse_share, json_schema_input_type=str)]
FilePath = Annotated[Path, PlainValidator(_path, json_schema_input_type=str)]
Listen = Annotated[Address, PlainValidator(parse_address, json_schema_input_type=str | int)]
Program = Annotated[str, AfterValidator(_program)]
# Sections strip the white space round every string. That suits names and paths, but would spoil text that is data.
Verbatim = Annotated[str, StringConstraints(strip_whitespace=False)]
VerbatimJson = Annotated[JsonValue, WrapValidator(_as_written)]
Words = Annotated[tuple[Verbatim, ...], BeforeValidator(_words, json_schema_input_type=str | list[str | float])]
Command = Annotated[
    tuple[Verbatim, ...],
    Field(min_length=1),
    BeforeValidator(_listed_words, json_schema_input_type=list[str | float | bool]),
    AfterValidator(_command),
]
Name = Annotated[str, AfterValidator(_name)]
Count = Annotated[int, Field(ge=1)]
Url = Annotated[str, AfterValidator(_url)]
Route = Annotated[str, AfterValidator(_route)]
Many = BeforeValidator(_one_or_many, json_schema_input_type=Any)
Weight = Annotated[float, Field(gt=0, allow_inf_nan=False)]
RequestFields = Annotated[dict[str, VerbatimJson], AfterValidator(_request_fields)]
Tier = Annotated[dict[str, Weight], Field(min_length=1), BeforeValidator(_tier, json_schema_input_type=Any)]


class Priority(StrEnum):
    INTERACTIVE = "interactive"
    BACKGROUND = "background"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True, defer_build=True)
    # These list settings allow everything by default. Written with no value, they are empty instead, so that commenting
    # out the last entry does not allow everything.
    _empty_if_blank: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _blank_means_default(cls, data: Any) -> Any:
        """Drops the settings that have no value, such as `servers:` with every entry commented out.

        Those in `_empty_if_blank` become empty lists instead.
        """
        if not isinstance(data, dict):
            return data
        names = cls.setting_names()
        given = {key: value for key, value in data.items() if value is not None or key not in names}
        return {key: () for key in cls._empty_if_blank if key in data} | given

    @classmethod
    def setting_names(cls) -> dict[str, str]:
        """Maps each setting's name in the YAML file to the name of its field in this class."""
        return {field.alias or name: name for name, field in cls.model_fields.items()}


class Limits(Section):
    body: Bytes = 100 * MIB
    queued_bytes: Bytes = GIB
    queue: Count = 2048
    json_depth: Annotated[int, Field(ge=1, le=500)] = 128
    client_timeout: Period = 60
    batch_store: Bytes = 10 * GIB


class Pause(Section):
    linger: Seconds = 60
    patience: Seconds = 30 * 60
    batch_hours: Annotated[Hours, PlainValidator(parse_hours, json_schema_input_type=str)] | None = None


class HistorySettings(Section):
    keep_for: Period = 30 * 24 * 3600
    disk: Annotated[int, PlainValidator(_history_size, json_schema_input_type=str)] = 256 * MIB


class ClientSettings(Section):
    """Holds the rights of a named key. Keys with the same name share them."""

    _empty_if_blank: ClassVar[tuple[str, ...]] = ("models",)

    models: Annotated[tuple[str, ...], Many] | None = None
    priority: Priority | None = None
    may_swap: bool = True
    admin: bool | None = None


class Wake(Section):
    mac: Annotated[bytes, PlainValidator(_mac, json_schema_input_type=str)]
    to: Listen = Address("255.255.255.255", 9)


class Host(Section):
    url: Url
    wake: Wake | None = None


class Failover(Section):
    heartbeat: Period = 1
    recover_after: Seconds = 30


class WarmReturn(Section):
    enabled: bool = True
    disk: Bytes = 20 * GIB
    daily_writes: Bytes = 256 * GIB
    keep_for: Period = 24 * 3600
    timeout: Period = 15
    min_tokens: Count = 512
    read_ahead: bool = True


class HostedServer(Section):
    """Holds the settings of any server that llamasup runs."""

    device: Literal["gpu", "cpu"]
    host: Name | None = None
    standby_for: Name | None = None
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    env: dict[str, Verbatim] = {}
    priority: Priority | None = None
    require_gpu: bool = True
    vram_reserve: Bytes | None = None
    vram_wait: Seconds = 5
    max_wait: SecondsOrAuto = None
    keep_loaded: Annotated[tuple[str, ...], Many] = ()
    idle_load: str | None = None
    idle_unload: Period | None = None
    load_timeout: Period = 30 * 60
    stall_timeout: Period = 120

    @property
    def reserve_bytes(self) -> int:
        """Returns how many bytes of memory must stay free on each of this server's devices."""
        if self.vram_reserve is not None:
            return self.vram_reserve
        return DEFAULT_VRAM_RESERVE if self.device == "gpu" else 0

    @property
    def default_priority(self) -> Priority:
        if self.priority:
            return self.priority
        is_background = self.device == "cpu" and not self.standby_for
        return Priority.BACKGROUND if is_background else Priority.INTERACTIVE

    @property
    def unload_after(self) -> float | None:
        """Returns the idle seconds after which a model is unloaded, or None if it stays loaded."""
        if self.idle_unload:
            return self.idle_unload
        return STANDBY_IDLE_UNLOAD if self.standby_for else None


class OwnedServer(HostedServer):
    """Holds the settings of a llama.cpp router that llamasup runs."""

    engine: ClassVar[str] = "llama.cpp"

    presets: FilePath
    llama_server: Program | None = None
    args: Words = ()
    hf_cache: FilePath | None = None
    default_model: str | None = None
    models_max: Count = 1
    max_spill: Share = 0.1


class CommandServer(HostedServer):
    """Holds the settings of any other program that serves one model over HTTP."""

    engine: ClassVar[str] = "command"
    models_max: ClassVar[int] = 1
    max_spill: ClassVar[float] = 0

    command: Command
    env: dict[str, Annotated[Verbatim, AfterValidator(_with_home)]] = {}
    model: Annotated[str, AfterValidator(_model_name)]
    memory: Bytes | None = None
    routes: Annotated[tuple[Route, ...], Field(min_length=1), Many] = (CHAT.path, COMPLETIONS.path, RESPONSES.path)
    health: Annotated[str, AfterValidator(_url_path)] = "/health"
    stop_command: Command | None = None
    parallel: Count = 4
    context: Count | None = None

    @property
    def unload_after(self) -> float | None:
        return self.idle_unload or COMMAND_IDLE_UNLOAD


RunServer = OwnedServer | CommandServer


class PerKey(Section):
    parallel: Count | None = None
    interval: Seconds = 0


class Price(Section):
    """Holds the price of a million tokens, in any one currency."""

    input: Annotated[float, Field(ge=0)] = 0
    output: Annotated[float, Field(ge=0)] = 0


class UrlServer(Section):
    """Holds the settings of an OpenAI-compatible server that someone else runs."""

    url: Url
    keys_env: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")] | None = None
    private: bool = False
    ca_file: FilePath | None = None
    proxy: Url | None = None
    parallel: Count | None = None
    per_key: PerKey = Field(default_factory=PerKey)
    first_token: Period | None = None
    timeout: Period = 10 * 60
    backoff: tuple[Period, Period] = (15, 120)
    priority: Priority | None = None
    price: Price | None = None

    @property
    def default_priority(self) -> Priority:
        return self.priority or Priority.INTERACTIVE


def _kind_of_server(value: object) -> str:
    keys = value if isinstance(value, dict) else {}
    if isinstance(value, UrlServer) or "url" in keys:
        return "[url]"
    return "[command]" if isinstance(value, CommandServer) or "command" in keys else "[owned]"


Server = Annotated[
    Annotated[OwnedServer, Tag("[owned]")]
    | Annotated[CommandServer, Tag("[command]")]
    | Annotated[UrlServer, Tag("[url]")],
    Discriminator(_kind_of_server),
]


class When(Section):
    """Holds the conditions of a redirect. A request must meet all that are set."""

    prompt_over: Count | None = None
    has: Annotated[tuple[Literal["tools", "images"], ...], Many] = ()
    path: Annotated[tuple[Route, ...], Many] = ()


class Redirect(Section):
    when: When
    pool: str


class Pool(Section):
    use: Annotated[tuple[Tier, ...], Field(min_length=1), Many]
    priority: Priority | None = None
    linger: Seconds | None = None
    default_for: Annotated[tuple[Route, ...], Many] = ()
    allow_cloud: bool = False
    spill_after: Seconds | None = None
    prefer: Literal["loaded"] | None = None
    redirect: Annotated[tuple[Redirect, ...], Many] = ()
    set: RequestFields = {}
    defaults: RequestFields = {}

    @property
    def targets(self) -> list[str]:
        return [target for tier in self.use for target in tier]


class Config(Section):
    version: Annotated[int, Field(ge=1, le=CONFIG_VERSION)] = CONFIG_VERSION
    listen: Listen = Address("127.0.0.1", 2000)
    api_keys_file: FilePath | None = None
    admin_keys_file: FilePath | None = None
    allow_anonymous: bool = False
    allow_origins: Annotated[tuple[str, ...], Many] = ()
    allow_hosts: Annotated[tuple[str, ...], Many] = ()
    llama_server: Program = "llama-server"
    hub_cache: FilePath = Field(default_factory=locations.default_hub_cache)
    state_dir: FilePath = Field(default_factory=locations.default_state_dir)
    keep_alive: Period = 30
    drain_timeout: Seconds = 30
    continue_streams: bool = True
    limits: Limits = Field(default_factory=Limits)
    pause: Pause = Field(default_factory=Pause)
    failover: Failover = Field(default_factory=Failover)
    warm_return: WarmReturn = Field(default_factory=WarmReturn)
    pool_header: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")] | None = None
    history: HistorySettings = Field(default_factory=HistorySettings)
    clients: dict[
        Name,
        Annotated[
            ClientSettings, BeforeValidator(lambda value: value or {}, json_schema_input_type=ClientSettings | None)
        ],
    ] = {}
    host_settings: dict[Name, Annotated[Host, BeforeValidator(_url_or_more, json_schema_input_type=str | Host)]] = (
        Field(default={}, alias="hosts")
    )
    servers: dict[Name, Server] = {}
    pools: dict[str, Pool] = {}

    @property
    def hosts(self) -> dict[str, str]:
        """Returns the URL of each host."""
        return {name: host.url for name, host in self.host_settings.items()}

    def is_cloud(self, target: str) -> bool:
        """Tells whether the target is on a `url` server that is not marked as private."""
        server = self.servers.get(Target.parse(target).server)
        return isinstance(server, UrlServer) and not server.private
