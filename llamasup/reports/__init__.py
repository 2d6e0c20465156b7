"""Status, explain, probes, metrics and the timeline. Apart from a probe, none of them loads or wakes anything."""
