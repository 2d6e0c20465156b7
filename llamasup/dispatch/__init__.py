"""A name goes in and an answer comes out: routing, picking a target, attempts and breakers."""
