"""What a model holds in low precision, and what really runs so."""

import functools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import attrs
import torch

from mxarray.analysis import tables
from mxarray.analysis.measure import quantizer_name
from mxarray.core.errors import describe
from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand
from mxarray.core.torch_internals import Observer, Operator, storage_id, tree_leaves
from mxarray.formats import Request
from mxarray.nn import attending, projecting
from mxarray.nn.packed import Packed
from mxarray.nn.weights import LOOKUPS, Slot, Weight, held, matrices, slots_of
from mxarray.training import observing
from mxarray.training.recipe import Recipe

_PRODUCTS = frozenset(
    ["mm", "bmm", "mv", "addmm", "addbmm", "addmv", "baddbmm", "linear", "matmul", "einsum", "convolution"]
) | {
    "_grouped_mm",
    "_trilinear",
    "_native_multi_head_attention",
    "_transformer_encoder_layer_fwd",
    "mkldnn_rnn_layer",
}


class Row(NamedTuple):
    """One weight. `ran` is None without an example, and else "quantized", "float", "both" or "no"."""

    layer: str
    shape: tuple[int, ...]
    recipe: str | None
    frozen: bool
    nbytes: int
    covered: bool
    ran: str | None
    tokens: tuple[int, ...] | None
    """How many tokens each expert, or a dense layer, was calibrated on."""


@attrs.frozen(eq=False, repr=False)
class ModelSummary:
    """From `mx.nn.summary`. It prints as a table."""

    rows: tuple[Row, ...]
    share: float
    """The share of the listed weights' values whose forward product is quantized."""
    nbytes: int
    """The bytes of all parameters, buffers and packed weights."""
    attention: dict[str, str]
    """The recipe of each layer whose attention is converted."""

    def _table(self) -> tables.Rows:
        has_run, is_calibrated = any(row.ran for row in self.rows), any(row.tokens for row in self.rows)
        body = [
            [
                row.layer,
                " x ".join(map(str, row.shape)),
                (row.recipe or "-") + ", frozen" * row.frozen,
                f"{row.nbytes:,}",
                "yes" if row.covered else "no",
                *([row.ran or ""] if has_run else []),
                *([_token_range(row.tokens)] if is_calibrated else []),
            ]
            for row in self.rows
        ]
        return [
            [
                "layer",
                "shape",
                "recipe",
                "bytes",
                "quantized",
                *["ran"] * has_run,
                *["calibration tokens"] * is_calibrated,
            ],
            *body,
        ]

    def _total(self) -> str:
        share = math.floor(self.share * 1000) / 1000  # 100% must mean all
        total = f"{share:.1%} of the weights are quantized. The model holds {self.nbytes:,} bytes."
        counts = [f"{name} in {count} layers" for name, count in Counter(self.attention.values()).items()]
        return f"{total} Attention is {' and '.join(counts) or 'not converted'}."

    def __repr__(self) -> str:
        return f"{tables.as_text(self._table())}\n{self._total()}"

    def _repr_html_(self) -> str:
        return tables.card("Summary", self._total(), self._table())


def _token_range(tokens: tuple[int, ...] | None) -> str:
    return " to ".join(f"{count:,}" for count in sorted({min(tokens), max(tokens)})) if tokens else ""


def _listed(model: torch.nn.Module) -> Iterator[Weight]:
    """Every matrix and table. One that is tied to a weight that can be converted appears as that."""
    modules = list(model.named_modules())
    seen = {id(module._parameters.get(s.attribute)) for _, module in modules for s in slots_of(module)}
    for name, module in modules:
        yield from (Weight(name, module, slot) for slot in slots_of(module))
        others = {"weight": held(module, "weight")} if isinstance(module, LOOKUPS) else matrices(module)
        for attribute, w in others.items():
            is_part = any(attribute.startswith(slot.attribute) for slot in slots_of(module))
            if not is_part and id(w) not in seen:
                seen.add(id(w))
                yield Weight(name, module, Slot(attribute, None))


def _rule(weight: Weight) -> projecting.Rule | None:
    return weight.rule if any(weight.slot.attribute == s.attribute for s in slots_of(weight.module)) else None


def _name(rule: projecting.Rule) -> str:
    """A recipe without a name shows the quantizers of its input and its weight."""
    if (name := projecting.rule_name(rule)) != "custom" or not isinstance(rule, Recipe):
        return name
    return " x ".join(
        "float" if q is None else quantizer_name(q) for q in (rule.forward.lhs, rule.forward.rhs)
    )


def _is_covered(rule: projecting.Rule | None) -> bool:
    return rule.forward.rhs is not None if isinstance(rule, Recipe) else rule is not None


class _Run(Observer):
    """Sees each product of a layer, and each of torch's own that a weight goes into outside the layers."""

    def __init__(self, weights: list[Weight]) -> None:
        super().__init__()
        self.converted: set[tuple[torch.nn.Module, str]] = set()
        self.in_float: set[int] = set()
        # Holding a tensor keeps the number of its storage from being used again.
        self._derived = {
            storage_id(w): (w, frozenset([id(w)]))
            for w in (each.held for each in weights)
            if isinstance(w, torch.Tensor)
        }

    def watch(self, module: torch.nn.Module, attribute: str) -> observing.Observers:
        self.converted.add((module, attribute))
        return lambda: _ignore

    def __torch_dispatch__(self, func: Operator, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if observing.CURRENT.get() is not None:
            return result
        inputs = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.ndim > 1]
        found = [self._derived[storage_id(t)][1] for t in inputs if storage_id(t) in self._derived]
        sources, name = frozenset[int]().union(*found), func.overloadpacket.__name__
        if len(found) < len(inputs):
            self.in_float |= sources if name in _PRODUCTS else set()
        elif sources and "embedding" not in name and "index" not in name:
            outputs = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
            self._derived |= {
                storage_id(t): (t, sources) for t in outputs if storage_id(t) not in self._derived
            }
        return result

    def outcome(self, weight: Weight) -> str:
        has_run = (weight.module, weight.slot.attribute) in self.converted
        in_float = id(weight.module._parameters.get(weight.slot.attribute)) in self.in_float
        if has_run and _is_covered(weight.rule):
            return "both" if in_float else "quantized"
        return "float" if has_run or in_float else "no"


def _ignore(name: str, x: torch.Tensor, request: Request, result: Operand, groups: Groups | None) -> None:
    pass


def _run(model: torch.nn.Module, weights: list[Weight], args: Any, kwargs: Mapping[str, Any]) -> _Run:
    run, watchers = _Run(weights), dict(observing.WATCHERS)
    modes = {module: module.training for module in model.modules()}
    for module in {weight.module for weight in weights}:
        observing.WATCHERS[module] = functools.partial(run.watch, module)
    try:
        with (
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
            torch.compiler.set_stance("force_eager"),
            run,
        ):
            model.eval()(*args, **kwargs)
    finally:
        observing.WATCHERS.clear()
        observing.WATCHERS.update(watchers)
        for module, mode in modes.items():
            module.training = mode
    return run


def summary(model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> ModelSummary:
    """Each weight's recipe and bytes, and the share of the weights that is quantized.

    With further arguments, it calls the model on them once, in evaluation mode, and shows which weights were
    multiplied in low precision, which in floating point, and which not at all. The result prints as a table,
    and has `rows`, `share`, `nbytes` and `attention`.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"nn.summary: model must be a torch.nn.Module, got {describe(model)}.")
    weights = list(_listed(model))
    run = _run(model, weights, args, kwargs) if args or kwargs else None
    rows = []
    for weight in weights:
        w, rule, ran = weight.held, _rule(weight), None if run is None else run.outcome(weight)
        frozen, name = isinstance(w, Packed), None if rule is None else _name(rule)
        nbytes, covered = (
            (w.value if frozen else w).nbytes,
            _is_covered(rule) and ran not in ("float", "both"),
        )
        rows.append(
            Row(
                weight.label, tuple(w.shape), name, frozen, nbytes, covered, ran, w.tokens if frozen else None
            )
        )
    sizes = [math.prod(row.shape) for row in rows]
    share = sum(size for size, row in zip(sizes, rows, strict=True) if row.covered) / max(sum(sizes), 1)
    nbytes = sum(t.nbytes for t in (*model.parameters(), *model.buffers()))
    return ModelSummary(tuple(rows), share, nbytes, attending.recipes_of(model))
