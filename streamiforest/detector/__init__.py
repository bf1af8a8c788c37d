"""Joins features, forests and alerts into the one path from event to verdict."""

from streamiforest.detector.detector import Detector

__all__ = ["Detector"]
