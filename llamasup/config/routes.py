"""Lists the paths of the endpoints, for code that needs no other fact about an endpoint."""

from llamasup.config.endpoints import ENDPOINT_AT, ENDPOINTS

CANONICAL_PATHS = {path: endpoint.path for path, endpoint in ENDPOINT_AT.items()}
SLOTLESS_PATHS = frozenset(endpoint.path for endpoint in ENDPOINTS if not endpoint.needs_slot)
