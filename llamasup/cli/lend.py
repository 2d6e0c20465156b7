"""Defines the commands `llamasup lend` and `llamasup reclaim`."""

import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from llamasup.cli.client import Client
from llamasup.cli.options import AsJson, ConfigFile, Url
from llamasup.cli.output import fail, report
from llamasup.config.units import parse_duration
from llamasup.errors import LlamasupError

if TYPE_CHECKING:
    from llamasup.protocol.views.status import LoanView

_NOT_FOUND = 127  # a shell's exit status for a command that is not found
_LONGEST_NAME = 200


def lend(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[DURATION | -- COMMAND...]", help="Such as 1h. Default: until `reclaim`."),
    ] = None,
    url: Url = None,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Give this host's GPUs to something else, for a time or while a command runs. The loan survives a restart."""
    words = words or []
    command = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else None
    if command == [] or words != (command or words[:1]):
        raise typer.BadParameter("give one duration, or else -- and a command")
    if command:
        raise typer.Exit(_lend_to(command, url, config))
    try:
        parse_duration(words[0] if words else 0)
    except ValueError as error:
        raise typer.BadParameter(f"{error}. Put -- before a command.", param_hint="DURATION") from None
    client = Client(url, config)
    answer = client.post("/admin/lend", duration=words[0] if words else None)
    loan = _loan_in(client, answer)
    report(answer, describe_loan(loan), as_json=as_json)
    _warn_of_late_memory(loan)


def reclaim(url: Url = None, config: ConfigFile = None, as_json: AsJson = False) -> None:
    """Take the GPUs back from every borrower. The models that were loaded before the loan are loaded again."""
    client = Client(url, config)
    answer = client.post("/admin/reclaim")
    report(answer, describe_loan(_loan_in(client, answer)), as_json=as_json)


def describe_loan(loan: "LoanView") -> str:
    if not loan.reason:
        return "The GPU is not lent."
    return f"{loan.reason[0].upper()}{loan.reason[1:]}."


def _lend_to(command: list[str], url: str | None, config: Path | None) -> int:
    from llamasup.cli.borrowing import run_as_borrower

    if not shutil.which(command[0]):  # checked first, so that no model is unloaded in vain
        fail(LlamasupError(f"{command[0]} is not a program that can be run."))
        return _NOT_FOUND
    client = Client(url, config)
    name = Path(command[0]).name[:_LONGEST_NAME]
    loan = _loan_in(client, client.post("/admin/lend", command=name))
    if not isinstance(loan.borrower, str):
        raise LlamasupError("the GPU was reclaimed before the command could start.")
    _warn_of_late_memory(loan)
    return run_as_borrower(command, loan.borrower, lambda: Client(url, config))


def _loan_in(client: Client, answer: object) -> "LoanView":
    from llamasup.protocol.views.status import LoanView

    return client.convert(answer, LoanView)


def _warn_of_late_memory(loan: "LoanView") -> None:
    if loan.lent and loan.memory_is_free is False:
        print("llamasup: its models are gone, but the card has less free than they held.", file=sys.stderr)
