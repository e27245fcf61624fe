"""The KL divergence of calibrated models, beside rounding to nearest and llm-compressor.

It downloads models and takes many minutes, so `python -m benchmarks` leaves it out.
"""

import argparse
import glob
import random
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import mxarray as mx
from mxarray.cli import language_model
from mxarray.nn import mixing
from mxarray.nn.batches import as_batches

WINDOW, CALIBRATION, HELD_OUT = 512, 16, 4


def _rotated(recipe: mx.Recipe, size: int) -> mx.Recipe:
    return recipe.replace(forward=recipe.forward.replace(rotation=mx.Hadamard(size)))


RECIPES = {
    "nvfp4": mx.recipes.nvfp4_w4a16,
    "mxfp4": mx.recipes.mxfp4_w4a16,
    "hif4": mx.Recipe.forward_only(None, mx.hif4),
    "nvfp4_w4a4": mx.recipes.nvfp4_w4a4,
    "nvfp4_w4a4_rotated": _rotated(mx.recipes.nvfp4_w4a4, 16),
    "mxfp4_w4a4": mx.recipes.mxfp4_w4a4,
    "mxfp4_w4a4_rotated": _rotated(mx.recipes.mxfp4_w4a4, 32),
}
CANDIDATES = [mx.Recipe.forward_only(None, f) for f in (mx.nvfp4, mx.mxfp6_e2m3, mx.per_axis(mx.int8))]


class Setting:
    """The second text is the Python licence's history and legal terms, which ships with the interpreter."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.tokenizer, self.model = language_model.load("--model", name, torch.float32)
        licence = (Path(argparse.__file__).parent / "LICENSE.txt").read_text("utf-8")
        first, second = self._windows("\n".join(topics.values())), self._windows(licence)
        self.calibration, self.texts = (
            first[:CALIBRATION],
            [first[CALIBRATION:][:HELD_OUT], second[:HELD_OUT]],
        )
        self.layers = [
            glob.escape(n) for n in language_model.layers(self.model, None, [], experts_first=True)
        ]
        self._exact = [self._predictions(self.model, text) for text in self.texts]

    def _windows(self, text: str) -> torch.Tensor:
        ids = torch.tensor(self.tokenizer(text[:100_000], verbose=False)["input_ids"])
        return ids[: len(ids) // WINDOW * WINDOW].view(-1, WINDOW)

    @staticmethod
    @torch.no_grad()
    def _predictions(model: Any, text: torch.Tensor) -> list[torch.Tensor]:
        return [torch.log_softmax(model(window, use_cache=False).logits, -1) for window in text.split(1)]

    def divergences(self, model: Any) -> list[float]:
        """In nats per token, on each text."""
        results = []
        for text, exact in zip(self.texts, self._exact, strict=True):
            pairs = zip(exact, self._predictions(model, text), strict=True)
            results.append(sum(float(q.sub_(p).mul_(p.exp()).sum()) for p, q in pairs) / -text.numel())
        return results

    def report(self, label: str, make: Callable[[], Any]) -> None:
        start, model = time.perf_counter(), make()
        seconds = time.perf_counter() - start
        print(
            f"{label:36} KL {', '.join(f'{kl:.4f}' for kl in self.divergences(model))} in {seconds:.0f} s",
            flush=True,
        )
        if counts := [
            count
            for row in mx.nn.summary(model).rows
            if row.tokens and len(row.tokens) > 1
            for count in row.tokens
        ]:
            print(
                f"  tokens per expert: {min(counts)} to {max(counts)}, median "
                f"{sorted(counts)[len(counts) // 2]}"
            )


def ours(setting: Setting, name: str) -> None:
    model, recipe, layers = setting.model, RECIPES[name], setting.layers
    setting.report(f"{name}, nearest", lambda: mx.nn.convert(model, recipe, layers, frozen=True))
    setting.report(
        f"{name}, calibrated",
        lambda: mx.nn.calibrate(model, recipe, setting.calibration, layers, progress=False),
    )


def theirs(setting: Setting, scheme: str) -> None:
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    model = transformers.AutoModelForCausalLM.from_pretrained(setting.name, dtype=torch.float32)
    rows: Any = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in setting.calibration]
    recipe = GPTQModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])
    loader = torch.utils.data.DataLoader(rows)
    setting.report(
        f"llm-compressor {scheme}",
        lambda: oneshot(model=model, processor=setting.tokenizer, dataset=loader, recipe=recipe),
    )


def _random_mix(table: mixing.Table, bits: float, generator: random.Random) -> list[int]:
    """Random upgrades of the smallest mix, until no other fits."""
    groups, options = table.bits.shape
    choices, upgrades = [0] * groups, [(group, n) for group in range(groups) for n in range(1, options)]
    for group, option in generator.sample(upgrades, len(upgrades)):
        trial = [*choices[:group], max(option, choices[group]), *choices[group + 1 :]]
        choices = trial if table.bits_per_weight(trial) <= bits else choices
    return choices


def mixes(setting: Setting) -> None:
    start, batches = time.perf_counter(), as_batches("mixes", setting.calibration)
    table = mixing.table_of(setting.model, CANDIDATES, batches, setting.layers, (), None, False)
    print(f"scored in {time.perf_counter() - start:.0f} s")
    for bits in (5, 6):
        choices = [table.solve(bits), *(_random_mix(table, bits, random.Random(seed)) for seed in range(10))]
        models = (mx.nn.convert(setting.model, table.recipes(each), frozen=True) for each in choices)
        chosen, *others = (setting.divergences(model) for model in models)
        sizes = [table.bits_per_weight(each) for each in choices]
        best = [min(column) for column in zip(*others, strict=True)]
        print(
            f"{min(sizes):.3f} to {max(sizes):.3f} bits: chosen KL {chosen}, best of ten random {best}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "parts",
        nargs="+",
        choices=[*RECIPES, "mixes", "NVFP4A16", "MXFP4A16"],
        help="the last two are schemes of llm-compressor, which must be installed",
    )
    options = parser.parse_args()
    setting = Setting(options.model)
    for part in options.parts:
        if part == "mixes":
            mixes(setting)
        else:
            (ours if part in RECIPES else theirs)(setting, part)


if __name__ == "__main__":
    main()
