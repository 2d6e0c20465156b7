"""Warm return: conversations outlive the child that computed them, and the next weights are read early."""
