"""Records recent requests, their attempts, and events."""
