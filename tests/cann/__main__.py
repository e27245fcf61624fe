"""Run a module with the double loaded."""

import argparse
import runpy
import sys

from tests.cann import loader

parser = argparse.ArgumentParser(prog="python -m tests.cann", description=__doc__)
parser.add_argument("--chip", choices=loader.SOC_NAMES, default="950")
parser.add_argument("--cann", choices=loader.RELEASES, default="9.2", help="the CANN release")
parser.add_argument("-m", dest="command", nargs=argparse.REMAINDER, help="the module and its arguments")
arguments = parser.parse_args()
if not arguments.command:
    parser.error("name a module to run, as in: -m pytest tests/npu")

loader.load(arguments.chip, arguments.cann)
sys.argv = arguments.command
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
