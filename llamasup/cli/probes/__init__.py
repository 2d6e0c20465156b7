"""The parts of `llamasup probe`."""
