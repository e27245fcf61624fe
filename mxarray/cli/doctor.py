"""Show the versions, the devices, and which formats run natively on them."""

import argparse

import torch

from mxarray.cli import machine
from mxarray.cli.table import table
from mxarray.primitives.backends import selection
from mxarray.testing import modes

_CUDA_NOTE = (
    "'native' holds only inside `with mx.backend('cuda')`, where the rest raises. Outside it, every call\n"
    "is emulated. Both were written without a run on a real card: `mxarray verify --device cuda`\n"
    "checks the kernels on this one, and with `--backend emulated` the emulation."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def _device(name: str) -> str:
    heading = f"{name}: {machine.device_name(torch.device(name))}"
    found = {mode.name: modes.refusals(selection.load(name), mode) for mode in modes.MODES}
    reasons = list(dict.fromkeys(reason for row in found.values() for reason in row.values() if reason))
    otherwise = "reference" if name == "cpu" else "emulated"
    rows = [
        [
            mode,
            *(
                f"{otherwise} [{reasons.index(reason) + 1}]" if reason else "native"
                for reason in row.values()
            ),
        ]
        for mode, row in found.items()
    ]
    notes = [f"[{number}] {reason}" for number, reason in enumerate(reasons, 1)]
    return "\n".join([heading, table(["mode", "quantize", *modes.FORMS], rows), *notes])


def _cuda() -> str:
    if problem := machine.cuda_problem(torch.device("cuda")):
        return f"cuda: {problem}"
    return f"{_device('cuda')}\n{_CUDA_NOTE}"


def run(options: argparse.Namespace) -> None:
    print(", ".join(f"{name} {version}" for name, version in machine.versions().items() if version))
    problem = machine.npu_problem()
    sections = [_device("cpu"), f"npu: {problem}" if problem else _device("npu")]
    print("", *sections, _cuda(), sep="\n\n")
