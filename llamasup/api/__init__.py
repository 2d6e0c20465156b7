"""HTTP: what clients and admins talk to."""
