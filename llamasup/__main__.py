"""Runs the `llamasup` command, for `python -m llamasup`."""

from llamasup.cli import main

main()
