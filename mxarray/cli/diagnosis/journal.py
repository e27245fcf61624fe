"""The files that keep a run's results when its process dies."""

import contextlib
import itertools
import json
import tempfile
from pathlib import Path

from mxarray.cli.arguments import CommandError
from mxarray.cli.diagnosis.calls import Call
from mxarray.cli.diagnosis.report import Report


def reserve_default() -> Path:
    """A new, empty file in the working directory, or among the temporary files if that is read-only."""
    for folder in (Path(), Path(tempfile.gettempdir())):
        for number in itertools.count(1):
            path = folder / f"mxarray-verify{f'-{number}' if number > 1 else ''}.json"
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                continue
            except OSError:
                break
            return path.absolute()
    raise CommandError("verify needs a file for its report, but cannot create one here. Pass --json FILE.")


class Journal:
    """The state of a run in a private folder, with a copy at the report's `destination`."""

    def __init__(self, folder: Path, destination: Path) -> None:
        self.folder, self.destination = folder, destination
        self._report, self._call = folder / "report.json", folder / "call.json"

    def save(self, report: Report) -> None:
        text = json.dumps(report)
        _replace(self._report, text)
        # A pipe can take only the final report, whose writing also reports any error.
        if self.destination.is_file() or not self.destination.exists():
            with contextlib.suppress(OSError):
                self.destination.write_text(text, encoding="utf-8")

    def load(self) -> Report | None:
        report: Report | None = json.loads(self._report.read_bytes()) if self._report.exists() else None
        return report

    def announce(self, call: Call | None) -> None:
        """Note the operator that is running."""
        _replace(self._call, json.dumps(call))

    def announced(self) -> Call | None:
        call: Call | None = json.loads(self._call.read_bytes()) if self._call.exists() else None
        return call


def _replace(path: Path, text: str) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
