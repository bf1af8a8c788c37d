"""Events whose scored fields a transform has derived, and which mean nothing to the user."""

from collections.abc import Callable, Mapping
from typing import Any

from streamiforest.verdict import Reason

type ReasonRewriter = Callable[[tuple[Reason, ...], Mapping[str, Any]], tuple[Reason, ...]]


class DerivedEvent(dict[str, Any]):
    """An event that rewrites its reasons, so that a detector's incidents use the user's terms."""

    rewrite_reasons: ReasonRewriter
