"""A self-contained HTML page about a run of a detector."""

from streamiforest.report.renderer import Report, require_extra

__all__ = ["Report", "require_extra"]
