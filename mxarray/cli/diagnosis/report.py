"""The report of `mxarray verify`, which is also the state that a new process goes on from."""

from typing import TypedDict

import torch

from mxarray.cli import devices, machine
from mxarray.cli.diagnosis import causes

Result = dict[str, str]
"""`name`, `suite`, `backend` and `status`, and where they apply `fallback` and `detail`."""


class Running(TypedDict):
    result: Result
    """It has a status once the first run has failed."""
    watched: bool
    """Whether the second run has begun."""


class Report(TypedDict):
    device: str
    device_name: str
    versions: dict[str, str | None]
    ok: bool
    complete: bool
    running: Running | None
    causes: list[causes.Cause]
    checks: list[Result]


def new(device: torch.device) -> Report:
    try:
        versions = machine.versions()
    except Exception as error:  # reading CANN's version calls the vendor's library
        versions = {"torch": str(torch.__version__), "error": f"{type(error).__name__}: {error}"}
    return Report(
        device=str(device),
        device_name=devices.name_of(device),
        versions=versions,
        ok=False,
        complete=False,
        running=None,
        causes=[],
        checks=[],
    )


def record(report: Report, result: Result, cause: causes.Cause | None = None) -> None:
    """Add the result of the running check."""
    if cause is not None:
        known = next((other for other in report["causes"] if causes.same(other, cause)), None)
        if known is None:
            report["causes"].append(cause)
        (known or cause)["checks"].append(result["name"])
    report["checks"].append(result)
    report["running"] = None
