"""A stand-in for llama.cpp's programs, which lists devices that are not there."""

import os

from llamasup.llama.build import Build
from llamasup.llama.options import OptionTable


def build_with(folder, devices, used=None, addresses=None):
    """`used` are the devices that llama-fit-params spreads a model over. Without them, the build lacks that tool.

    `addresses` has the PCI address that the tool logs for a device, by the device's name.
    """
    listing = [f"  {name}: {text} ({mib} MiB, {max(mib - 500, 0)} MiB free)" for name, (text, mib) in devices.items()]
    programs = {"llama-server": ["Available devices:", *listing]}
    if used:
        programs["llama-fit-params"] = ["--fit-print [on|off]", *(f"{name} 1 1 1" for name in [*used, "Host"])]
        for name, (text, mib) in devices.items():
            address = (addresses or {}).get(name, "unknown id")
            programs["llama-fit-params"].append(f"D load: using device {name} ({text}) ({address}) - {mib} MiB free")
    for name, lines in programs.items():
        (folder / name).write_text("\n".join(["#!/bin/sh", "cat <<'END'", *lines, "END", ""]))
        (folder / name).chmod(0o755)
    return Build(folder / "llama-server", "", {"PATH": os.defpath}, OptionTable([]))
