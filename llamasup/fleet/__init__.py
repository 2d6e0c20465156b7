"""Keeps track of the servers that exist, and changes them through reloads, overrides and admin actions."""
