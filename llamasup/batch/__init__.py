"""Files of requests that run in the background and survive restarts. To dispatch, a line is an ordinary call."""
