"""A first run that needs no GPU, no root and no models. Needs the `demo` extra."""
