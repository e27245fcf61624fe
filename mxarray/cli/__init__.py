"""The `mxarray` command. A subcommand is a module with `add_arguments(parser)` and `run(options)`.

`run` may return an exit status.
"""

import sys
from collections.abc import Sequence

import mxarray
from mxarray.cli import compare, doctor, inspect, quantize, verify
from mxarray.cli.arguments import CommandError, Parser

_SUBCOMMANDS = {
    "compare": compare,
    "doctor": doctor,
    "inspect": inspect,
    "quantize": quantize,
    "verify": verify,
}


def _parser() -> Parser:
    parser = Parser(prog="mxarray", description="Low-precision arrays for PyTorch.")
    parser.add_argument("--version", action="version", version=mxarray.__version__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, module in _SUBCOMMANDS.items():
        module.add_arguments(subparsers.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, by default the process's own, and return its exit status."""
    try:
        options = _parser().parse_args(argv)
        return _SUBCOMMANDS[options.command].run(options) or 0
    except CommandError as error:
        print("mxarray: error:", *str(error).split(), file=sys.stderr)
        return 2
