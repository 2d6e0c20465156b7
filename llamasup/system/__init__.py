"""Deals with the machine: its processes, GPUs, memory and files."""
