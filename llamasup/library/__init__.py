"""Adds and removes a host's models and keys, by editing the same files as its admin. No daemon is needed."""
