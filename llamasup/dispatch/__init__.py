"""Takes a request to a target and its answer back, and carries out what policy decides."""
