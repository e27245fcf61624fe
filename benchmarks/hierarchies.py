"""HiF4 and dual-level MXFP4, which have kernels, and two scalings that run as a user's torch code."""

import functools
from collections.abc import Callable
from typing import ClassVar

import torch

import mxarray as mx
from benchmarks import harness
from mxarray.formats.scaling import Parts, Rounder

_INT4 = mx.Integer(4, symmetric=True)


class SharedMicroexponents(mx.Scaling):
    """MX6 (arXiv 2302.08007): each pair of values may halve the scale of its block."""

    parts: ClassVar = {"scale": mx.Part(mx.e8m0), "shift": mx.Part(1, span=2)}

    def choose(self, blocks: torch.Tensor, element: mx.Element) -> torch.Tensor:
        return blocks.abs().amax(-1) * 2.0**-element.emax

    def refine(self, blocks: torch.Tensor, scale: torch.Tensor, element: mx.Element) -> Parts:
        sizes = blocks.abs()
        return {"shift": torch.maximum(sizes[..., 0::2], sizes[..., 1::2]) < scale * 2.0**element.emax}

    def scales(self, parts: Parts) -> torch.Tensor:
        return parts["scale"] / (1 + parts["shift"])


class IntOrFloat(mx.Scaling):
    """IF4 (arXiv 2603.28765): each block holds E2M1 or INT4, whichever has the smaller error."""

    parts: ClassVar = {
        "scale": mx.Part(mx.Minifloat(4, 3, specials="nan", signed=False)),
        "is_int": mx.Part(1),
    }

    def choose(self, blocks: torch.Tensor, element: mx.Element) -> torch.Tensor:
        return blocks.abs().amax(-1) / 6

    def refine(self, blocks: torch.Tensor, scale: torch.Tensor, element: mx.Element) -> Parts:
        scaled = (blocks / scale).nan_to_num(0)
        rounded = (scaled * (7 / 6)).round().clamp(-7, 7) * (6 / 7), element.decode(element.encode(scaled))
        as_int, as_float = ((values - scaled).square().sum(-1) for values in rounded)
        return {"is_int": as_int < as_float}

    def encode(self, blocks: torch.Tensor, parts: Parts, round: Rounder) -> torch.Tensor:
        scaled = blocks / parts["scale"]
        return torch.where(parts["is_int"] == 1, round(scaled * (7 / 6), _INT4), round(scaled))

    def decode(self, codes: torch.Tensor, parts: Parts, element: mx.Element) -> torch.Tensor:
        values = torch.where(parts["is_int"] == 1, _INT4.decode(codes) * (6 / 7), element.decode(codes))
        return values * parts["scale"]


MX6 = mx.Format(mx.Integer(5, symmetric=True), 16, SharedMicroexponents())
IF4 = mx.Format(mx.e2m1, 16, IntOrFloat(), outer="tensor")


def quantizing(options: harness.Options) -> harness.Report:
    x = options.square(4096)
    copy, rows = functools.partial(torch.empty_like(x).copy_, x), []
    for name, format in {"hif4": mx.hif4, "mxfp4_dual": mx.mxfp4_dual, "MX6": MX6, "IF4": IF4}.items():
        seconds = options.time(
            rows=functools.partial(mx.quantize, x, format, -1),
            columns=functools.partial(mx.quantize, x, format, -2),
            decode=functools.partial(mx.dequantize, mx.quantize(x, format)),
            copy=copy,
        )
        ratios = [seconds[work] / seconds["copy"] for work in ("rows", "columns", "decode")]
        cells = [f"{ratio:.2f}x" for ratio in ratios]
        if format in (mx.hif4, mx.mxfp4_dual):
            cells[:2] = [harness.at_most(ratio, 4) for ratio in ratios[:2]]
        rows.append([name, *cells])
    header = ["format", "quantize, axis -1", "quantize, axis -2", "dequantize"]
    return harness.Report(f"Hierarchical scales, {len(x)}x{len(x)} bfloat16, over copy_", header, rows)


def projection(options: harness.Options) -> harness.Report:
    x, key = options.square(2048), mx.random.key(0)
    plain = mx.Recipe(mx.Dot(None, None), mx.Dot(None, None), mx.Dot(None, None))

    def step(recipe: mx.Recipe) -> Callable[[], object]:
        return lambda: mx.vjp(lambda x, w: mx.project(x, w, recipe=recipe, key=key), x, x)[1](x)

    seconds = options.time(hif4=step(mx.recipes.hif4), bfloat16=step(plain))
    row = [*map(harness.milliseconds, seconds.values()), f"{seconds['hif4'] / seconds['bfloat16']:.2f}x"]
    header = ["hif4", "bfloat16", "hif4 / bfloat16"]
    return harness.Report(f"project, forward and backward, {len(x)} cubed", header, [row])


if __name__ == "__main__":
    harness.main(quantizing, projection)
