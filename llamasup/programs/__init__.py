"""Implements the engine of `command` servers, which run any program that serves one model over HTTP."""
