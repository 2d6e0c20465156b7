"""Implements `llamasup init` and install.sh: a first config, the takeover of hand-made units, and the service."""
