"""GPTQ (arXiv 2210.17323), with frozen scales and a static order of the columns."""

import warnings
from collections.abc import Sequence

import torch

from mxarray.calibration import grids, scales
from mxarray.core.errors import as_number, check_float_tensor, describe
from mxarray.core.tensor import QuantizedTensor, evolve
from mxarray.core.validation import check_same_device
from mxarray.formats import Format, Hadamard, Quantizer
from mxarray.formats.hadamard import check_rotation

_NAME = "gptq"
_BATCH = 64
"""Columns whose errors reach the later ones in one product."""
DAMPING = 0.01


def solver_device(device: torch.device) -> torch.device:
    """Others lack a Cholesky factorization, and would launch several operators for each column."""
    return device if device.type in ("cpu", "cuda") else torch.device("cpu")


def damped(hessian: torch.Tensor, damping: torch.Tensor | float) -> torch.Tensor:
    """`[matrices, K, K]`, with a mean diagonal of `1 + damping`. One of zeros becomes the identity."""
    size = hessian.diagonal(0, -2, -1).abs().amax(-1, keepdim=True)
    mean = (hessian.diagonal(0, -2, -1) / size).mean(-1, keepdim=True) * size
    result = hessian / torch.where(size > 0, mean.abs(), torch.inf)[..., None]
    result.diagonal(0, -2, -1).add_(torch.where(size > 0, torch.as_tensor(damping).to(size).view(-1, 1), 1))
    return result


def _feedback(hessian: torch.Tensor, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The order of the columns, and how much of each one's error goes to each later one.

    With `H = R @ R.mT` for an upper triangular `R`, that is `R[i, j] / R[j, j]`. It equals the paper's
    updates by the Cholesky factor of the inverse, without the inverse.
    """
    order = hessian.diagonal(0, -2, -1).argsort(dim=-1, descending=True, stable=True)
    factors = []
    for matrix, backwards in zip(hessian, order.flip(-1), strict=True):
        matrix = matrix.index_select(0, backwards).index_select(1, backwards)
        for extra in (0, DAMPING, 0.1, 1):
            matrix.diagonal().add_(extra)
            lower, info = torch.linalg.cholesky_ex(matrix)
            if not info and lower.diagonal().min() ** 2 > 1e-6:
                break
        else:
            raise ValueError(
                f"{name}: needs a Hessian that is positive semi-definite, as x.mT @ x is, but this one is "
                "not even with its mean diagonal added. Accumulate it in float32."
            )
        if extra:
            warnings.warn(
                f"{name}: the Hessian is singular, so its damping is raised by {extra}.", stacklevel=4
            )
        factors.append((lower / lower.diagonal()).flip(0, 1).mT)
    return order, torch.stack(factors)


def compensated(
    weights: Sequence[torch.Tensor], starts: Sequence[QuantizedTensor], hessian: torch.Tensor, name: str
) -> list[QuantizedTensor]:
    """New codes for `starts`, which are the weights rounded to nearest. They share a `damped` Hessian."""
    order, feedback = _feedback(hessian, name)
    columns = grids.Columns(order)
    grid, exact = grids.grid_of(starts, columns), columns.arranged([w.float() for w in weights])
    targets, errors, ranks = exact.clone(), exact.clone(), torch.empty_like(exact, dtype=torch.uint8)
    target_rows, error_rows, rank_rows = (x.split(1, 1) for x in (targets, errors, ranks))
    for start in range(0, exact.shape[1], _BATCH):
        batch = slice(start, start + _BATCH)
        targets[:, batch].baddbmm_(feedback[:, batch, :start], errors[:, :start])
        for done, shares in enumerate(feedback[:, batch, batch].split(1, 1)):
            column = start + done
            target = target_rows[column].baddbmm_(shares[..., :done], errors[:, start:column])
            rank, value = grid.nearest(column, target)
            rank_rows[column].copy_(rank)
            error_rows[column].sub_(value)
    # A weight that nothing has moved keeps the format's own rounding, ties and all.
    nearest = columns.arranged([grids.codes_of(q) for q in starts])
    codes = torch.where(
        targets == exact, nearest, grid.codes.index_select(0, ranks.flatten().int()).view(ranks.shape)
    )
    return [grids.with_codes(q, own) for q, own in zip(starts, columns.restored(codes, starts), strict=True)]


def _check(w: torch.Tensor, hessian: torch.Tensor, quantizer: object) -> Quantizer:
    check_float_tensor(_NAME, "w", w)
    check_float_tensor(_NAME, "hessian", hessian)
    check_same_device(_NAME, w=w, hessian=hessian)
    if not isinstance(quantizer, (Format, Quantizer)):
        raise TypeError(f"{_NAME}: needs a format or a Quantizer, got {describe(quantizer)}.")
    quantizer = quantizer if isinstance(quantizer, Quantizer) else Quantizer(quantizer)
    if quantizer.rounding != "nearest":
        raise ValueError(
            f"{_NAME}: it chooses the codes itself, so needs rounding='nearest', got {quantizer}."
        )
    if w.ndim < 2 or hessian.shape not in ((*w.shape[:-2], w.shape[-1], w.shape[-1]), (w.shape[-1],) * 2):
        raise ValueError(
            f"{_NAME}: needs w [..., N, K] and hessian [..., K, K] or [K, K], got {tuple(w.shape)} and "
            f"{tuple(hessian.shape)}. For a weight stored [K, N], pass w.mT."
        )
    for name, x in (("w", w), ("hessian", hessian)):
        if not x.isfinite().all():
            raise ValueError(
                f"{_NAME}: {name} must be finite, but has NaN or infinity. Check the inputs that it came "
                "from, or round this weight with mx.quantize."
            )
    return quantizer


@torch.no_grad()
def gptq(
    w: torch.Tensor,
    hessian: torch.Tensor,
    quantizer: Format | Quantizer,
    *,
    damping: float = DAMPING,
    rotation: Hadamard | None = None,
    key: torch.Tensor | None = None,
) -> QuantizedTensor:
    """`w [..., N, K]`, blocked along K, with codes that keep `x @ w.mT` close for `hessian = x.mT @ x`.

    The scales are chosen first, by the quantizer's rule. With `scale_rule="mse"`, each column's error counts
    by the Hessian's diagonal. Columns are then rounded in the order of that diagonal, and later ones make up
    for the error. `damping` times the mean diagonal is added to the diagonal beforehand.

    With a `rotation`, and its `key` if the signs are keyed, the result stands for `rotation(w)`, and the
    input needs the same rotation. It reads values on the host, so it cannot be compiled, and it has no
    gradient.
    """
    quantizer = _check(w, hessian, quantizer)
    damping = as_number(_NAME, "damping", damping, 0, 1e6)
    check_rotation(_NAME, rotation)
    if key is not None and (rotation is None or not rotation.needs_key):
        raise ValueError(f"{_NAME}: key is for a rotation with keyed signs, got {rotation}. Leave it out.")
    if w.numel() == 0:
        return quantizer(w)
    values, hessian = (x.detach().to(solver_device(w.device)) for x in (w, hessian))
    hessian = hessian.float()
    if rotation is not None:
        values = rotation(values.float(), -1, None, key)
        hessian = rotation(rotation(hessian, -1, None, key), -2, None, key)
    hessian = hessian.expand(*w.shape[:-2], -1, -1).reshape(-1, *hessian.shape[-2:])
    if blank := (~hessian.any((-2, -1))).nonzero()[:, 0].tolist():
        warnings.warn(
            f"{_NAME}: the Hessians {blank} are zero, so those matrices are rounded to nearest.", stacklevel=3
        )
    with torch.autocast(values.device.type, enabled=False):
        hessian = damped(hessian, damping)
        start = scales.by_rule(values, quantizer, hessian.diagonal(0, -2, -1).reshape(*w.shape[:-2], -1))
        (q,) = compensated([values], [start], hessian, _NAME)
    return evolve(q, dtype=w.dtype).to(w.device)
