"""Which servers exist, and how that changes: reloads, overrides and admin actions."""
