"""Rewrites the package's messages for the command line: parameter names become flags."""

import argparse
import logging
import re
import warnings
from collections.abc import Mapping

from streamiforest.sinks.text import escape_control_characters

_PARAMETER_NAME = re.compile(r"`(\w+)`")


def format_message(message: str, flag_names: Mapping[str, str]) -> str:
    """Replace each backticked parameter name by its flag, and escape control characters."""
    message = _PARAMETER_NAME.sub(lambda match: flag_names.get(match[1], match[0]), message)
    return escape_control_characters(message)


def configure_logging(args: argparse.Namespace, library_loggers: tuple[str, ...] = ()) -> None:
    """Log to stderr, with timestamps, for a long-running command.

    Only the package's records, warnings and those of `library_loggers` are shown, from INFO up.
    """
    logger_names = ("streamiforest", *library_loggers)
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: record.name.startswith(logger_names))
    handler.setFormatter(_FlagFormatter(args.flag_names))
    logging.basicConfig(handlers=[handler])
    warnings.showwarning = _log_warning
    for name in logger_names:
        logging.getLogger(name).setLevel(logging.INFO)


def _log_warning(message: Warning | str, *_: object, **__: object) -> None:
    """Log only the message: a source location means nothing to the command's user."""
    logging.getLogger("streamiforest").warning("%s", message)


class _FlagFormatter(logging.Formatter):
    def __init__(self, flag_names: Mapping[str, str]) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")
        self._flag_names = flag_names

    def formatMessage(self, record: logging.LogRecord) -> str:
        lines = super().formatMessage(record).split("\n")
        return "\n".join(format_message(line, self._flag_names) for line in lines)
