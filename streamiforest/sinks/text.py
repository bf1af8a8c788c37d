"""Text for terminals. It imports nothing, so that `--help` stays fast."""


def escape_control_characters(text: str) -> str:
    """Replace control characters by escapes, so that `text` cannot control a terminal."""
    if text.isprintable():
        return text
    return "".join([char if char.isprintable() else ascii(char)[1:-1] for char in text])


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, in the plural unless the count is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
