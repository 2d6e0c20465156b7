"""Provides a demo that needs no GPU, no root and no models of the user's. It needs the `demo` extra."""
