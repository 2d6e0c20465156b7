"""Implements the backends that a request can be sent to: a server on this host, on a peer, or at an external URL."""
