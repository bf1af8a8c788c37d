"""Selects the subcommand, and converts an error to one line on stderr and an exit status."""

import argparse
import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
lazy from importlib.metadata import version

from streamiforest.cli.messages import format_message
from streamiforest.cli.parser import StrictArgumentParser
from streamiforest.errors import StreamiforestError

EXIT_FAILED = 2

# Modules of cli/commands. Each imports NumPy and the like only when its command runs.
_COMMAND_NAMES = ("demo", "score", "evaluate", "inspect", "kafka", "serve")
_ALLOCATIONS_PER_COLLECTION = 1_000_000


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    if argv is None:  # Neither imports nor events leave reference cycles that are worth finding.
        gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
        atexit.register(gc.freeze)  # The final collection would traverse all of Numba's objects.
    _reopen_closed_streams()
    parser = build_parser()
    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help()
        return EXIT_FAILED
    try:
        return int(args.run_command(args))
    except BrokenPipeError:
        # The reader, such as `head`, has exited. Keep the flush at exit from raising again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except StreamiforestError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except MemoryError:
        message = "out of memory"
    for line in message.split("\n"):
        print(f"streamiforest: {format_message(line, args.flag_names)}", file=sys.stderr)
    return EXIT_FAILED


def build_parser() -> StrictArgumentParser:
    """Build the parser of all commands. It sets `run_command` and `flag_names` in the namespace."""
    parser = StrictArgumentParser(
        prog="streamiforest",
        description="Streaming anomaly detection: raw events in, explained decisions out.",
    )
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="show the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name in _COMMAND_NAMES:
        module = import_module(f"streamiforest.cli.commands.{name}")
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run_command=module.run_command, flag_names=command.get_flag_names())
    return parser


def _reopen_closed_streams() -> None:
    """A supervisor may close them, and the next opened file would then reuse their descriptors."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


class _VersionAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"streamiforest {version('streamiforest')}")
        parser.exit()
