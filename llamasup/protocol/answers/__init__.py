"""Follows what a stream has said, so that it can be continued after a cut, or turned into a plain answer."""
