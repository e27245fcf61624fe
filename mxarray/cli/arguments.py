"""Argument parsing that the subcommands share."""

import argparse
import json
from pathlib import Path
from typing import Any, NoReturn


class CommandError(Exception):
    """A mistake that the user can fix. It is shown as one line, without a traceback."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CommandError(f"{message}. See `{self.prog} --help`.")


class Once(argparse.Action):
    """Refuses an option's second occurrence, where argparse would drop the first. The default is None."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        if getattr(namespace, self.dest) is not None:
            raise argparse.ArgumentError(self, "can be given only once")
        setattr(namespace, self.dest, values)


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def output_file(text: str) -> Path:
    """Checked before the work that it is to hold."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is a folder, or its folder does not exist")
    return path


def write_json(path: Path, report: object) -> None:
    try:
        path.write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    except OSError as error:
        raise CommandError(f"cannot write --json {path}: {error.strerror}.") from error
