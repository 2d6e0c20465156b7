"""Builds the reports: status, explain, probes, metrics and the timeline. Only a probe loads or wakes anything."""
