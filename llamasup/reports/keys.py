"""Lists the keys and their rights, without the keys themselves."""

from llamasup.config.loader import Settings
from llamasup.policy.rights import rights_of_keys
from llamasup.protocol.views.library import KeyRow


def key_views(settings: Settings) -> list[KeyRow]:
    return [
        KeyRow(
            name=rights.name,
            admin=rights.is_admin,
            models=rights.models,
            priority=rights.priority,
            may_swap=rights.may_swap,
        )
        for rights in rights_of_keys(settings).values()
    ]
