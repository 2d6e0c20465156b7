"""What happened lately: requests, their attempts, and events."""
