"""The content of a notification, and the neutralization of event text in it."""

import re
import unicodedata

import msgspec

MAX_TEXT_LENGTH = 200

# No escape syntax works for every receiver, and Alertmanager forwards text unescaped. Markup and
# mention characters are therefore replaced with their fullwidth forms, which no receiver parses.
_MARKUP_PATTERN = re.compile(r"[<>@*`~|\[\]{}#&\\]|(?<![^\W_])_|_(?![^\W_])|:(?=//)")
_FULLWIDTH_OFFSET = 0xFEE0
# Control and format characters, surrogates, and line and paragraph separators.
_INVISIBLE_CATEGORIES = frozenset(("Cc", "Cf", "Cs", "Zl", "Zp"))


def neutralize_text(text: str) -> str:
    """Return `text` as one bounded line that contains no markup, mention or URL scheme."""
    if len(text) > MAX_TEXT_LENGTH:
        text = text[: MAX_TEXT_LENGTH - 1] + "…"
    if not text.isprintable():
        text = "".join(
            " " if unicodedata.category(character) in _INVISIBLE_CATEGORIES else character
            for character in text
        )
    return _MARKUP_PATTERN.sub(lambda match: chr(ord(match[0]) + _FULLWIDTH_OFFSET), text)


class Notification(msgspec.Struct, frozen=True):
    """A page, or the end of a paged incident. Event text in it is already neutralized."""

    incident_key: str
    labels: dict[str, str]
    """The `by` fields or the entity of the incident. Constant for one `incident_key`."""
    severity: float
    reasons: tuple[str, ...]
    start_time: float
    """Wall-clock time of the incident's first page, in epoch seconds."""
    outcome: str | None = None
    """None in a page; "recovered" or "accepted" in an end."""

    def format_title(self) -> str:
        """Format a title that is constant for the incident. Paging services deduplicate on it."""
        subject = ", ".join(f"{name}={value}" for name, value in self.labels.items())
        return f"Anomaly{f' in {subject}' if subject else ''} (incident {self.incident_key})"

    def format_body(self) -> str:
        status = f"Ended: {self.outcome}. Peak severity" if self.outcome else "Severity"
        return "\n".join((f"{status} {self.severity:.2g}", *self.reasons))


class IncidentUpdate(msgspec.Struct, frozen=True):
    """A page or an end, as the arguments of `submit_page` and `submit_end`."""

    incident_key: str
    severity: float
    reasons: tuple[str, ...]
    labels: dict[str, str]
    outcome: str | None = None
