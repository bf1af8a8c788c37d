"""Streaming anomaly detection: raw events in, calibrated and explained decisions out."""

from importlib import import_module
from typing import TYPE_CHECKING

from streamiforest.errors import (
    EventError,
    FieldWarning,
    SettingsError,
    SnapshotError,
    StreamiforestError,
)

if TYPE_CHECKING:
    from streamiforest.detector import Detector
    from streamiforest.forest import StreamingIsolationForest
    from streamiforest.settings import Settings
    from streamiforest.transforms.intervals import IntervalAggregator
    from streamiforest.verdict import Incident, Reason, Verdict

__all__ = [
    "Detector",
    "EventError",
    "FieldWarning",
    "Incident",
    "IntervalAggregator",
    "Reason",
    "Settings",
    "SettingsError",
    "SnapshotError",
    "StreamiforestError",
    "StreamingIsolationForest",
    "Verdict",
]

# Imported on first use, so that `--help` does not wait for NumPy and Numba.
_MODULES = {
    "Detector": "detector",
    "Incident": "verdict",
    "IntervalAggregator": "transforms.intervals",
    "Reason": "verdict",
    "Settings": "settings",
    "StreamingIsolationForest": "forest",
    "Verdict": "verdict",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
