"""Whole models against float. The two published ones are downloaded, except under --tiny."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers

import mxarray as mx
from benchmarks import harness, transformer

_GRANITE, _SMOLLM = "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M"
_HEADER = ["work", "baseline", "its time", "mxarray", "ratio"]
_TINY = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def _load(options: harness.Options, name: str, dtype: torch.dtype) -> Any:
    if not options.tiny:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    config = transformers.AutoConfig.for_model("granitemoe" if name == _GRANITE else "llama", **_TINY)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()  # type: ignore[no-untyped-call]


def _tokens(options: harness.Options, name: str, count: int) -> torch.Tensor:
    """English text, so that the experts are used as unevenly as they are in practice."""
    if options.tiny:
        return torch.arange(8)[None]
    from pydoc_data.topics import topics

    text = topics["execmodel"] + topics["exceptions"]
    ids: torch.Tensor = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    return ids[:, :count]


def _row(work: str, baseline: str, theirs: float, ours: float, target: float | None) -> list[str]:
    ratio = f"{ours / theirs:.2f}x" if target is None else harness.at_most(ours / theirs, target)
    return [work, baseline, harness.milliseconds(theirs), harness.milliseconds(ours), ratio]


def _steps(
    options: harness.Options,
    model: torch.nn.Module,
    loss: Callable[[Any], torch.Tensor],
    targets: dict[str, float],
) -> list[list[str]]:
    """Every linear layer is converted. Each contender has parameters and an optimizer of its own."""
    models = {name: mx.nn.convert(copy.deepcopy(model), getattr(mx.recipes, name)) for name in targets}
    steps = {
        name: transformer.training_step(each, loss) for name, each in {"float32": model, **models}.items()
    }
    seconds = options.time(**steps)
    return [
        _row(name, "float32", seconds["float32"], seconds[name], target) for name, target in targets.items()
    ]


def small_step(options: harness.Options) -> harness.Report:
    model, x = transformer.small(options, False, torch.float32)
    rows = _steps(
        options, model, lambda each: each(x).square().mean(), {"mxfp8": 1.1, "nvfp4": 1.2, "quartet2": 1.5}
    )
    return harness.Report("A step with AdamW: 4 layers of width 256, 16 x 128 tokens", _HEADER, rows)


def smollm_step(options: harness.Options) -> harness.Report:
    model, ids = _load(options, _SMOLLM, torch.float32).train(), _tokens(options, _SMOLLM, 256)
    rows = _steps(options, model, lambda each: each(ids, labels=ids).loss, {"mxfp8": 1.08, "nvfp4": 1.15})
    return harness.Report("A step with AdamW: SmolLM2-135M, 256 tokens", _HEADER, rows)


def _frozen(model: Any) -> Any:
    """All linear layers, the head among them, and the experts. The routers stay in float."""
    return mx.nn.convert(model, mx.recipes.w4a8, exclude="*.router", frozen=True)


def _generate(model: Any, prompt: torch.Tensor, count: int, **settings: object) -> None:
    model.generate(prompt, min_new_tokens=count, max_new_tokens=count, do_sample=False, **settings)


@torch.no_grad()
def generation(options: harness.Options) -> harness.Report:
    model, prompt = _load(options, _GRANITE, torch.bfloat16), _tokens(options, _GRANITE, 4)
    count = 2 if options.tiny else 32
    models = {"bfloat16": model, "w4a8": _frozen(model)}
    seconds = options.time(
        **{name: functools.partial(_generate, each, prompt, count) for name, each in models.items()}
    )
    rows = [_row("frozen w4a8", "bfloat16", seconds["bfloat16"] / count, seconds["w4a8"] / count, 0.6)]
    return harness.Report(
        f"Granite generates {count} tokens after a prompt of 4: time per token", _HEADER, rows
    )


@torch.no_grad()
def compiled_generation(options: harness.Options) -> harness.Report:
    """Compiling the two models takes several minutes."""
    model, prompt = _load(options, _GRANITE, torch.bfloat16), _tokens(options, _GRANITE, 4)
    count, config = 2 if options.tiny else 32, transformers.CompileConfig(fullgraph=True, mode="default")
    vars(config)["_compile_all_devices"] = True  # or transformers compiles only on a GPU
    work = {"eager": functools.partial(_generate, model, prompt, count)}
    for name, each in {"bfloat16": copy.deepcopy(model), "w4a8": _frozen(model)}.items():
        work[name] = functools.partial(
            _generate, each, prompt, count, cache_implementation="static", compile_config=config
        )
    seconds = {name: total / count for name, total in options.time(**work).items()}
    rows = [
        _row("frozen w4a8", "compiled bfloat16", seconds["bfloat16"], seconds["w4a8"], None),
        _row("frozen w4a8", "eager bfloat16", seconds["eager"], seconds["w4a8"], None),
    ]
    return harness.Report("The same under torch.compile, with a static cache", _HEADER, rows)


@torch.no_grad()
def prefill(options: harness.Options) -> harness.Report:
    ids = _tokens(options, _GRANITE, 512)
    floats = {name: _load(options, _GRANITE, getattr(torch, name)) for name in ("float32", "bfloat16")}
    models = floats | {f"w4a8 in {name}": _frozen(model) for name, model in floats.items()}
    work = {name: functools.partial(model, ids, logits_to_keep=1) for name, model in models.items()}
    first = options._replace(repeats=1).time(**{name: work[name] for name in floats})
    faster = min(first, key=first.__getitem__)  # the other can take ten times as long
    seconds = options.time(**{name: f for name, f in work.items() if name == faster or name not in floats})
    rows = [_row(name, faster, seconds[faster], seconds[name], 1.0) for name in seconds if name != faster]
    return harness.Report("Granite, frozen: a prefill of 512 tokens", _HEADER, rows)


if __name__ == "__main__":
    harness.main(small_step, smollm_step, generation, compiled_generation, prefill)
