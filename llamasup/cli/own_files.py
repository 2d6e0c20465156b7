"""Gives `add`, `remove` and `models` this host's config, and the service's rights to the cache."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from llamasup.config.locations import default_config

if TYPE_CHECKING:
    from llamasup.fleet.plan import Plan


class OwnFiles:
    """Holds this host's config, as the service reads it."""

    def __init__(self, config: Path | None, host: str | None) -> None:
        from llamasup.library.owner import account_for
        from llamasup.setup.inspection import check_config

        self.config = config or default_config()
        self._account = account_for(self.config)
        self.plan: Plan = check_config(self.config, self._account, host)

    def as_the_service(self) -> AbstractContextManager[None]:
        """Returns a context manager that runs its block as the service's user, for work in the Hugging Face cache."""
        from llamasup.library.owner import with_the_hub_as

        return with_the_hub_as(self._account)
