"""All that `llamasup init` and install.sh do: a first config, taking over hand-made units, and the service."""
