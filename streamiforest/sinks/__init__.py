"""Writes verdicts and rejected records to files, pipes and terminals."""
