"""The engine of `command` servers: any program that serves one model over HTTP."""
