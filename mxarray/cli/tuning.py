"""The part of `mxarray quantize` that uses a text: calibrating, mixing, and the held-out divergence."""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import torch

import mxarray as mx
from mxarray.cli import language_model, measures, model_report
from mxarray.cli.arguments import CommandError
from mxarray.nn import mixing
from mxarray.nn.batches import as_batches

TOKENS = 8192
_POINTS = 5
"""Budgets on the plotted curve."""


class Point(NamedTuple):
    bits: float
    kl: float


class Text:
    """Its first windows calibrate, and the next quarter as many are held out."""

    def __init__(self, options: argparse.Namespace, tokenizer: Any, model: Any) -> None:
        path, count = (
            options.calibrate if isinstance(options.calibrate, Path) else None,
            options.tokens or TOKENS,
        )
        ids = language_model.token_ids(
            tokenizer, language_model.text("--calibrate", path), count + min(count // 4, 2048)
        )
        held_out = min(len(ids) // 5, 2048)
        if held_out < 2:
            raise CommandError(
                f"calibrating needs at least 10 tokens, got {len(ids)}. Give a longer text or more --tokens."
            )
        self.calibration, self.held_out = (
            language_model.windows(model, part) for part in ids.split([len(ids) - held_out, held_out])
        )
        self._exact = [self._predictions(model, window) for window in self.held_out]
        self.description = f"{len(ids) - held_out:,} tokens of {path or 'pydoc'}, and {held_out:,} held out"

    @staticmethod
    @torch.no_grad()
    def _predictions(model: Any, window: torch.Tensor) -> torch.Tensor:
        return torch.log_softmax(model(window, use_cache=False).logits.float(), -1)

    def point(self, model: Any, names: list[str]) -> Point:
        """The bits per weight of these layers, and the divergence in nats per token."""
        total = 0.0
        for window, p in zip(self.held_out, self._exact, strict=True):
            total += measures.divergence(p, self._predictions(model, window))
        layers = set(names)
        rows = [
            row for row in mx.nn.summary(model).rows if layers & {row.layer, row.layer.rpartition(".")[0]}
        ]
        bits = 8 * sum(row.nbytes for row in rows) / sum(torch.Size(row.shape).numel() for row in rows)
        return Point(bits, total / sum(window.numel() for window in self.held_out))


def _nearest(model: Any, rules: dict[str, Any]) -> Any:
    return mx.nn.convert(model, rules, frozen=True) if any(rules.values()) else model


def _mix(
    options: argparse.Namespace, model: Any, candidates: list[Any], patterns: list[str], text: Text
) -> mixing.Table:
    batches = as_batches("--bits", text.calibration)
    return mixing.table_of(model, [*candidates, None], batches, patterns, (), None, True, options.bits)


class Tuned(NamedTuple):
    model: Any
    lines: list[str]
    curve: list[Point]
    points: dict[str, Point]

    def plot(self, figure: Any, options: argparse.Namespace) -> None:
        axes = figure.subplots()
        if self.curve:
            axes.plot(
                *zip(*self.curve, strict=True), ".-", color="gray", label="other budgets, rounded to nearest"
            )
        for label, point in self.points.items():
            axes.plot(*point, "o", label=label)
        axes.set(xlabel="bits per weight, with scales", ylabel="held-out KL (nats per token)", ylim=(0, None))
        axes.legend(frameon=False)
        model_report.save(figure, options.model, options.plot)


def tuned(
    options: argparse.Namespace, tokenizer: Any, model: Any, recipes: dict[str, mx.Recipe], names: list[str]
) -> Tuned:
    text, patterns, curve = Text(options, tokenizer, model), language_model.patterns(names), []
    rules: dict[str, Any] = dict.fromkeys(patterns, next(iter(recipes.values())))
    lines = [f"Text: {text.description}."]
    if options.bits is not None:
        table = _mix(options, model, list(recipes.values()), patterns, text)
        rules = table.recipes(table.solve(options.bits))
        if not any(rules.values()):
            raise CommandError(f"--bits {options.bits:g} leaves every layer unquantized. Give fewer.")
        counts = [
            f"{name} in {list(rules.values()).count(recipe)}"
            for name, recipe in (recipes | {"unquantized": None}).items()
        ]
        lines.append(f"Layers: {', '.join(counts)}.")
        low, high = (float(bits.sum()) / table.size for bits in table.bits[:, :-1].aminmax(dim=1))
        for bits in (
            torch.linspace(low, max(high, options.bits), _POINTS, dtype=torch.float64).tolist()
            if options.plot
            else ()
        ):
            curve.append(text.point(_nearest(model, table.recipes(table.solve(bits))), names))
    result = _nearest(model, rules)
    points = {"rounded to nearest": text.point(result, names)}
    if options.calibrate is not None:
        del result
        result = mx.nn.calibrate(model, rules, text.calibration)
        points["calibrated"] = text.point(result, names)
    lines += [
        f"Held-out KL, {label}: {point.kl:.4f} at {point.bits:.2f} bits per weight."
        for label, point in points.items()
    ]
    by_expert = [
        count for row in mx.nn.summary(result).rows if len(row.shape) == 3 for count in row.tokens or ()
    ]
    if by_expert:
        lines.append(
            f"Tokens per expert: {min(by_expert):,} to {max(by_expert):,}, median "
            f"{sorted(by_expert)[len(by_expert) // 2]:,}."
        )
    return Tuned(result, lines, curve, points)
