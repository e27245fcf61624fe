"""What the benchmarks share. A benchmark is a function from `Options` to a `Report`."""

import argparse
import platform
from collections.abc import Callable
from typing import NamedTuple

import llvmlite.binding
import torch

import mxarray as mx
from mxarray.cli.arguments import positive_int
from mxarray.cli.measures import median_seconds
from mxarray.cli.table import table


class Options(NamedTuple):
    repeats: int
    tiny: bool

    def size(self, full: int) -> int:
        """A dimension of the problem: `full`, or a small multiple of 32 under --tiny."""
        return max(full // 1024, 1) * 32 if self.tiny else full

    def square(self, full: int) -> torch.Tensor:
        """A Gaussian bfloat16 matrix."""
        return torch.randn(
            self.size(full), self.size(full), generator=torch.Generator().manual_seed(0)
        ).bfloat16()

    def time(self, **work: Callable[[], object]) -> dict[str, float]:
        """Median seconds of each function, over interleaved repeats after a warm-up."""
        return median_seconds(work, self.repeats)


class Report(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def uniform_routing(experts: int, tokens: int) -> mx.Groups:
    """Each token picks an expert at random."""
    choices = torch.randint(experts, (tokens,), generator=torch.Generator().manual_seed(0))
    return mx.Groups.from_counts(choices.bincount(minlength=experts))


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms"


def at_most(value: float, target: float, unit: str = "x") -> str:
    return f"{value:.2f}{unit} ({'meets' if value <= target else 'MISSES'} <= {target:g})"


def at_least(value: float, target: float, unit: str = "x") -> str:
    return f"{value:.2f}{unit} ({'meets' if value >= target else 'MISSES'} >= {target:g})"


def main(*benchmarks: Callable[[Options], Report]) -> None:
    parser = argparse.ArgumentParser(description="Time mxarray beside its baselines.")
    parser.add_argument("--repeats", type=positive_int, default=7, help="timed runs (default: %(default)s)")
    parser.add_argument("--tiny", action="store_true", help="check the scripts; the figures mean nothing")
    options = Options(**vars(parser.parse_args()))
    print(
        f"{platform.machine()} {llvmlite.binding.get_host_cpu_name()}, {torch.get_num_threads()} threads, "
        f"torch {torch.__version__}, medians of {options.repeats}"
    )
    for benchmark in benchmarks:
        report = benchmark(options)
        print(f"\n{report.title}\n{table(report.header, report.rows)}", flush=True)
