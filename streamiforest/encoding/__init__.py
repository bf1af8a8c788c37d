"""Encoders from events to rows of raw values."""
