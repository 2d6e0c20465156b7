"""Manages this host's processes and memory: leases on models, the memory guard, the pause and saved conversations."""
