"""Runs the checks in a child process, and starts another when one dies or loses its device."""

import signal
import subprocess
import sys

from mxarray.cli.diagnosis import causes
from mxarray.cli.diagnosis.journal import Journal
from mxarray.cli.diagnosis.report import Report, record

INTERRUPTED = 130
_MISTAKE = 2


def own_command() -> list[str] | None:
    """The command that starts this `mxarray verify` again, or None if another program has called it."""
    arguments = sys.argv[1:]
    if arguments[:1] != ["verify"] or sys.orig_argv[-len(arguments) :] != arguments:
        return None
    return [sys.executable, *sys.orig_argv[1:]]


def supervise(command: list[str], journal: Journal) -> int:
    """Run workers for as long as they get further, and return the last one's exit status."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # also ends the worker
    try:
        report = None
        while True:
            status = subprocess.call([*command, "--worker", str(journal.folder), str(journal.destination)])
            before, report = report, journal.load()
            if report is None or report == before or report["complete"] or status in (_MISTAKE, INTERRUPTED):
                return status
            if status:
                _record_death(report, journal, ending(status))
            print(f"Going on in a new process after {len(report['checks'])} checks.", flush=True)
    finally:
        signal.signal(signal.SIGTERM, previous)


def ending(status: int) -> str:
    how = f"exit status {status}" if status >= 0 else signal.strsignal(-status)
    return f"the process died: {how}"


def _record_death(report: Report, journal: Journal, message: str) -> None:
    """After a first death the check gets its watched run. After a second, the operator is known."""
    if (running := report["running"]) is None:
        return
    running["result"].setdefault("detail", message)
    running["result"]["status"] = "failed"
    if running["watched"]:
        record(report, running["result"], causes.cause(message, journal.announced()))
    journal.save(report)
