"""Names the HTTP headers that llamasup adds, and the clients' headers that it reads."""

import re

REQUEST_ID_HEADER = "X-Request-Id"
TARGET_HEADER = "X-Llamasup-Target"
ERROR_HEADER = "X-Llamasup-Error"  # marks an error as llamasup's own, and not a model's
PRIORITY_HEADER = "X-Llamasup-Priority"
CONTINUE_HEADER = "X-Llamasup-Continue"
WEIGHTS_HEADER = "X-Llamasup-Weights"  # tells a peer which weights write a stream, in case it must be continued
FORWARD_HEADER = "X-Llamasup-Forward-To"
FORWARD_OPTIONS_HEADER = "X-Llamasup-Forward-Terms"

JSON_ANSWER = "application/json; charset=utf-8"  # the Content-Type, as llama.cpp writes it

PASSED_UPSTREAM = ("anthropic-version", "anthropic-beta")
PASSED_BACK = ("Content-Type", "Retry-After", ERROR_HEADER)
SESSION_HEADERS = (
    "x-session-affinity",
    "x-session-id",
    "x-claude-code-session-id",
    "session_id",
    "session-id",
    "thread_id",
    "x-openwebui-chat-id",
)
# These tell apart the agents of one session, which may open with the same messages.
AGENT_HEADERS = ("thread-id", "thread_id", "x-claude-code-agent-id")

REQUEST_ID = re.compile(r"req_[0-9a-f]{20}")
