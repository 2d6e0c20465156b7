import random
import socket

_random = random.SystemRandom()
_claims = []


def free_port():
    """Below the range that the kernel hands out, and claimed against other test processes until this one ends."""
    while True:
        port = _random.randrange(10000, 32000)
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0llamasup-test-port-{port}")
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            claim.close()
        else:
            _claims.append(claim)
            return port
