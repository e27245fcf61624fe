"""The prolog from the library's own operations, rounded where the vendor's kernel rounds."""

import torch

from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.formats import mxfp8, per_axis
from mxarray.mla.modes import WEIGHT_MODES
from mxarray.mla.weights import MLAWeights
from mxarray.transforms.rules.products import matmul
from mxarray.transforms.rules.quantize import quantize


def _product(a: Operand, w: Operand, dtype: torch.dtype) -> torch.Tensor:
    """8-bit products stay in float32."""
    return matmul(a, w, out_dtype=torch.float32 if isinstance(w, QuantizedTensor) else dtype)


def _normalised(v: torch.Tensor, gamma: torch.Tensor, eps: float, scale: float) -> torch.Tensor:
    v = v.float()
    v = v * torch.rsqrt(v.square().mean(-1, keepdim=True) + eps) * gamma
    return v if scale == 1 else v * scale


def _rotary(v: torch.Tensor, sin: torch.Tensor, cos: torch.Tensor) -> torch.Tensor:
    """Pairs go in, and halves come out."""
    even, odd = v[..., 0::2], v[..., 1::2]
    return torch.cat([even, odd], -1) * cos + torch.cat([-odd, even], -1) * sin


def project(
    x: Operand, w: MLAWeights, sin: torch.Tensor, cos: torch.Tensor, quantize_query: bool
) -> tuple[Operand, torch.Tensor, Operand, torch.Tensor, torch.Tensor]:
    """For `[T, H]` tokens: the query, its rotary part, its normalised form, the latent and the rotary key."""
    up, dtype, (heads, plain, latent) = WEIGHT_MODES[w.mode].up, w.uk.dtype, w.uk.shape
    sin, cos = sin.float(), cos.float()
    c = _normalised(_product(x, w.dq, dtype), w.gamma_cq, w.eps_cq, w.qc_qr_scale)
    norm: Operand = (
        c.to(dtype) if up is None else quantize(c.to(dtype) if up == mxfp8 else c, up, smooth=w.smooth)
    )
    u = _product(norm, w.uq_qr, dtype).view(len(c), heads, plain + sin.shape[-1])
    query = matmul(u[..., :plain].to(dtype).transpose(0, 1), w.uk).transpose(0, 1)
    z = _product(x, w.dkv_kr, dtype)
    return (
        quantize(query, per_axis(up.element)) if up is not None and quantize_query else query,
        _rotary(u[..., plain:], sin[:, None], cos[:, None]).to(dtype),
        norm,
        _normalised(z[:, :latent], w.gamma_ckv, w.eps_ckv, w.kc_scale),
        _rotary(z[:, latent:], sin, cos).to(dtype),
    )
