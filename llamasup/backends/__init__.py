"""Where a request can be sent: a server of this host, one of a peer, or someone else's URL."""
