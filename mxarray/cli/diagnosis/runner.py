"""Runs checks, and runs each one that fails a second time to find the operator at fault."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

import mxarray as mx
from mxarray.cli import devices
from mxarray.cli.diagnosis import calls, causes
from mxarray.cli.diagnosis.journal import Journal
from mxarray.cli.diagnosis.report import Report, Result, Running, record
from mxarray.cli.diagnosis.watch import Watch
from mxarray.testing.conformance.check import Check, Departure, Mismatch

_PASSED = "It did not fail again with a wait after each operator, so it may depend on timing."
_LOST = "The device no longer answers in this process, so an earlier fault may be the real cause."


class Target(NamedTuple):
    device: torch.device
    backend: str
    fallback: str
    """The backend for a check that `backend` has no kernel for."""


def _raise(error: Exception, *_: object) -> None:
    raise error


def collect(suites: Mapping[str, Callable[[], Iterable[Check]]], only: str) -> Iterator[tuple[str, Check]]:
    """Each check with its suite. A suite that raises keeps its checks so far, and gains one that fails."""
    for name, suite in suites.items():
        try:
            yield from ((name, check) for check in suite() if only in check.name)
        except Exception as error:
            yield name, Check(f"{name}: building the checks", functools.partial(_raise, error))


def run(
    checks: Sequence[tuple[str, Check]], target: Target, report: Report, journal: Journal, can_restart: bool
) -> None:
    """Go on from where `report` ends. With `can_restart`, return early once the device stops answering."""
    for suite, check in checks[len(report["checks"]) :]:
        running = report["running"]
        if running is None:
            result = {"name": check.name, "suite": suite, "backend": target.backend}
            running = report["running"] = Running(result=result, watched=False)
            journal.save(report)
            if _attempt(check, target, result, contextlib.nullcontext()) is None:
                record(report, result)
                continue
            if not devices.answers(target.device):
                if can_restart:
                    return
                record(report, result, causes.cause(result["detail"], note=_LOST))
                continue
        running["watched"] = True
        journal.announce(None)
        journal.save(report)
        record(report, running["result"], _diagnose(check, target, running["result"], journal))
        if can_restart and len(report["checks"]) < len(checks) and not devices.answers(target.device):
            return
    report["complete"], report["ok"] = True, not report["causes"]


def _attempt(
    check: Check, target: Target, result: Result, mode: contextlib.AbstractContextManager[object]
) -> Exception | None:
    """Fill in `result`, and return the error if the check failed."""
    outcome: Exception | None = None
    try:
        torch.manual_seed(0)
        with mode:
            try:
                check.run(target.device, mx.backend(target.backend))
            except mx.CapabilityError as refusal:  # checked as users would get it, still on the device
                result |= {"backend": target.fallback, "fallback": str(refusal).partition(". Remove")[0]}
                check.run(target.device, mx.backend(target.fallback))
    except Exception as error:  # a vendor's kernel may raise anything
        outcome = error
    try:
        devices.synchronize(target.device)  # or a late error would be blamed on the next check
    except Exception as error:
        if outcome is None or isinstance(outcome, Departure | Mismatch):
            outcome = error
    if outcome is None:
        result["status"] = "passed"
    elif isinstance(outcome, Departure):
        result |= {"status": "departs", "detail": str(outcome)}
    else:
        result |= {"status": "failed", "detail": f"{type(outcome).__name__}: {outcome}"}
        return outcome
    return None


def _diagnose(check: Check, target: Target, first: Result, journal: Journal) -> causes.Cause:
    watch, second = Watch(target.device, journal.announce), dict(first)
    error = _attempt(check, target, second, watch)
    if error is None:
        return causes.cause(first["detail"], vendor_calls=watch.vendor_calls, note=_PASSED)
    call = watch.culprit(error)
    if call is not None:
        return causes.cause(second["detail"], call)
    frames = calls.own_frames(reversed(traceback.extract_tb(error.__traceback__)))
    frame = next(iter(frames), None) if not isinstance(error, Mismatch) else None
    return causes.cause(second["detail"], None, frame, watch.vendor_calls)
