"""The stream processor that every runner shares, and the runner for files and pipes."""
