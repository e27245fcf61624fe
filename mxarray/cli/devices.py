"""The `--device` option: opening a device, naming it and waiting for it."""

import argparse

import torch

from mxarray.cli import machine
from mxarray.cli.arguments import CommandError, Once

CPU = torch.device("cpu")


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", action=Once, help="cpu, npu, npu:1, cuda, mps, ... (default: cpu)")


def _check_index(device: torch.device) -> None:
    """Before any use: torch_npu crashes at exit once it has been asked for a device that is not there."""
    if device.index and device.type != "cpu":
        count = torch.get_device_module(device).device_count()
        if device.index >= count:
            raise IndexError(
                f"the index must be below the number of {device.type} devices, which is {count}."
            )


def opened(name: str | None) -> torch.device:
    """The device that the option names, made the current one of its type."""
    if name is None:
        return CPU
    if name.startswith("npu") and (problem := machine.npu_problem()):
        raise CommandError(problem)
    try:
        _check_index(torch.device(name))
        device = torch.zeros(1).to(name).cpu().to(name).device
        if device.index:
            torch.get_device_module(device).set_device(device)
    except Exception as error:  # each kind of device has its own
        raise CommandError(f"--device {name} cannot be used here: {error}") from error
    return device


def name_of(device: torch.device) -> str:
    """The product name. A driver that cannot give one may still compute."""
    try:
        return machine.device_name(device)
    except Exception as error:
        return " ".join(f"unknown ({type(error).__name__}: {error})".split())


def synchronize(device: torch.device) -> None:
    """Wait for everything that was launched, and raise its errors."""
    if device.type == "mps":
        torch.mps.synchronize()
    elif device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


def answers(device: torch.device) -> bool:
    """Whether the device still computes. Some faults leave it unusable for the rest of the process."""
    for _ in range(2):  # the first try may meet an error that was still on its way
        try:
            synchronize(device)
            if (torch.tensor([3.0, 5.0]).to(device) * 7).tolist() == [21, 35]:
                return True
        except Exception:
            continue
    return False
