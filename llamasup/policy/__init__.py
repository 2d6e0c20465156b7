"""Pure decisions. Events and `now` go in, actions with reasons come out: no I/O, no clock."""
