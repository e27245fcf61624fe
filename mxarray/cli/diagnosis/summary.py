"""The report of `mxarray verify` as text."""

import collections
import textwrap

from mxarray.cli.diagnosis import causes
from mxarray.cli.diagnosis.report import Report
from mxarray.cli.table import table

_STATUSES = ("passed", "departs", "failed")
_NAMES = 3
_LINES = 8


def heading(report: Report) -> str:
    versions = ", ".join(f"{name} {version or 'absent'}" for name, version in report["versions"].items())
    return f"{report['device']}: {report['device_name']}\n{versions}"


def text(report: Report, suites: list[str], fallback: str) -> str:
    checks = report["checks"]
    counts = collections.Counter((r["suite"], r[key]) for r in checks for key in ("status", "backend"))
    rows = [[suite, *(str(counts[suite, key]) for key in (*_STATUSES, fallback))] for suite in suites]
    departures = collections.Counter(r["detail"] for r in checks if r["status"] == "departs")
    lines = [
        table(["checks", *_STATUSES, f"ran on {fallback}"], rows),
        *(f"Known departure, {name}: {count} checks" for name, count in departures.items()),
        *map(_failure, report["causes"]),
    ]
    if not report["complete"]:
        where = f", in {report['running']['result']['name']!r}" if report["running"] else ""
        lines.append(f"\nThe run stopped early, after {len(checks)} checks{where}.")
    return "\n".join(lines)


def _failure(cause: causes.Cause) -> str:
    names, message, call = cause["checks"], cause["message"].strip().splitlines(), cause["call"]
    lines = message[:_LINES] + ["(The report has the rest of this message.)"] * (len(message) > _LINES)
    if call is not None:
        lines.append(f"Operator: {call['operator']}{', in a backward pass' if call['backward_of'] else ''}")
    elif cause["vendor_calls"]:
        lines.append(f"Vendor operators called: {', '.join(causes.operators(cause))}")
    if cause["frame"]:
        lines.append(f"From: {cause['frame']}")
    if cause["note"]:
        lines.append(cause["note"])
    more = f"; and {len(names) - _NAMES} more" if len(names) > _NAMES else ""
    title = f"FAILED {len(names)} check{'s' * (len(names) > 1)}: {'; '.join(names[:_NAMES])}{more}"
    return f"\n{title}\n" + textwrap.indent("\n".join(lines), "  ")
