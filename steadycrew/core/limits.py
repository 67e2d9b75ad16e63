"""The size limits. Each is above any real use, and whatever exceeds one is refused early, with its reason."""

MB = 1024 * 1024

MESSAGE_BYTES = 32 * MB
# The attachments of one message, and those of them that it shows to the model. As base64 they are a third
# larger, and must still fit in the message.
ATTACHMENTS_BYTES = 32 * MB
INLINE_ATTACHMENTS_BYTES = 23 * MB
# The attachments of one session: their size, and their number.
SESSION_ATTACHMENTS_BYTES = 256 * MB
SESSION_ATTACHMENTS = 1000
FILE_NAME_CHARS = 255
TOOL_RESULT_BYTES = 16 * MB
# The `context` that a turn is sent with, as JSON.
CONTEXT_BYTES = 48 * 1024
# A decision on an approval, with any edited arguments or answer.
DECISION_BYTES = 256 * 1024
# The value of one delivery, as JSON.
DELIVERY_BYTES = 256 * 1024
# What a schedule or a tool sends to start a turn: its message, input and context together.
UNSTORED_REQUEST_BYTES = 256 * 1024
# The longest wait.
WAIT_SECONDS = 10 * 366 * 86400
# One value that a graph sends to its stream writer, as JSON.
EVENT_BYTES = 1 * MB
# One slot, or one memory.
SLOT_BYTES = 1 * MB
# The number of memories that one user may have.
MEMORIES = 10_000
# An id, or the key of a slot, a memory or a wait.
ID_CHARS = 200
# The number of items in one map.
MAP_WIDTH = 10_000
# How many times work may be handed from agent to agent before any of them replies.
DELEGATION_DEPTH = 40
# What one caller may ask of one server, by default.
REQUESTS_PER_MINUTE = 3000
# How long one run of a case may take, by default.
CASE_SECONDS = 120.0

CREW_FILE_BYTES = 1 * MB
# One file of cases, which may hold attachments.
CASES_FILE_BYTES = 64 * MB
# The attachments that `record` writes into a case.
RECORDED_ATTACHMENTS_BYTES = 8 * MB
# One prompt file or knowledge file.
PROMPT_BYTES = 4 * MB
# The number of values in a YAML file, counted with its aliases expanded.
YAML_NODES = 100_000
YAML_DEPTH = 60

# Content over INLINE_BYTES stays in Redis, and Temporal's history gets only its first PREVIEW_CHARS.
INLINE_BYTES = 64 * 1024
PREVIEW_CHARS = 2_000

# A count that is never reached: the page size for reading a whole list at once, say.
NO_LIMIT = 1_000_000
