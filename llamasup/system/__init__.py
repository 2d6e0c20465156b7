"""The machine: processes, GPUs, memory and files."""
