"""A training step of every built-in recipe, against the faster unquantized one."""

import mxarray as mx
from benchmarks import harness
from mxarray.cli import measures, steps
from mxarray.cli.layer import layer_around, synthetic_weights

_EXPERTS, _TOKENS, _K, _N = 8, 4096, 2048, 1408
_TARGET = 1.6
_TINY_NAMES = ["quartet", "quartet2"]


def measure(options: harness.Options) -> harness.Report:
    tokens, k, n = map(options.size, (_TOKENS, _K, _N))
    layer, rows = layer_around(synthetic_weights(_EXPERTS, k, n), tokens), []
    baselines = measures.baselines(layer)
    for name in _TINY_NAMES if options.tiny else mx.recipes.__all__:
        seconds = options.time(mxarray=steps.quantized(layer, getattr(mx.recipes, name)), **baselines)
        ours, faster = seconds.pop("mxarray"), min(seconds, key=seconds.__getitem__)
        baselines = {faster: baselines[faster]}
        theirs = f"{harness.milliseconds(seconds[faster])} in {faster}"
        rows.append(
            [name, harness.milliseconds(ours), theirs, harness.at_most(ours / seconds[faster], _TARGET)]
        )
    header = ["recipe", "mxarray", "unquantized", "mxarray / unquantized"]
    return harness.Report(f"Every recipe's step, G={_EXPERTS} T={tokens} K={k} N={n}", header, rows)


if __name__ == "__main__":
    harness.main(measure)
