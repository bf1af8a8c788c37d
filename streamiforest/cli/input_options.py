"""The flags that the file commands share: the input, how to read it, and the files to keep."""

import argparse
import sys
from typing import Any

from streamiforest.cli.options import parse_count, read_given_settings
from streamiforest.errors import SettingsError
from streamiforest.sources import INPUT_FORMATS, STANDARD_INPUT, ReadOptions
lazy from streamiforest.runtime.run_config import FileRunConfig

_DECIMAL_MARKS = {"point": ".", "comma": ",", ".": ".", ",": ","}
_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


def add_input_options(parser: argparse.ArgumentParser) -> None:
    """Add the input, and the flags that override what is inferred from it."""
    parser.add_argument(
        "input",
        nargs="?",
        metavar="FILE",
        help="a table, JSON, Parquet or a log, compressed or not; - for standard input",
    )
    add_flag = parser.add_argument_group("input (inferred from the file unless given)").add_argument
    add_flag("--input-format", choices=INPUT_FORMATS)
    add_flag("--encoding", metavar="NAME", help="such as utf-8, utf-16 or cp1252")
    add_flag("--delimiter", type=_parse_delimiter, metavar="CHAR", help="a character, tab or space")
    add_flag("--decimal", choices=_DECIMAL_MARKS, metavar="{point,comma}", help="the decimal mark")
    add_flag("--header-line", type=parse_count, metavar="N", help="the header's line; 0 for none")
    add_flag("--line-pattern", metavar="REGEX", help="read log lines by these named groups")
    add_flag("--rejects", metavar="PATH", help="keep bad lines here, with their causes")


def add_report_option(parser: argparse._ActionsContainer) -> None:
    """Add `--report`."""
    parser.add_argument("--report", metavar="PATH", help="also write a page of charts, as HTML")


def add_quiet_option(parser: argparse._ActionsContainer) -> None:
    """Add `--quiet`."""
    parser.add_argument(
        "-q", "--quiet", action="store_true", help="no roles, progress or summary on stderr"
    )


def build_run_config(args: argparse.Namespace, **parameters: Any) -> FileRunConfig:
    """Build the configuration that the input and settings flags describe, plus `parameters`."""
    if args.input is None and sys.stdin.isatty():
        raise SettingsError("name a file to read, or pipe events in; see --help")
    read_options = ReadOptions(
        input_format=args.input_format,
        encoding=args.encoding,
        delimiter=args.delimiter,
        decimal=_DECIMAL_MARKS.get(args.decimal),
        header_line=args.header_line,
        line_pattern=args.line_pattern,
    )
    return FileRunConfig(
        STANDARD_INPUT if args.input is None else args.input,
        read_given_settings(args),
        read_options,
        interval=args.interval,
        config=args.config and str(args.config),
        state=args.state,
        rejects=args.rejects,
        report=args.report,
        **parameters,
    )


def _parse_delimiter(text: str) -> str:
    delimiter = _DELIMITER_NAMES.get(text, text)
    if len(delimiter) != 1 or delimiter in '"\r\n':
        raise argparse.ArgumentTypeError(f"{text!r} is not one character, tab or space")
    return delimiter
