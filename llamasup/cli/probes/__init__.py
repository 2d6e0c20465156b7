"""Implements the parts of `llamasup probe`."""
