"""Finds the user who owns the models, so that a command run with sudo creates no root-owned files among them."""

import os
import re
from contextlib import AbstractContextManager
from pathlib import Path

from llamasup.config import locations
from llamasup.errors import LlamasupError
from llamasup.setup.account import Account, acting_as, find_account, own_account, owner_of
from llamasup.setup.reach import in_the_sandbox, is_service_installed

_FOR_THE_HUB = re.compile(r"HF_(?!HOME|HUB_CACHE)|(HTTPS?|ALL|NO)_PROXY|SSL_CERT_", re.IGNORECASE)


def account_for(config: Path) -> Account:
    """Returns the system service's account if `config` is in the system's config folder, and otherwise the caller's.

    Raises LlamasupError if the account is not the caller's own, and the caller is not root.
    """
    is_the_services = config.resolve().is_relative_to(locations.SYSTEM_CONFIG.parent)
    name = owner_of(locations.SYSTEM_STATE) if is_the_services else None
    account = find_account(name) if name else None
    if not account:
        return own_account()
    if account.uid == os.getuid():
        return in_the_sandbox(own_account()) if is_service_installed() else own_account()
    if os.geteuid() != 0:
        raise LlamasupError(f"the service's models are {account.name}'s. Run this as {account.name}, or with sudo.")
    return account


def with_the_hub_as(account: Account) -> AbstractContextManager[None]:
    """Returns a context that runs as `account`, but keeps the caller's Hugging Face token, endpoint and proxy."""
    return acting_as(account, [name for name in os.environ if _FOR_THE_HUB.match(name)])
