"""The limits on one event. They are far above real use; an event that exceeds one is rejected."""

MAX_DEPTH = 32
MAX_FIELDS = 10_000
MAX_EVENT_BYTES = 16 * 2**20

# These truncate: only the length of a longer list counts, and longer text ends in its hash.
MAX_LIST_ITEMS = 1024
TEXT_LENGTH = 200
