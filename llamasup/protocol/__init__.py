"""Handles the wire formats, with no I/O: requests, streams, messages between peers, and the JSON views of reports."""
