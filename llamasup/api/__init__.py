"""Serves the HTTP API that clients and admins use."""
