"""A training step of `mx.project` against the faster unquantized `torch._grouped_mm` step."""

from typing import NamedTuple

import torch

import mxarray as mx
from benchmarks import harness
from mxarray.cli import measures, steps
from mxarray.cli.layer import layer_around, synthetic_weights


class Case(NamedTuple):
    recipe: str
    experts: int
    tokens: int
    k: int
    n: int
    target: float
    is_skewed: bool = True


CASES = [
    Case("mxfp8", experts=8, tokens=4096, k=2048, n=1408, target=1.2),
    Case("w4a8", experts=8, tokens=4096, k=2048, n=1408, target=1.2),
    Case("mxfp4", experts=8, tokens=4096, k=2048, n=1408, target=0.85),
    Case("nvfp4", experts=8, tokens=4096, k=2048, n=1408, target=1.5),
    Case("mxfp8", experts=32, tokens=3584, k=1024, n=1024, target=1.4),
    Case("w4a8", experts=32, tokens=3584, k=1024, n=1024, target=1.4),
    Case("mxfp8", experts=256, tokens=8192, k=1024, n=1024, target=1.4, is_skewed=False),
    Case("w4a8", experts=256, tokens=8192, k=1024, n=1024, target=1.4, is_skewed=False),
]


_HEADER = ["work", "stored", "empty", "mxarray", "unquantized", "mxarray / unquantized"]


def _row(case: Case, w: torch.Tensor, options: harness.Options) -> list[str]:
    tokens, (_, k, n) = options.size(case.tokens), w.shape
    layer = layer_around(w, tokens)
    if not case.is_skewed:
        layer = layer._replace(groups=harness.uniform_routing(case.experts, tokens))
    quantized = steps.quantized(layer, getattr(mx.recipes, case.recipe))
    seconds = options.time(mxarray=quantized, **measures.baselines(layer))
    ours, faster = seconds.pop("mxarray"), min(seconds, key=seconds.__getitem__)
    return [
        f"{case.recipe}, G={case.experts} T={tokens} K={k} N={n}",
        "[G,K,N]" if w.is_contiguous() else "[G,N,K]",
        str(layer.groups.counts.tolist().count(0)),
        harness.milliseconds(ours),
        f"{harness.milliseconds(seconds[faster])} in {faster}",
        harness.at_most(ours / seconds[faster], case.target),
    ]


def _weights(case: Case, options: harness.Options) -> torch.Tensor:
    return synthetic_weights(case.experts, options.size(case.k), options.size(case.n))


def measure(options: harness.Options) -> harness.Report:
    rows = []
    for case in CASES:
        w = _weights(case, options)
        rows += [_row(case, w, options), _row(case, w.contiguous(), options)]
    return harness.Report("Forward and backward, against torch._grouped_mm", _HEADER, rows)


if __name__ == "__main__":
    harness.main(measure)
