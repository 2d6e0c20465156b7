"""Makes the daemon's decisions, without doing I/O or reading a clock.

The code here takes events and the current time (`now`), and returns actions with their reasons.
"""
