"""Decides what the holder of a key may do.

A key with no name may use every model and see everything. It is an admin too, unless there is an `admin_keys_file` that
does not list it. A named key is an admin if `clients` says so, or if `clients` does not say and that file lists the
key. A named key that is no admin sees only its own files, batches and requests.
"""

from dataclasses import dataclass

from llamasup.config.loader import Settings
from llamasup.config.schema import ClientSettings, Priority


@dataclass(frozen=True)
class Rights:
    name: str | None = None
    is_admin: bool = True
    models: tuple[str, ...] | None = None  # the only pools and models that it may use; None for all
    priority: Priority | None = None  # the default priority of its requests, and the highest that they may ask for
    may_swap: bool = True

    @property
    def restricted_name(self) -> str | None:
        """Returns the key's name if the key may see only its own files, batches and requests, and otherwise None."""
        return None if self.is_admin else self.name

    @property
    def may_forward(self) -> bool:
        """Tells whether this key may forward requests, as a peer does.

        A peer can name any target and any client, so the key must have no restrictions.
        """
        return not self.restricted_name and self.models is None and self.priority is None and self.may_swap

    def may_see(self, owner: str | None) -> bool:
        return self.restricted_name in (None, owner)


ANYTHING = Rights()


def rights_of_keys(settings: Settings) -> dict[str, Rights]:
    """Returns the rights of each key. The keys are in the order of their files, with the admin keys last."""
    rights = {}
    for key in (*settings.api_keys, *settings.admin_keys):
        name = settings.key_names.get(key)
        is_listed_as_admin = key in settings.admin_keys
        if name:
            rights[key] = _of_client(settings, name, is_listed_as_admin=is_listed_as_admin)
        else:
            rights[key] = Rights(is_admin=is_listed_as_admin or not settings.admin_keys)
    return rights


def rights_of_name(settings: Settings, name: str | None) -> Rights:
    """Returns the current rights of the client `name`, for running its batches.

    If `name` is None, there are no restrictions. A client whose keys have all been removed may use no model.
    """
    if name is None:
        return ANYTHING
    if name not in settings.key_names.values():
        return Rights(name, is_admin=False, models=())
    return _of_client(settings, name, is_listed_as_admin=False)


def key_for_peers(settings: Settings) -> str | None:
    """Returns the key that this host sends to its peers: the first that may forward, or None if there is none."""
    if not settings.api_keys:
        return None
    return next((key for key, rights in rights_of_keys(settings).items() if rights.may_forward), None)


def _of_client(settings: Settings, name: str, *, is_listed_as_admin: bool) -> Rights:
    client = settings.config.clients.get(name) or ClientSettings()
    is_admin = is_listed_as_admin if client.admin is None else client.admin
    return Rights(name, is_admin, client.models, client.priority, client.may_swap)
