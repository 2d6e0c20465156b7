"""Gives a first run that needs no GPU, no root and no models. It needs the `demo` extra."""
