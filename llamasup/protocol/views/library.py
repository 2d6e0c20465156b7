"""Defines the JSON that the commands for models and keys print with `--json`, and that their routes return."""

from msgspec import Struct


class QuantRow(Struct, kw_only=True):
    quant: str
    bytes: int
    fits: bool  # on the server that was chosen, with the context that was chosen


class Added(Struct, kw_only=True):
    target: str
    source: str  # as the preset names it
    quant: str
    bytes: int
    context: int  # the tokens that one request gets
    quants: list[QuantRow]
    preset: str  # the preset's text
    file: str
    note: str | None  # warnings: the context was not counted or is not the preset's `c`, or a projector is left out
    is_added: bool = False
    reloaded: bool = False
    warnings: list[str] = []  # what the daemon said of the new preset as it reloaded


class Removed(Struct, kw_only=True):
    target: str
    file: str
    deleted: list[str] = []
    freed_bytes: int = 0
    kept: dict[str, str] = {}  # each of the model's files that was not deleted, with the reason
    reloaded: bool = False
    note: str | None = None  # how to free the bytes of deleted files that stay in the cache's shared store
    errors: list[str] = []  # the other errors in the files, if the daemon has refused to reload because of them


class ModelRow(Struct, kw_only=True):
    target: str
    bytes: int | None  # on disk
    fit: str  # the verdict that `llamasup check` gives
    context: int | None
    last_used: float | None  # Unix time


class UnusedRow(Struct, kw_only=True):
    repository: str
    file: str
    path: str
    bytes: int
    blob: str | None = None  # the file in the repository's `blobs` that `path` links to, if it does


class Inventory(Struct, kw_only=True):
    models: list[ModelRow]
    unused: list[UnusedRow]
    note: str | None = None  # a warning, if some files in `unused` may be needed after all


class KeyRow(Struct, kw_only=True):
    name: str | None
    admin: bool
    models: tuple[str, ...] | None
    priority: str | None
    may_swap: bool


class Keys(Struct, kw_only=True):
    keys: list[KeyRow]


class KeyChange(Struct, kw_only=True):
    name: str
    key: str | None = None  # the key itself, if it was just added
    new_keys_file: str | None = None  # the path of the key file, if this change created it and so turned keys on
    reloaded: bool = False
