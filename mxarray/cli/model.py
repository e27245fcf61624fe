"""A language model's loss and divergence under each recipe, for `mxarray compare --model`."""

import argparse
import functools
import glob
import inspect
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import mxarray as mx
from mxarray.cli import checkpoint, devices, language_model, measures
from mxarray.cli.arguments import CommandError
from mxarray.core.torch_internals import tree_map
from mxarray.nn.weights import is_experts

_AS_LOADED = "transformers"
AS_STORED = "as stored"
CACHE_FORMATS = {
    name: each
    for name in mx.__all__
    if isinstance(each := getattr(mx, name), mx.Format) and not each.covers_matrix
}
CACHE_FORMATS |= {
    "fp8": mx.per_axis(mx.e4m3),
    "int8": mx.per_axis(mx.int8),
    "int4": mx.per_block(mx.int4, 32),
}


class Result(NamedTuple):
    recipe: str
    loss: float
    """Mean cross-entropy of the next token, in nats."""
    kl: float
    """Mean divergence of its predictions from the unquantized ones, in nats."""
    seconds: float
    layers: dict[str, float]
    """Each converted layer's SNR in decibels, on the unquantized model's input to it."""
    untiled: bool = False
    """Whether NVFP4 weights were in 1 x 16 blocks, as they are served, in place of the recipe's tiles."""


class Report(NamedTuple):
    model: str
    text: str
    tokens: int
    dtype: str
    results: list[Result]
    """The unquantized model comes first."""
    device: str
    device_name: str
    baseline: str
    """What ran the unquantized model on the device."""
    exact_dtype: str
    """That of the unquantized model on the CPU, which the divergences and SNRs are measured against."""
    not_applied: list[str] | None = None
    """For a quantized checkpoint, whose decoded weights stand for the unquantized model: the config keys that
    its own row goes without."""


class _LayerCall(NamedTuple):
    args: tuple[object, ...]
    kwargs: dict[str, object]
    out: torch.Tensor


def _logits(
    model: Any,
    windows: list[torch.Tensor],
    device: torch.device,
    progress: Any,
    cache: mx.Format | None = None,
) -> Iterator[tuple[torch.Tensor, float]]:
    """Each window's logits on the CPU, and the time of its forward pass without the copies."""
    argument = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    for window in windows:
        ids = window.to(device)
        devices.synchronize(device)
        start = time.perf_counter()
        past = None if cache is None else mx.nn.KVCache(cache, model.config)
        logits = model(
            ids, **({"use_cache": False} if past is None else {"use_cache": True, argument: past})
        ).logits[0, :-1]
        if past is not None and not past.nbytes:
            raise CommandError("--kv-cache needs a model that uses the cache that it is given. Leave it out.")
        devices.synchronize(device)
        seconds = time.perf_counter() - start
        yield logits.cpu(), seconds
        progress.update()


def _scores(
    outputs: Any, exact: list[torch.Tensor], windows: list[torch.Tensor]
) -> tuple[float, float, float]:
    loss = kl = total_seconds = 0.0
    for (logits, seconds), wanted, window in zip(outputs, exact, windows, strict=True):
        q, p = logits.float().log_softmax(-1), wanted.float().log_softmax(-1)
        loss -= float(q.gather(-1, window[0, 1:, None]).sum())
        kl += measures.divergence(p, q)
        total_seconds += seconds
    count = sum(window.shape[1] - 1 for window in windows)
    return loss / count, kl / count, total_seconds


def _layer_calls(model: torch.nn.Module, names: list[str], window: torch.Tensor) -> dict[str, _LayerCall]:
    seen: dict[str, _LayerCall] = {}

    def keep(
        name: str, _: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object], out: torch.Tensor
    ) -> None:
        seen.setdefault(name, _LayerCall(args, kwargs, out.clone()))

    hooks = [
        model.get_submodule(name).register_forward_hook(functools.partial(keep, name), with_kwargs=True)
        for name in names
    ]
    model(window, use_cache=False)
    for hook in hooks:
        hook.remove()
    return seen


def _layer_snr(layer: torch.nn.Module, call: _LayerCall, device: torch.device, dtype: torch.dtype) -> float:
    def moved(value: object) -> object:
        if not isinstance(value, torch.Tensor) or device.type == "cpu":
            return value
        return (value.to(dtype) if value.is_floating_point() else value).to(device)

    args, kwargs = tree_map(moved, (call.args, call.kwargs))
    return measures.snr(call.out.float(), layer(*args, **kwargs).cpu().float())


def _placed(model: torch.nn.Module, device: torch.device) -> tuple[torch.nn.Module, str]:
    """The unquantized model on an accelerator, and what runs it."""
    model = model.to(device)
    routed = [glob.escape(name) for name, module in model.named_modules() if is_experts(module)]
    if device.type != "npu" or not routed:
        return model, _AS_LOADED
    # transformers would call torch._grouped_mm, which an Ascend does not have.
    plain = mx.Dot(None, None)
    return mx.nn.convert(model, mx.Recipe(plain, plain, plain), routed), "transformers with mx.grouped_matmul"


@torch.no_grad()
def measure(options: argparse.Namespace, recipes: list[str], device: torch.device) -> Report:
    text, dtype_name, on_cpu = (
        language_model.text("--text", options.text),
        options.dtype or "bfloat16",
        device.type == "cpu",
    )
    dtype, exact_name = getattr(torch, dtype_name), dtype_name if on_cpu else "float32"
    tokenizer, model = language_model.load("--model", options.model, getattr(torch, exact_name))
    from tqdm import tqdm

    ids = language_model.token_ids(tokenizer, text, options.tokens or language_model.WINDOW)
    if len(ids) < 2:
        raise CommandError(
            f"predicting needs at least 2 tokens, got {len(ids)}. Give a longer --text or more --tokens."
        )
    windows = language_model.windows(model, ids)
    names = language_model.layers(model, options.include, [], experts_first=True)
    torch.manual_seed(0)
    stored, not_applied = checkpoint.as_stored(options.model, dtype)
    attentions, caches = (list(dict.fromkeys(given or ())) for given in (options.attention, options.kv_cache))
    passes = len(recipes) + len(attentions) + len(caches) + (1 if on_cpu else 2) + (stored is not None)
    with tqdm(total=passes * len(windows), desc="unquantized", unit="window", leave=False) as progress:
        # This pass and each recipe's pass for the SNRs also take the costs of first use out of the times.
        seen = _layer_calls(model, names if recipes else [], windows[0])
        outputs = list(_logits(model, windows, devices.CPU, progress))
        exact, baseline = [logits for logits, _ in outputs], _AS_LOADED
        if not on_cpu:
            if dtype_name != exact_name:  # a cast would also round the buffers that loading keeps in float32
                del model
                model = language_model.load("--model", options.model, dtype)[1]
            model, baseline = _placed(model, device)
            model(windows[0].to(device), use_cache=False)
            outputs = list(_logits(model, windows, device, progress))
        results = [Result("unquantized", *_scores(outputs, exact, windows), {})]
        if stored is not None:
            stored.to(device)(windows[0].to(device), use_cache=False)
            scores = _scores(_logits(stored, windows, device, progress), exact, windows)
            results.append(Result(AS_STORED, *scores, {}))
        for recipe in recipes:
            progress.set_description(recipe)
            served = language_model.without_tiles(getattr(mx.recipes, recipe))
            converted = mx.nn.convert(model, served, language_model.patterns(names), frozen=True)
            layers = {
                name: _layer_snr(converted.get_submodule(name), call, device, dtype)
                for name, call in seen.items()
            }
            scores = _scores(_logits(converted, windows, device, progress), exact, windows)
            results.append(Result(recipe, *scores, layers, served != getattr(mx.recipes, recipe)))
            del converted
        rows = [(f"attention {name}", getattr(mx.attention_recipes, name), None) for name in attentions]
        for name, attention, cache in rows + [
            (f"KV cache {name}", None, CACHE_FORMATS[name]) for name in caches
        ]:
            progress.set_description(name)
            try:
                converted = model if attention is None else mx.nn.convert(model, None, attention=attention)
                next(
                    _logits(converted, [windows[0][:, :33]], device, progress, cache)
                )  # the costs of first use
                scores = _scores(_logits(converted, windows, device, progress, cache), exact, windows)
            except ValueError as error:
                raise CommandError(f"{name}: {error}") from error
            results.append(Result(name, *scores, {}))
    return Report(
        model=options.model,
        text="Python's pydoc topics" if options.text is None else str(options.text),
        tokens=sum(window.shape[1] for window in windows),
        dtype=dtype_name,
        results=results,
        device=str(device),
        device_name=devices.name_of(device),
        baseline=baseline,
        exact_dtype=exact_name,
        not_applied=None if stored is None else not_applied,
    )
