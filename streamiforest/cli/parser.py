"""An argument parser that accepts no abbreviated flag, and drops no repeated one."""

import argparse
import re
from typing import Any, NoReturn

_SECRET_PATTERN = re.compile(r"(://|(?:password|secret|token|config|info)=)\S+")


class StrictArgumentParser(argparse.ArgumentParser):
    """Its subparsers are of this class too."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options, allow_abbrev=False)
        for name in (None, "store"):
            self.register("action", name, _StoreOnceAction)

    def error(self, message: str) -> NoReturn:
        """Exit with `message`, less any URL or client property in a misplaced argument."""
        super().error(_SECRET_PATTERN.sub(r"\1...", message))

    def get_flag_names(self) -> dict[str, str]:
        """Map each destination to its first long flag, or else to its short one."""
        return {
            action.dest: min(action.option_strings, key=lambda flag: not flag.startswith("--"))
            for action in self._actions
            if action.option_strings
        }


class _StoreOnceAction(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        _check_single_value(self, namespace, values)
        setattr(namespace, self.dest, values)


class BooleanOnceAction(argparse.BooleanOptionalAction):
    """A pair of flags such as `--series` and `--no-series`, which exclude each other."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        _check_single_value(self, namespace, option_string)
        super().__call__(parser, namespace, values, option_string)


def _check_single_value(action: argparse.Action, namespace: argparse.Namespace, value: Any) -> None:
    if vars(namespace).setdefault("_given_values", {}).setdefault(action.dest, value) != value:
        # The values are not shown: they may be URLs with credentials.
        raise argparse.ArgumentError(action, "given twice with different values; it takes one")
