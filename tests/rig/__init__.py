"""Real parts for the tests and the benchmarks: llama.cpp, models, daemons, and upstreams on loopback."""
