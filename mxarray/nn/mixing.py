"""`mx.nn.choose_recipes`: the mix of recipes that loses least within a budget of bits."""

import functools
import glob
import math
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from mxarray.core.errors import as_number, check_flag, describe
from mxarray.core.groups import Groups
from mxarray.nn import conversion, fusing, projecting, selection
from mxarray.nn.batches import Batch, as_batches
from mxarray.nn.calibration import progress_bar
from mxarray.nn.projecting import Probe, Use
from mxarray.nn.selection import Patterns
from mxarray.nn.weights import Slot, Weight
from mxarray.training.recipe import Recipe

_NAME = "nn.choose_recipes"
_SOLVER_SECONDS = 60

Loss = Callable[[Any], torch.Tensor]


class Table(NamedTuple):
    """For each group of layers that get one recipe, and for each candidate."""

    groups: list[list[str]]
    candidates: list[Recipe | None]
    scores: torch.Tensor
    bits: torch.Tensor
    """Of all the group's weights, with their scales."""
    size: int
    """The number of weights in all groups."""

    def recipes(self, choices: Sequence[int]) -> dict[str, Recipe | None]:
        return {
            glob.escape(name): self.candidates[n]
            for group, n in zip(self.groups, choices, strict=True)
            for name in group
        }

    def bits_per_weight(self, choices: Sequence[int]) -> float:
        return float(self.bits[range(len(choices)), list(choices)].sum()) / self.size

    def solve(self, bits: float) -> list[int]:
        """The number of each group's candidate."""
        from scipy import optimize, sparse

        least, (groups, options) = self.bits.amin(1, keepdim=True), self.bits.shape
        check_budget(bits, float(least.sum()) / self.size)
        costs = self.scores - self.scores.amin(1, keepdim=True)
        # Whole bytes keep the budget exact, and the solver's tolerances need costs of a moderate size.
        extra, room = (
            (self.bits - least).flatten().numpy() / 8,
            math.floor((bits * self.size - float(least.sum())) / 8 + 1e-6),
        )
        unit = max(math.gcd(*extra.astype(int).tolist()), 1)
        result = optimize.milp(
            (costs * (1e6 / (float(costs.max()) or 1))).flatten().numpy(),
            integrality=1,
            bounds=(0, 1),
            constraints=[
                (sparse.kron(sparse.eye(groups), [[1] * options]), 1, 1),
                (extra[None] / unit, 0, room // unit),
            ],
            options={"time_limit": _SOLVER_SECONDS, "mip_rel_gap": 1e-6},
        )
        if result.x is None:
            raise RuntimeError(f"{_NAME}: the solver found no mix: {result.message}")
        return list(map(int, result.x.reshape(groups, options).argmax(1)))


def check_budget(bits: float, least: float) -> None:
    if bits < least - 1e-9:
        raise ValueError(
            f"{_NAME}: the smallest candidates need {math.ceil(least * 1000) / 1000} bits per weight with "
            f"their scales, got bits={bits:g}. Raise it, or add a smaller candidate."
        )


class _Scorer(Probe):
    """Sums the squares of the loss's gradient times the error that each candidate makes in a product."""

    def __init__(self, twins: Sequence[torch.nn.Module | None]) -> None:
        self.twins, self.scores = twins, dict[str, torch.Tensor]()
        self.anchor = torch.zeros((), requires_grad=True)
        """The backward pass runs to this leaf, so that no parameter gets a gradient."""

    def __call__(
        self, module: Any, slot: Slot, x: torch.Tensor, w: torch.Tensor, groups: Groups | None, use: Use
    ) -> torch.Tensor:
        y = self.product(x, w.detach(), groups)
        linked = y + self.anchor.to(y.device)
        if linked.requires_grad:
            linked.register_hook(
                functools.partial(
                    self._score,
                    module._mxarray_name,
                    slot,
                    x.detach(),
                    y.detach(),
                    groups,
                    use._replace(w=w.detach()),
                )
            )
        return linked

    @torch.no_grad()
    def _score(
        self,
        name: str,
        slot: Slot,
        x: torch.Tensor,
        y: torch.Tensor,
        groups: Groups | None,
        use: Use,
        gradient: torch.Tensor,
    ) -> None:
        scores = self.scores.setdefault(name, torch.zeros(len(self.twins), dtype=torch.float64))
        for number, twin in enumerate(self.twins):
            if twin is not None:
                error = projecting.apply(twin.get_submodule(name), slot, x, groups, use).float() - y
                scores[number] += float(torch.linalg.vector_norm(error.mul_(gradient))) ** 2


def _sampled_loss(generator: torch.Generator, output: Any) -> torch.Tensor:
    """Labels are drawn from the model's own predictions, so the scores estimate a KL divergence."""
    logits = getattr(output, "logits", output)
    if not isinstance(logits, torch.Tensor):
        raise TypeError(
            f"{_NAME}: needs a model that returns logits, got {describe(output)}. Pass loss=, a function "
            "from its output to a scalar."
        )
    logits = logits.float().reshape(-1, logits.shape[-1])
    draws = torch.rand(len(logits), 1, generator=generator).to(logits.device)
    labels = torch.searchsorted(logits.detach().softmax(-1).cumsum(-1), draws)[:, 0].clamp_max(
        logits.shape[-1] - 1
    )
    return torch.nn.functional.cross_entropy(logits, labels, reduction="sum")


def _groups(model: torch.nn.Module, names: Sequence[str]) -> list[list[str]]:
    """Servers fuse q, k and v, gate and up, and all the experts of a layer."""
    leaders = {name: next(iter(family)) for family in fusing.families(model) for name in family}
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(re.sub(r"(experts)\.\d+\..*", r"\1", leaders.get(name, name)), []).append(name)
    return list(groups.values())


def _checked(candidates: object) -> list[Recipe | None]:
    if not (
        isinstance(candidates, (list, tuple))
        and all(c is None or isinstance(c, Recipe) for c in candidates)
        and any(candidates)
    ):
        raise TypeError(
            f"{_NAME}: candidates must be a list of recipes, with None for unquantized, such as "
            f"[mx.recipes.nvfp4_w4a16, mx.recipes.int8, None], got {describe(candidates)}."
        )
    return list(candidates)


def _bytes(weight: Weight, twin: torch.nn.Module | None) -> int:
    if twin is None:
        return int(weight.held.nbytes)
    module = twin.get_submodule(weight.layer)
    with conversion.with_weights(module):
        return projecting.packed(module, weight.slot).value.nbytes


def table_of(
    model: torch.nn.Module,
    candidates: object,
    batches: Sequence[Batch],
    include: Patterns,
    exclude: Patterns,
    loss: Loss | None,
    progress: bool,
    bits: float = math.inf,
) -> Table:
    try:
        import scipy  # noqa: F401
    except ImportError as error:
        raise ImportError(f"{_NAME}: needs SciPy's solver. Install mxarray's mixed extra.") from error
    recipes = _checked(candidates)
    chosen = conversion.with_known_axes(
        selection.choose(model, next(filter(None, recipes)), include, exclude), True
    )
    weights = [
        Weight(name, model.get_submodule(name), slot)
        for name, choice in chosen.items()
        for slot in choice.slots
    ]
    twins = [None if recipe is None else conversion.probed(model, weights, recipe) for recipe in recipes]
    groups, sizes = (
        _groups(model, list(chosen)),
        {name: torch.zeros(len(twins), dtype=torch.float64) for name in chosen},
    )
    once = {(weight.module, weight.slot): weight for weight in weights}.values()
    for weight in once:
        sizes[weight.layer] += torch.tensor([8 * _bytes(weight, twin) for twin in twins])
    count, by_group = (
        sum(weight.held.numel() for weight in once),
        torch.stack([torch.stack([sizes[name] for name in group]).sum(0) for group in groups]),
    )
    check_budget(bits, float(by_group.amin(1).sum()) / count)
    scorer, loss = _Scorer(twins), loss or functools.partial(_sampled_loss, torch.Generator().manual_seed(0))
    probed = conversion.probed(model, weights, scorer)
    for batch in progress_bar(batches, "scoring", "batch", progress):
        with torch.enable_grad():
            torch.autograd.grad(loss(batch.run(probed)), scorer.anchor)
    if bad := [name for name, scores in scorer.scores.items() if not scores.isfinite().all()]:
        raise ValueError(
            f"{_NAME}: the scores of {selection.listed(bad)} are not finite. Check the batches and the "
            "loss, or score a float32 model."
        )
    if unseen := [
        name for group in groups if not any(name in scorer.scores for name in group) for name in group
    ]:
        warnings.warn(
            f"{_NAME}: {selection.listed(unseen)} did not affect the loss, so they get the smallest "
            "candidate.",
            stacklevel=3,
        )
    # Among equal scores, fewer bits win.
    scores = torch.stack(
        [torch.stack([scorer.scores.get(name, 0 * sizes[name]) for name in group]).sum(0) for group in groups]
    )
    return Table(
        groups,
        recipes,
        scores + by_group / by_group.max() * (1e-9 * float(scores.max()) or 1),
        by_group,
        count,
    )


def choose_recipes(
    model: torch.nn.Module,
    candidates: Sequence[Recipe | None],
    batches: Any,
    *,
    bits: float,
    include: Patterns = "*",
    exclude: Patterns = (),
    loss: Loss | None = None,
    progress: bool = True,
) -> dict[str, Recipe | None]:
    """A recipe for each layer, to pass to `convert` or `calibrate`, with at most `bits` per chosen weight.

    Scales count, and None stands for a layer left in its own dtype. One backward pass for each batch scores
    every layer under every candidate, and an integer program finds the mix with the least total. Layers that
    servers fuse get one recipe.

    `batches` is as in `calibrate`. `loss` takes the model's output and gives a scalar. By default the scores
    estimate the KL divergence of the model's logits. It needs SciPy.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{_NAME}: model must be a torch.nn.Module, got {describe(model)}.")
    if not (loss is None or callable(loss)):
        raise TypeError(f"{_NAME}: loss must be a function of the model's output, got {describe(loss)}.")
    check_flag(_NAME, "progress", progress)
    bits = as_number(_NAME, "bits", bits, 0, 64)
    table = table_of(model, candidates, as_batches(_NAME, batches), include, exclude, loss, progress, bits)
    return table.recipes(table.solve(bits))
