"""Check each primitive and mode on a device against the reference backend on the CPU."""

import argparse
import faulthandler
import os
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

import torch

from mxarray.cli import devices, machine
from mxarray.cli.arguments import CommandError, Once, output_file, write_json
from mxarray.cli.diagnosis import report as reports
from mxarray.cli.diagnosis import runner, summary, supervisor
from mxarray.cli.diagnosis.journal import Journal, reserve_default
from mxarray.primitives.backends import selection
from mxarray.testing.conformance import SUITES

FALLBACK = "emulated"
"""The backend that runs a call on a device that has no kernel for it."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    devices.add_argument(parser)
    parser.add_argument(
        "--backend",
        action=Once,
        choices=[name for name in selection.NAMES if name != "reference"],
        help="check this backend (default: the device's own kernels)",
    )
    parser.add_argument(
        "--json",
        action=Once,
        type=output_file,
        metavar="FILE",
        help="write the report here (default: a new mxarray-verify.json, kept only if something fails)",
    )
    parser.add_argument(
        "--only", action=Once, metavar="TEXT", help="run the checks whose name holds this text"
    )
    parser.add_argument("--worker", action=Once, nargs=2, type=Path, help=argparse.SUPPRESS)


def _backend(name: str | None, device: torch.device) -> str:
    """The backend to force, which for `cuda` is the only way to reach its kernels."""
    own = device.type if device.type in selection.NAMES else FALLBACK
    if name not in (None, own, FALLBACK):
        raise CommandError(f"--backend {name} cannot be checked: it needs --device {name}.")
    # Otherwise every check would fall back, and the kernels would seem to have passed.
    if (name or own) == "cuda" and (problem := machine.cuda_problem(device)):
        raise CommandError(
            f"the kernels of --device {device} cannot be checked: {problem}\n"
            f"--backend {FALLBACK} checks the portable path."
        )
    return name or own


def _check(options: argparse.Namespace, journal: Journal) -> None:
    """Run the checks that the journal does not have yet."""
    device = devices.opened(options.device)
    backend = _backend(options.backend, device)
    checks = list(runner.collect(SUITES, options.only or ""))
    if not checks:
        raise CommandError(f"no check has {options.only!r} in its name. Try one of {', '.join(SUITES)}.")
    report = journal.load()
    if report is None:
        report = reports.new(device)
        print(summary.heading(report), end="\n\n", flush=True)
    target = runner.Target(device, backend, FALLBACK)
    try:
        runner.run(checks, target, report, journal, can_restart=options.worker is not None)
    finally:
        journal.save(report)


def _work(options: argparse.Namespace) -> NoReturn:
    faulthandler.enable()
    status = 0
    try:
        _check(options, Journal(*options.worker))
    except KeyboardInterrupt:
        status = supervisor.INTERRUPTED
    sys.stdout.flush()
    os._exit(status)  # the vendor's exit handlers can wait forever for a device that has stopped answering


def run(options: argparse.Namespace) -> int:
    if options.worker is not None:
        _work(options)
    with tempfile.TemporaryDirectory(prefix="mxarray-verify-") as folder:
        journal, status = Journal(Path(folder), options.json or reserve_default()), 0
        try:
            if command := supervisor.own_command():
                status = supervisor.supervise(command, journal)
            else:
                _check(options, journal)
        except KeyboardInterrupt:
            status = supervisor.INTERRUPTED
        finally:
            report = journal.load()
            if options.json is None and (report is None or report["ok"]):
                journal.destination.unlink(missing_ok=True)
    if report is None:
        if status < 0:
            raise CommandError(
                f"--device {options.device or 'cpu'} cannot be used here: {supervisor.ending(status)}."
            )
        return status
    print(summary.text(report, list(SUITES), FALLBACK), flush=True)
    if options.json is not None or not report["ok"]:
        write_json(journal.destination, report)
    if not report["ok"]:
        print(f"\nThe report is in {journal.destination}")
    return supervisor.INTERRUPTED if status == supervisor.INTERRUPTED else int(not report["ok"])
