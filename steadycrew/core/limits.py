"""The stated limits. Each is above real use, and past each comes a quick refusal."""

MB = 1024 * 1024

MESSAGE_BYTES = 32 * MB
TOOL_RESULT_BYTES = 16 * MB
CONTEXT_BYTES = 48 * 1024
DECISION_BYTES = 256 * 1024
SLOT_BYTES = 1 * MB
MEMORIES = 10_000
ID_CHARS = 200
MAP_WIDTH = 10_000
DELEGATION_DEPTH = 40

CREW_FILE_BYTES = 1 * MB
PROMPT_BYTES = 4 * MB
YAML_NODES = 100_000
YAML_DEPTH = 60

# Larger content stays in Redis, and Temporal's history gets a preview of it.
INLINE_BYTES = 64 * 1024
PREVIEW_CHARS = 2_000
