"""Bounded data structures and robust estimators."""
