"""`streamiforest serve`: verdicts over HTTP, with a write-ahead log and a dashboard."""
