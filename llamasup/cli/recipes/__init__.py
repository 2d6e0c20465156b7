"""The parts of `llamasup connect`: what the daemon offers, and how each client is told of it."""
