"""Run pytest with the cpu backend's kernels on an emulated Arm CPU. Other arguments go to pytest."""

import argparse
import contextlib
import sys

import pytest

from tests.arm.emulator import PACKAGES, Emulator, missing_programs
from tests.arm.plugin import OnArm

parser = argparse.ArgumentParser(prog="python -m tests.arm", description=__doc__, allow_abbrev=False)
parser.add_argument("--cpu", default="neoverse-n1", help="the default has sdot, and cortex-a72 lacks it")
options, for_pytest = parser.parse_known_args()
if missing := missing_programs():
    sys.exit(f"The Arm tests need {' and '.join(missing)}. On Debian or Ubuntu: apt install {PACKAGES}")

with contextlib.closing(Emulator(options.cpu)) as emulator:
    plugin = OnArm(emulator)
    plugin.install()
    # xdist's workers would run the kernels natively, so its options are refused.
    sys.exit(pytest.main(["-p", "no:xdist", *for_pytest], plugins=[plugin]))
