"""Stages that change events before the detector sees them."""
