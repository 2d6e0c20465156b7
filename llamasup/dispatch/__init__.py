"""Routes each request by its model or pool name, picks a target, makes the attempts, and keeps the circuit breakers."""
