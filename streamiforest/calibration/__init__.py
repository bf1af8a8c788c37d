"""Conversion of raw scores to p-values."""
