"""`mx.nn.calibrate`: GPTQ and static scales for a whole model."""

import contextlib
import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch

from mxarray.calibration import gptq, scales
from mxarray.checkpoints.shards import some_of
from mxarray.core.errors import check_flag
from mxarray.core.groups import wrap_ends
from mxarray.core.tensor import QuantizedTensor, evolve
from mxarray.formats import Quantizer
from mxarray.nn import conversion, projecting, selection, stages
from mxarray.nn.batches import Batch, as_batches
from mxarray.nn.packed import Packed
from mxarray.nn.selection import Patterns, Rules
from mxarray.nn.statistics import Collector, Place, Statistics
from mxarray.nn.weights import Weight, held, weights_of
from mxarray.primitives import layouts
from mxarray.training.fused import Fused
from mxarray.training.site import Site
from mxarray.training.static import Static
from mxarray.transforms.rules.join import concatenate

M = TypeVar("M", bound=torch.nn.Module)

_NAME = "nn.calibrate"
_MOST_AT_ONCE = 1 << 24
"""Weights and Hessian entries of the experts that are solved together."""


def progress_bar(items: Sequence[Any], description: str, unit: str, shown: bool) -> Iterable[Any]:
    from tqdm.auto import tqdm

    return tqdm(items, description, unit=unit, disable=not shown)  # type: ignore[no-any-return]


def _turn(packed: Packed) -> tuple[Any, torch.Tensor | None]:
    return packed.prepared.recipe.forward.rotation, packed.prepared.rotation_keys.get("forward")


def _searcher(packed: Packed) -> Quantizer | None:
    """The quantizer, if its scales are open to a search. A rule that a recipe has chosen stays."""
    weights = packed.prepared.recipe.forward.rhs
    if isinstance(weights, Fused):
        return weights.quantizer if weights.format.outer == "tensor" else None
    is_open = isinstance(weights, Quantizer) and weights.scale_rule in ("mse", weights.format.scale_rules[0])
    return weights.replace(rounding="nearest") if isinstance(weights, Quantizer) and is_open else None


class _Calibration:
    """`frozen` starts out rounded to nearest. `probed` is the float model, with collectors in its layers."""

    def __init__(self, model: torch.nn.Module, frozen: torch.nn.Module) -> None:
        self.collector = Collector()
        new = [w for w in weights_of(frozen) if isinstance(w.held, Packed)]
        new = [w for w in new if not isinstance(held(model.get_submodule(w.layer), w.slot.attribute), Packed)]
        if not new:
            raise ValueError(
                f"{_NAME}: needs float weights, but those chosen are frozen. Pass the model that they came "
                "from."
            )
        self.probed = conversion.probed(model, new, self.collector)
        self.weights = {(self.probed.get_submodule(w.layer), w.slot.attribute): w for w in new}
        self.notes: dict[str, list[str]] = defaultdict(list)
        self._largest: dict[str, torch.Tensor] = {}

    def _statistics(self, places: Iterable[Place]) -> dict[Place, Statistics]:
        found: dict[Place, Statistics] = {}
        for place in sorted(places, key=lambda place: self.collector.follows.get(place) != {None}):
            packed, leaders = self.weights[place].held, self.collector.follows.get(place, set())
            leader = next(iter(leaders)) if len(leaders) == 1 else None
            turn, shape = _turn(packed), packed.value.shape
            is_shared = leader in found and turn[1] is None and found[leader].turn == turn
            if leader is not None and is_shared and len(self.marks[leader]) == len(self.marks[place]):
                found[place] = found[leader]
            else:
                found[place] = Statistics(
                    shape[:-2].numel(), shape[-2], gptq.solver_device(packed.device), turn
                )
        return found

    def _matches(self, places: Iterable[Place]) -> bool:
        """Whether these weights have just had the inputs that they had in the whole pass."""
        pairs = [(self.marks.get(place, []), self.collector.marks.get(place, [])) for place in places]
        return all(
            len(a) == len(b) and all(math.isclose(x, y, rel_tol=1e-4) for x, y in zip(a, b, strict=True))
            for a, b in pairs
        )

    def _first_batch(self, runner: stages.Runner, block: stages.Block | None, places: list[Place]) -> None:
        """If a block needs more of the earlier ones than their last output, they run again from now on."""
        collector = self.collector
        if runner.skips:
            collector.wanted, collector.marks, collector.is_marking = self._statistics(places), {}, True
            with contextlib.suppress(Exception):  # the next pass raises it again, unless skipping caused it
                runner.run(block, 0)
                if self._matches(places):
                    return
            runner.skips = False
            warnings.warn(
                f"{_NAME}: this model's blocks depend on more than their predecessor's output, so earlier "
                "ones run again for each. That is slower, and gives the same result.",
                stacklevel=5,
            )
        collector.wanted = self._statistics(places)
        runner.run(block, 0)

    def run(self, batches: list[Batch], progress: bool) -> None:
        self.collector.is_marking = True
        blocks = stages.blocks_of(self.probed, batches[0])
        self.marks, runner, left = (
            self.collector.marks,
            stages.Runner(self.probed, batches),
            dict(self.weights),
        )
        owners = defaultdict(list)  # a layer that blocks share waits for the end
        for each in blocks:
            for module in each.module.modules():
                owners[module].append(each)
        for block in progress_bar([*blocks, None], "calibrating", "block", progress):
            places = [place for place in left if block is None or owners.get(place[0]) == [block]]
            if not left:
                continue
            self._first_batch(runner, block, places)
            self.collector.is_marking = False
            for number in range(1, len(batches)):
                runner.run(block, number)
            sharing = defaultdict(list)
            for place, statistics in self.collector.wanted.items():
                packed = left.pop(place).held
                sharing[statistics, getattr(packed.value, "format", None), _searcher(packed)].append(place)
            self._set_input_scales(self.collector.wanted)
            for (statistics, *_), members in sharing.items():
                self._round(members, statistics)
            self.collector.wanted = {}
            if block is not None:
                runner.finish(block)

    def _set_input_scales(self, found: dict[Place, Statistics]) -> None:
        """An expert without tokens takes the widest range of its kind."""
        kinds = {place: selection.pattern_of(self.weights[place].name) for place in found}
        for place, statistics in found.items():
            widest = statistics.extremes.amax(0).cpu()
            self._largest[kinds[place]] = torch.maximum(widest, self._largest.get(kinds[place], widest))
        for place, statistics in found.items():
            weight, widest = self.weights[place], self._largest[kinds[place]]
            static = weight.held.prepared.recipe.forward.lhs
            if not isinstance(static, Static):
                continue
            reach = statistics.extremes.cpu()
            reach = torch.where(reach.any(-1, keepdim=True), reach, widest if widest.any() else torch.ones(2))
            buffers = projecting.variables_of(weight.module, weight.slot.attribute).forward_lhs  # type: ignore[union-attr]
            groups = wrap_ends(torch.arange(1, len(reach) + 1)) if weight.held.value.ndim == 3 else None
            x = reach * torch.tensor([-1, 1])
            for name, value in static.init(x, Site("input", -1, None, x.shape, groups))[1].items():
                setattr(buffers, name, value.to(weight.held.device))

    def _round(self, places: list[Place], statistics: Statistics) -> None:
        weights = [self.weights[place] for place in places]
        for place, weight in zip(places, weights, strict=True):
            weight.held.tokens = tuple(statistics.tokens)
            if place in self.collector.partial:
                self.notes[
                    "are also multiplied in parts or transposed, which calibration does not see"
                ].append(weight.name)
            if isinstance(weight.held.value, QuantizedTensor) and weight.held.value.axis != -2:
                raise ValueError(
                    f"{_NAME}: needs {weight.name} blocked along its summed axis, got {weight.held.value}."
                )
        if not isinstance(weights[0].held.value, QuantizedTensor):
            if weights[0].held.prepared.recipe.forward.rhs is not None:
                self.notes["have a quantizer that gives no codes, and keep its rounding"] += [
                    w.name for w in weights
                ]
            return
        device = statistics.extremes.device
        floats = [self._float_weight(place).to(device) for place in places]
        starts = [layouts.repacked(layouts.plain(w.held.value.mT.to(device)), False) for w in weights]
        count, (rows, width) = len(statistics.tokens), starts[0].shape[-2:]
        if starts[0].ndim == 2:
            results = self._solved(weights, floats, starts, statistics, slice(0, 1))
        else:
            step = max(_MOST_AT_ONCE // (width * (width + rows)), 1)
            parts = [slice(start, start + step) for start in range(0, count, step)]
            results = [
                concatenate(
                    [
                        self._solved(weights, [floats[0][part]], [starts[0][part]], statistics, part)[0]
                        for part in parts
                    ]
                )
            ]
        for weight, q in zip(weights, results, strict=True):
            weight.held.replace(evolve(q, dtype=weight.held.dtype).mT.to(weight.held.device))

    def _float_weight(self, place: Place) -> torch.Tensor:
        """`[..., N, K]`, and not yet rotated."""
        with conversion.with_weights(place[0]):
            w: torch.Tensor = self.weights[place].slot.oriented(held(*place)).mT.detach()
        return w

    def _solved(
        self,
        weights: list[Weight],
        floats: list[torch.Tensor],
        starts: list[QuantizedTensor],
        statistics: Statistics,
        experts: slice,
    ) -> list[QuantizedTensor]:
        hessian, tokens = statistics.hessian(experts), torch.tensor(statistics.tokens[experts])
        is_finite = hessian.isfinite().all((-2, -1))
        for cause, mask in (("had no tokens", tokens == 0), ("had inputs that are not finite", ~is_finite)):
            numbers = [
                f"[{experts.start + n}]" * (starts[0].ndim == 3) for n in mask.nonzero()[:, 0].tolist()
            ]
            self.notes[f"{cause}, and are rounded to nearest"] += [
                w.name + number for w in weights for number in numbers
            ]
        hessian[~is_finite] = 0
        # Few tokens leave most directions unseen, and errors must not be pushed into those.
        hessian = gptq.damped(
            hessian, (hessian.shape[-1] / (4 * tokens.clamp_min(1))).clamp_min(gptq.DAMPING)
        )
        importance = hessian.diagonal(0, -2, -1).reshape(*starts[0].shape[:-2], -1)
        (rotation, key), quantizer = statistics.turn, _searcher(weights[0].held)
        floats = [
            w.float().contiguous() if rotation is None else rotation(w.float(), -1, None, key) for w in floats
        ]
        if not all(w.isfinite().all() for w in floats):
            raise ValueError(
                f"{_NAME}: needs finite weights, but {weights[0].name} or a layer beside it has NaN or "
                "infinity."
            )
        if quantizer is not None:
            is_seen = (tokens > 0).to(is_finite.device) & is_finite
            found = [
                scales.searched(w, q, quantizer, importance) for w, q in zip(floats, starts, strict=True)
            ]
            starts = [_where(is_seen, new, old) for new, old in zip(found, starts, strict=True)]
        return gptq.compensated(floats, starts, hessian, f"{_NAME}: {weights[0].name}")


def _where(mask: torch.Tensor, new: QuantizedTensor, old: QuantizedTensor) -> QuantizedTensor:
    """By matrix. They differ only in their codes and block scales."""
    mask = mask.view(*old.shape[:-2], 1, 1)
    return evolve(
        old, data=torch.where(mask, new.data, old.data), scales=torch.where(mask, new.scales, old.scales)
    )


def calibrate(
    model: M,
    recipe: Rules,
    batches: Any,
    include: Patterns = "*",
    *,
    exclude: Patterns = (),
    key: torch.Tensor | None = None,
    progress: bool = True,
) -> M:
    """What `convert(..., frozen=True)` gives, with weights rounded by GPTQ and static input scales set.

    `batches` is a tensor of token windows, or an iterable such as a DataLoader, of tensors or of dicts of the
    model's arguments. Tokens that an `attention_mask` hides are left out. Every layer is calibrated on the
    inputs that it has in `model`, one block at a time, and each expert on its own tokens.
    `mx.nn.summary` shows how many there were.

    A quantizer with its format's default scale rule gets a weighted search for its scales. Any other keeps
    the scales that it chooses.
    """
    check_flag(_NAME, "progress", progress)
    calls = as_batches(_NAME, batches)
    frozen = conversion.convert(model, recipe, include, exclude=exclude, frozen=True, key=key)
    calibration = _Calibration(model, frozen)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        calibration.run(calls, progress)
    for note, names in calibration.notes.items():
        if names:
            warnings.warn(f"{_NAME}: these weights {note}: {some_of(names)}.", stacklevel=2)
    return frozen
