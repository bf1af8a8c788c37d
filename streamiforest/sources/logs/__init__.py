"""Reads text logs, whose format is recognized by content."""
