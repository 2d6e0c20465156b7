"""Holds the code that knows llama.cpp: its options, presets, caches, router and children."""
