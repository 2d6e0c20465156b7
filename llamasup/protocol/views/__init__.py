"""The JSON that the daemon reports, as types. Reports fill them, and the API, the metrics and the commands read them.

A state or a code is typed `str`, so that a command can read a daemon of a later release. Compare it with the enum that
its comment names. A field that is `UNSET` is left out of the JSON.
"""
