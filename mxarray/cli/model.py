"""A language model's loss and divergence under each recipe, for `mxarray compare --model`."""

import argparse
import glob
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

import mxarray as mx
from mxarray.cli import measures
from mxarray.cli.arguments import CommandError
from mxarray.nn import conversion, experts

_WINDOW = 512


class Result(NamedTuple):
    recipe: str
    loss: float
    """Mean cross-entropy of the next token, in nats."""
    kl: float
    """Mean divergence of its predictions from the unquantized ones, in nats."""
    seconds: float
    layers: dict[str, float]
    """Each converted layer's SNR in decibels, on the unquantized model's input to it."""


class Report(NamedTuple):
    model: str
    text: str
    tokens: int
    dtype: str
    results: list[Result]
    """The unquantized model comes first."""


def _text(path: Path | None) -> str:
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CommandError(f"cannot read --text {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise CommandError(
            f"--text {path} is not UTF-8 text (byte {error.start}). Save it as UTF-8."
        ) from error


def _load(name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    try:
        import transformers
    except ImportError as error:
        raise CommandError("--model needs transformers. Install mxarray's models extra.") from error
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, trust_remote_code=False
        )
        return tokenizer, model.eval()
    except Exception as error:  # transformers, the hub client and safetensors each have their own
        raise CommandError(f"cannot load --model {name} as a causal language model: {error}") from error


def _windows(tokenizer: Any, text: str, count: int, longest: int) -> list[torch.Tensor]:
    # Far more characters than any tokenizer needs for them, so that a long file costs no more time.
    ids = tokenizer(text[: 64 * count], verbose=False)["input_ids"][:count]
    windows = [
        window[None] for window in torch.tensor(ids, dtype=torch.int64).split(longest) if len(window) > 1
    ]
    if not windows:
        raise CommandError(
            f"predicting needs at least 2 tokens, got {len(ids)}. Give a longer --text or more --tokens."
        )
    return windows


def _layers(model: Any, include: list[str] | None) -> list[str]:
    """By default the experts, or in a dense model every linear layer but the output head."""
    try:
        names = conversion.selected(model, include or "*", ())
    except ValueError as error:
        raise CommandError(str(error).replace("nn.convert: include=", "--include ")) from error
    if include:
        return names
    routed = [name for name in names if experts.is_experts(model.get_submodule(name))]
    names = routed or [
        name for name in names if model.get_submodule(name) is not model.get_output_embeddings()
    ]
    if not names:
        raise CommandError("this model has no experts, and no torch.nn.Linear but its head.")
    return names


def _logits(model: Any, windows: list[torch.Tensor], progress: Any) -> Iterator[tuple[torch.Tensor, float]]:
    for window in windows:
        start = time.perf_counter()
        logits = model(window, use_cache=False).logits[0, :-1]
        yield logits, time.perf_counter() - start
        progress.update()


def _scores(
    outputs: Any, exact: list[torch.Tensor], windows: list[torch.Tensor]
) -> tuple[float, float, float]:
    loss = kl = total_seconds = 0.0
    for (logits, seconds), wanted, window in zip(outputs, exact, windows, strict=True):
        q, p = logits.float().log_softmax(-1), wanted.float().log_softmax(-1)
        loss -= float(q.gather(-1, window[0, 1:, None]).sum())
        kl += float(torch.where(p.isfinite(), p.exp() * (p - q), 0).sum())
        total_seconds += seconds
    count = sum(window.shape[1] - 1 for window in windows)
    return loss / count, kl / count, total_seconds


@torch.no_grad()
def measure(options: argparse.Namespace, recipes: list[str]) -> Report:
    text, dtype = _text(options.text), options.dtype or "bfloat16"
    tokenizer, model = _load(options.model, getattr(torch, dtype))
    from tqdm import tqdm

    longest = min(_WINDOW, getattr(model.config, "max_position_embeddings", None) or _WINDOW)
    windows, names = (
        _windows(tokenizer, text, options.tokens or _WINDOW, longest),
        _layers(model, options.include),
    )
    seen: dict[str, Any] = {}

    def keep(name: str) -> Any:
        return lambda _, args, kwargs, out: seen.setdefault(name, (args, kwargs, out.clone())) and None

    torch.manual_seed(0)
    with tqdm(
        total=(len(recipes) + 1) * len(windows), desc="unquantized", unit="window", leave=False
    ) as progress:
        hooks = [
            model.get_submodule(name).register_forward_hook(keep(name), with_kwargs=True) for name in names
        ]
        # This pass and each recipe's pass for the SNRs also take the costs of first use out of the times.
        model(windows[0], use_cache=False)
        for hook in hooks:
            hook.remove()
        outputs = list(_logits(model, windows, progress))
        exact = [logits for logits, _ in outputs]
        results = [Result("unquantized", *_scores(outputs, exact, windows), {})]
        for recipe in recipes:
            progress.set_description(recipe)
            converted = mx.nn.convert(
                model, getattr(mx.recipes, recipe), [glob.escape(name) for name in names], frozen=True
            )
            layers = {
                name: measures.snr(out.float(), converted.get_submodule(name)(*args, **kwargs).float())
                for name, (args, kwargs, out) in seen.items()
            }
            results.append(
                Result(recipe, *_scores(_logits(converted, windows, progress), exact, windows), layers)
            )
            del converted
    origin = "Python's pydoc topics" if options.text is None else str(options.text)
    return Report(options.model, origin, sum(window.shape[1] for window in windows), dtype, results)
