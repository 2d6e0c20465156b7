"""Defines types for the JSON that the daemon reports. Reports fill them; the API, metrics and commands read them.

A state or a code is typed `str`, so that a command can read the output of a daemon of a later release. Compare such a
field with the enum that its comment names. A field that is `UNSET` is left out of the JSON.
"""
