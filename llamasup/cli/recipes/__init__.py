"""Implements `llamasup connect`: finds what the daemon offers, and writes the settings for each client."""
