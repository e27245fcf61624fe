"""Check each primitive and mode on a device against the reference backend on the CPU."""

import argparse
import collections

import torch

import mxarray as mx
from mxarray.cli import machine
from mxarray.cli.arguments import CommandError, Once, output_file, write_json
from mxarray.cli.table import table
from mxarray.cli.verification import SUITES
from mxarray.cli.verification.check import Check, Departure
from mxarray.primitives.backends import selection

_STATUSES = ("passed", "departs", "failed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", action=Once, help="cpu, npu, npu:1, cuda, ... (default: cpu)")
    parser.add_argument(
        "--json", action=Once, type=output_file, metavar="FILE", help="write every result here"
    )
    parser.add_argument(
        "--only", action=Once, metavar="TEXT", help="run the checks whose name holds this text"
    )


def _device(name: str) -> torch.device:
    if name.startswith("npu") and (problem := machine.npu_problem()):
        raise CommandError(problem)
    try:
        device = torch.zeros(1).to(name).cpu().to(name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise CommandError(f"--device {name} cannot be used here: {error}") from error
    # Otherwise every check would fall back, and compare the reference with itself.
    if device.type == "cuda" and (problem := machine.cuda_problem(device)):
        raise CommandError(f"--device {name} cannot be checked: {problem}")
    return device


def _backend(device: torch.device) -> str:
    """The backend to force, which for `cuda` is the only way to reach its kernels."""
    return device.type if device.type in selection.NAMES else "reference"


def _result(check: Check, device: torch.device) -> dict[str, str]:
    """A call without a kernel is checked as users would get it: on `reference`, on the device."""
    result = {"name": check.name, "backend": _backend(device)}
    torch.manual_seed(0)
    try:
        try:
            check.run(device, mx.backend(result["backend"]))
        except mx.CapabilityError as refusal:
            result |= {"backend": "reference", "fallback": str(refusal).partition(". Remove")[0]}
            check.run(device, mx.backend("reference"))
    except Departure as departure:
        return result | {"status": "departs", "detail": str(departure)}
    except Exception as error:  # a vendor's kernel may raise anything
        return result | {"status": "failed", "detail": f"{type(error).__name__}: {error}"}
    return result | {"status": "passed"}


def run(options: argparse.Namespace) -> int:
    device = _device(options.device or "cpu")
    suites = {name: [c for c in suite() if (options.only or "") in c.name] for name, suite in SUITES.items()}
    if not any(suites.values()):
        raise CommandError(f"no check has {options.only!r} in its name. Try one of {', '.join(SUITES)}.")
    print(f"{device}: {machine.device_name(device)}\n", flush=True)
    results, rows = [], []
    for name, checks in suites.items():
        found = [_result(check, device) for check in checks]
        counts = collections.Counter(result[key] for result in found for key in ("status", "backend"))
        rows.append([name, *(str(counts[key]) for key in (*_STATUSES, "reference"))])
        results += found
    print(table(["checks", *_STATUSES, "ran on reference"], rows))
    for name, count in collections.Counter(r["detail"] for r in results if r["status"] == "departs").items():
        print(f"Known departure, {name}: {count} checks")
    for result in results:
        if result["status"] == "failed":
            print(f"FAILED {result['name']}: {result['detail']}")
    failed = any(result["status"] == "failed" for result in results)
    if options.json is not None:
        about = {
            "device": str(device),
            "device_name": machine.device_name(device),
            "versions": machine.versions(),
        }
        write_json(options.json, {**about, "ok": not failed, "checks": results})
    return int(failed)
