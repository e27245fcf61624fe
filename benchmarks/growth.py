"""How a training step's time and peak memory grow with ten times the tokens or the experts. Linux only."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import mxarray as mx
from benchmarks import harness
from mxarray.cli import steps
from mxarray.cli.layer import layer_around, synthetic_weights


def _step(experts: int, tokens: int, size: int) -> steps.Step:
    layer = layer_around(synthetic_weights(experts, size, size), tokens)
    return steps.quantized(layer._replace(groups=harness.uniform_routing(experts, tokens)), mx.recipes.mxfp8)


def _high_water() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def _peak_bytes(experts: int, tokens: int, size: int) -> int:
    """What a step adds to its inputs. It needs a new process, since freed results are kept for reuse."""
    _step(1, 32, 32)()
    step = _step(experts, tokens, size)
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    before = _high_water()
    step()
    return max(_high_water() - before, 1)


def measure(options: harness.Options) -> harness.Report:
    experts, tokens, size = 16, options.size(4096), options.size(1024)
    cases = {
        "base": (experts, tokens, size),
        "tokens": (experts, 10 * tokens, size),
        "experts": (10 * experts, tokens, size),
    }
    seconds, peaks, rows = options.time(**{name: _step(*case) for name, case in cases.items()}), {}, []
    for name, case in cases.items():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks[name] = pool.submit(_peak_bytes, *case).result()
        ratios = [harness.at_most(figures[name] / figures["base"], 11) for figures in (seconds, peaks)]
        figures = [harness.milliseconds(seconds[name]), f"{peaks[name] / 1e6:.0f} MB"]
        rows.append([f"G={case[0]} T={case[1]}", *figures, *ratios])
    header = ["work", "time", "peak memory", "growth of time", "growth of memory"]
    return harness.Report(f"An mxfp8 step with K = N = {size}", header, rows)


if __name__ == "__main__":
    harness.main(measure)
