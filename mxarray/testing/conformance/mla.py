"""Checks of the MLA prolog in all its modes, against the composed form on the CPU."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

import mxarray as mx
from mxarray.mla.modes import WEIGHT_MODES
from mxarray.testing.conformance.check import Check, Choice, Mismatch, check

_SLOTS = [40, 3, -1, 17, 18]
# Sums in another order move a few values to the next code, and later steps pass that on.
_TOLERANCE = 0.02


@functools.cache
def sample_weights(hidden: int = 1024, rank: int = 1536, heads: int = 2, plain: int = 128) -> mx.MLAWeights:
    """Gaussian weights, stored like those of `nn.Linear`, that keep activations near 1."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int, fan_in: int = -1) -> torch.Tensor:
        return torch.randn(shape, generator=generator).mul_(shape[fan_in] ** -0.5).bfloat16()

    return mx.MLAWeights(
        dq=normal(rank, hidden).mT,
        uq_qr=normal(heads * (plain + 64), rank).mT,
        uk=normal(heads, plain, 512, fan_in=1),
        dkv_kr=normal(576, hidden).mT,
        gamma_cq=normal(rank) + 1,
        gamma_ckv=normal(512) + 1,
    )


def sample_scales(format: Any) -> dict[str, Any]:
    """The static scales that a cache of `format` needs for such activations."""
    if format is None or format.run:
        return {}
    scale = 5 / min(format.element.max, 448)
    if format.block == "tensor":
        return {"scale": scale}
    return {"scale": torch.linspace(1, 1.5, 512) * scale, "rope_scale": torch.linspace(1, 1.5, 64) * scale}


@functools.cache
def _weights(mode: str) -> mx.MLAWeights:
    smooth = None if mode in ("bfloat16", "mxfp8") else torch.linspace(0.5, 2, 1536)
    return (
        sample_weights()
        .replace(eps_cq=0.01, eps_ckv=0.1, qc_qr_scale=1.5, kc_scale=0.75)
        .quantize(mode, smooth)
    )


def _results(mode: str, format: Any, donate: bool, device: Any, *tensors: torch.Tensor) -> list[Any]:
    x, sin, cos = (tensor.to(device) for tensor in tensors)
    by_tile = format is not None and format.run
    clip = 0.9 if by_tile and format.element == mx.int8 else None
    cache = mx.MLACache.paged(
        3, 16, format=format, clip=clip, tiled=donate and not by_tile, device=device, **sample_scales(format)
    )
    out, cache = mx.mla_prolog(
        x, _weights(mode).to(device), cache, sin=sin, cos=cos, slots=_SLOTS, query_norm=True, donate=donate
    )
    return [*(part.to("cpu") for part in out), cache.to("cpu")]  # type: ignore[union-attr]


def _values(results: list[Any]) -> list[torch.Tensor]:
    with mx.backend("reference"):
        parts = [*results[:-1], *results[-1].read()]
        return [
            (mx.dequantize(part) if isinstance(part, mx.QuantizedTensor) else part).float() for part in parts
        ]


def _prolog(mode: str, format: Any, device: torch.device, choice: Choice) -> None:
    angles = torch.rand(len(_SLOTS), 32).repeat(1, 2) * 6
    tensors = [tensor.bfloat16() for tensor in (torch.randn(len(_SLOTS), 1024), angles.sin(), angles.cos())]
    with mx.backend("reference"):
        wanted = _values(_results(mode, format, False, "cpu", *tensors))
    for donate in (False, True):
        with choice:
            found = _results(mode, format, donate, device, *tensors)
        for name, ours, theirs in zip(
            ("query", "query_rope", "query_norm", "latent", "rope"), _values(found), wanted, strict=True
        ):
            if not (error := float((ours - theirs).norm() / theirs.norm())) <= _TOLERANCE:
                raise Mismatch(f"{name} is off by {error:.3g} of its norm")


def mla_checks() -> Iterator[Check]:
    """HiFloat8 comes last, because of what it does to torch_npu."""
    for name, mode in WEIGHT_MODES.items():
        for format in mode.cache_formats:
            yield check(f"mla {name} weights, {format or 'bfloat16'} cache", _prolog, name, format)
