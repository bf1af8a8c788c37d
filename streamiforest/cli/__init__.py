"""The `streamiforest` command: arguments, progress and exit codes."""

from streamiforest.cli.main import main

__all__ = ["main"]
