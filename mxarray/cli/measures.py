"""Accuracy, memory and time."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import attrs
import torch

from mxarray.cli import devices
from mxarray.cli.layer import Layer, layer_around, synthetic_weights
from mxarray.cli.steps import Results, Step, unquantized

K = TypeVar("K")

_HOPELESS = 5


def snr(exact: torch.Tensor, approximate: torch.Tensor) -> float:
    """The signal-to-noise ratio in decibels. It is computed on the CPU, since some devices lack float64."""
    exact, approximate = exact.cpu(), approximate.cpu()
    signal, noise = (
        torch.linalg.vector_norm(part, dtype=torch.float64) for part in (exact, approximate - exact)
    )
    return float(20 * torch.log10(signal / noise))


def run_counting_saved_bytes(step: Step) -> tuple[Results, int]:
    """A step's results, and the bytes that autograd holds for its backward pass.

    A view keeps its whole storage alive, so storages are counted, each once.
    """
    storages: dict[int, int] = {}

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    def forward(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            return step.forward(x, w)

    results = attrs.evolve(step, forward=forward)()
    return results, sum(storages.values())


def baselines(layer: Layer) -> dict[str, Step]:
    """The unquantized steps that could be the faster one, judged on a small layer.

    Without oneDNN's support for it, bfloat16 takes minutes where float32 takes a second.
    """
    seconds = median_seconds(unquantized(layer_around(synthetic_weights(1, 256, 256), 256)), 3)
    limit = _HOPELESS * min(seconds.values())
    return {name: step for name, step in unquantized(layer).items() if seconds[name] <= limit}


def median_seconds(
    work: Mapping[K, Callable[[], object]], repeats: int, device: torch.device = devices.CPU
) -> dict[K, float]:
    """The median time of each function, after one untimed call. It includes the wait for `device`.

    The functions take turns, so that a change in the machine's load or clock reaches them all.
    """
    for function in work.values():
        function()
    devices.synchronize(device)
    times: dict[K, list[float]] = {name: [] for name in work}
    for _ in range(repeats):
        for name, function in work.items():
            start = time.perf_counter()
            function()
            devices.synchronize(device)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples) for name, samples in times.items()}


def divergence(p: torch.Tensor, q: torch.Tensor) -> float:
    """The KL divergence of the log-probabilities `q` from `p`, summed over all tokens."""
    return float(torch.where(p.isfinite(), p.exp() * (p - q), 0).sum())
