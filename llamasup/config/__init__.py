"""The YAML file: its shape, its units and its reader."""
