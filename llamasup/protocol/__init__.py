"""What is on the wire, with no I/O: requests, streams, messages between peers, and the views that reports fill."""
