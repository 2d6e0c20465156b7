"""Defines the YAML config file and its units, and reads it."""
