"""Changes a host's models and keys, in the files that its admin also edits. It needs no daemon."""
