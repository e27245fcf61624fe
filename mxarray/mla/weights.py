"""The weights of an MLA prolog."""

import sys
from collections.abc import Iterable
from typing import Any

import attrs
import torch

from mxarray.core.errors import as_number, check_choice, check_float_tensor, describe
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.core.torch_internals import register_node, specialized
from mxarray.core.validation import check_operand, check_same_device
from mxarray.mla.modes import WEIGHT_MODES
from mxarray.transforms.rules.quantize import quantize

_NAME = "MLAWeights"
_TENSORS = ("dq", "uq_qr", "uk", "dkv_kr", "gamma_cq", "gamma_ckv", "smooth")
_NUMBERS = ("eps_cq", "eps_ckv", "qc_qr_scale", "kc_scale")


def _format(w: Operand) -> Any:
    return w.format if isinstance(w, QuantizedTensor) else None


@attrs.frozen(eq=False, kw_only=True, slots=False, repr=False)
class MLAWeights:
    """The weights and constants of `mx.mla_prolog`. A pytree.

    `H` is the hidden size, `Q` the query's rank, `N` the heads, `D` a head's plain width, and `C` and `R` the
    cache's latent and rotary widths. The three projections may be quantized along axis -2.
    """

    dq: Operand
    """`[H, Q]`"""
    uq_qr: Operand
    """`[Q, N * (D + R)]`: for each head, the plain columns and then the rotary ones."""
    uk: torch.Tensor
    """`[N, D, C]`"""
    dkv_kr: Operand
    """`[H, C + R]`"""
    gamma_cq: torch.Tensor
    gamma_ckv: torch.Tensor
    smooth: torch.Tensor | None = None
    """`[Q]`, which multiplies the normalised query. The rows of `uq_qr` must already be divided by it."""
    eps_cq: float = 1e-5
    eps_ckv: float = 1e-5
    qc_qr_scale: float = 1.0
    """Multiplies the normalised query."""
    kc_scale: float = 1.0
    """Multiplies the normalised latent."""

    def __attrs_post_init__(self) -> None:
        check(self)

    @property
    def mode(self) -> str:
        """`"bfloat16"` (unquantized), `"partly_int8"`, `"int8"`, `"mxfp8"`, `"fp8"` or `"hif8"`."""
        formats = [_format(w) for w in (self.dq, self.dkv_kr, self.uq_qr)]
        for name, mode in WEIGHT_MODES.items():
            if formats == [mode.down, mode.down, mode.up]:
                return name
        raise ValueError(
            f"{_NAME}: dq, dkv_kr and uq_qr must be in the formats of one mode, got {formats}. "
            f"Quantize unquantized weights with .quantize(mode), for one of {', '.join(WEIGHT_MODES)}."
        )

    def replace(self, **changes: Any) -> "MLAWeights":
        """A validated copy with some fields changed."""
        return attrs.evolve(self, **changes)

    def to(self, device: torch.device | str) -> "MLAWeights":
        return self.replace(
            **{name: _moved(part, device) for name in _TENSORS if (part := getattr(self, name)) is not None}
        )

    def quantize(self, mode: str, smooth: torch.Tensor | None = None) -> "MLAWeights":
        """Quantize the projections for a `mode`. `smooth` first divides the rows of `uq_qr`."""
        check_choice("MLAWeights.quantize", "mode", mode, WEIGHT_MODES)
        if self.mode != "bfloat16":
            raise ValueError(f"MLAWeights.quantize: needs unquantized weights, got mode {self.mode!r}.")
        _, down, up = WEIGHT_MODES[mode]
        weights: dict[str, Any] = {"dq": self.dq, "dkv_kr": self.dkv_kr, "uq_qr": self.uq_qr}
        if smooth is not None:
            _check_vector("smooth", smooth, self.dq.shape[-1])
            weights["uq_qr"] = weights["uq_qr"].float() / smooth[:, None]
        formats = {"dq": down, "dkv_kr": down, "uq_qr": up}
        changes = {name: quantize(weights[name], format, -2) for name, format in formats.items() if format}
        return self.replace(smooth=smooth, **changes)

    @staticmethod
    def from_hf(attention: Any) -> "MLAWeights":
        """Views of the parameters of a transformers DeepSeek-V2, DeepSeek-V3 or LongCat attention module."""
        names = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "q_a_layernorm", "kv_a_layernorm")
        parts = [getattr(attention, name, None) for name in names]
        if missing := [name for name, part in zip(names, parts, strict=True) if part is None]:
            raise TypeError(
                f"MLAWeights.from_hf: needs latent attention with a q_lora_rank, got {describe(attention)} "
                f"without {', '.join(missing)}."
            )
        dq, uq, dkv, ukv, q_norm, kv_norm = (getattr(attention, name) for name in names)
        if dq.bias is not None or dkv.bias is not None:
            raise ValueError("MLAWeights.from_hf: the prolog has no biases, got attention_bias=True.")
        heads, plain, rotary = attention.num_heads, attention.qk_nope_head_dim, attention.qk_rope_head_dim
        uq_rows, dkv_rows = uq.weight, dkv.weight
        if not getattr(attention.config, "rope_interleave", True):
            uq_rows = _interleaved(uq_rows.view(heads, plain + rotary, -1), rotary).flatten(0, 1)
            dkv_rows = _interleaved(dkv_rows, rotary)
        return MLAWeights(
            dq=dq.weight.mT,
            uq_qr=uq_rows.mT,
            uk=ukv.weight.view(heads, -1, ukv.weight.shape[-1])[:, :plain],
            dkv_kr=dkv_rows.mT,
            gamma_cq=q_norm.weight,
            gamma_ckv=kv_norm.weight,
            eps_cq=q_norm.variance_epsilon,
            eps_ckv=kv_norm.variance_epsilon,
            qc_qr_scale=getattr(attention, "mla_scale_q_lora", 1.0),
            kc_scale=getattr(attention, "mla_scale_kv_lora", 1.0),
        )

    def __repr__(self) -> str:
        shapes = f"dq={tuple(self.dq.shape)}, uk={tuple(self.uk.shape)}"
        return f"MLAWeights({self.mode!r}, {shapes}, device='{self.uk.device}')"


def _moved(part: Any, device: torch.device | str) -> Any:
    """torch_npu warns about every transposed tensor that it is sent."""
    is_view = isinstance(part, torch.Tensor) and part.ndim == 2 and not part.is_contiguous()
    return part.mT.to(device).mT if is_view else part.to(device)


def _interleaved(rows: torch.Tensor, rotary: int) -> torch.Tensor:
    """The last `rotary` rows from two halves to pairs."""
    plain, first, second = rows.split([rows.shape[-2] - rotary, rotary // 2, rotary // 2], -2)
    return torch.cat([plain, torch.stack([first, second], -2).flatten(-3, -2)], -2)


def _check_vector(name: str, vector: torch.Tensor, length: int) -> None:
    check_float_tensor(_NAME, name, vector)
    if vector.shape != (length,):
        raise ValueError(f"{_NAME}: {name} must have shape ({length},), got {tuple(vector.shape)}.")


def check(w: MLAWeights) -> None:
    check_float_tensor(_NAME, "uk", w.uk)
    for name in ("dq", "uq_qr", "dkv_kr"):
        part = getattr(w, name)
        check_operand(_NAME, name, part)
        if isinstance(part, QuantizedTensor) and (
            part.axis != -2
            or part.groups is not None
            or part.zero_point is not None
            or part.global_scale is not None
        ):
            raise ValueError(
                f"{_NAME}: {name} must be quantized with axis=-2 and no other option, got {part}."
            )
    shapes = [tuple(part.shape) for part in (w.dq, w.uq_qr, w.uk, w.dkv_kr)]
    fits = [len(shape) for shape in shapes] == [2, 2, 3, 2]
    if fits:
        (hidden, rank), _, (heads, plain, latent), (_, both) = shapes
        rotary = both - latent
        fits = (
            (shapes[1], shapes[3][0]) == ((rank, heads * (plain + rotary)), hidden)
            and rotary >= 0
            and rotary % 2 == 0
        )
    if not fits:
        raise ValueError(
            f"{_NAME}: needs dq [H, Q], uq_qr [Q, N * (D + R)], uk [N, D, C] and dkv_kr [H, C + R] with an "
            f"even R, got {shapes}. For the weight of an nn.Linear, pass its .mT."
        )
    _check_vector("gamma_cq", w.gamma_cq, rank)
    _check_vector("gamma_ckv", w.gamma_ckv, latent)
    mode = w.mode
    if w.smooth is not None:
        _check_vector("smooth", w.smooth, rank)
        if mode in ("bfloat16", "mxfp8"):
            raise ValueError(f"{_NAME}: smooth needs a query that is scaled per token, got mode {mode!r}.")
    check_same_device(_NAME, **{name: getattr(w, name) for name in _TENSORS})
    for name in _NUMBERS:
        as_number(_NAME, name, getattr(w, name), 0, sys.float_info.max)


def _flatten(w: MLAWeights) -> tuple[list[Any], Any]:
    present = tuple([name for name in _TENSORS if getattr(w, name) is not None])
    return [getattr(w, name) for name in present], (
        present,
        specialized(tuple([getattr(w, name) for name in _NUMBERS])),
    )


def _unflatten(children: Iterable[Any], context: Any) -> MLAWeights:
    w, (present, numbers) = object.__new__(MLAWeights), context
    for name, value in zip(("smooth", *present, *_NUMBERS), (None, *children, *numbers), strict=True):
        object.__setattr__(w, name, value)
    return w


register_node(MLAWeights, _flatten, _unflatten)
