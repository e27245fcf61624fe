"""Explicit random keys: two 32-bit words for Threefry-2x32, held in an int64 tensor of shape (2,)."""

from collections.abc import Sequence
from typing import Any

import torch

from mxarray.core.errors import as_int, describe
from mxarray.core.torch_internals import is_concrete

_WORD = 0xFFFFFFFF
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
# The first counter word keeps the children of `split` apart from those of `fold_in`.
_SPLIT, _FOLD_IN = 0, 1
_FEW = 64


def _rounds(k0: Any, k1: Any, first: Any, second: Any, one: int = 1) -> tuple[Any, Any]:
    """On tensors, or on Python integers with a word in each 64 bits, for which `one` has a 1 in each."""
    word = _WORD * one
    schedule = (k0, k1, k0 ^ k1 ^ 0x1BD11BDA * one)
    a, b = (first + k0) & word, (second + k1) & word
    for step in range(1, 6):
        for bits in _ROTATIONS[(step - 1) % 2]:
            a = (a + b) & word
            b = (b << bits | b >> (32 - bits)) & word ^ a
        a = (a + schedule[step % 3]) & word
        b = (b + schedule[(step + 1) % 3] + step * one) & word
    return a, b


def threefry(key: torch.Tensor, first: torch.Tensor | int, second: torch.Tensor | int) -> torch.Tensor:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011). The two output words are on a new last axis."""
    return torch.stack(_rounds(key[0] & _WORD, key[1] & _WORD, first, second), dim=-1)


def _is_readable(key: torch.Tensor) -> bool:
    return not torch.compiler.is_dynamo_compiling() and key.is_cpu and is_concrete(key)


def _on_host(key: torch.Tensor, first: int, seconds: Sequence[int]) -> torch.Tensor:
    """`threefry` of a few counters. Its 130 torch operators would take thirty times as long."""
    one = sum(1 << 64 * i for i in range(len(seconds)))
    k0, k1 = [(word & _WORD) * one for word in key.tolist()]
    a, b = _rounds(k0, k1, first * one, sum(word << 64 * i for i, word in enumerate(seconds)), one)
    words = [half >> 64 * i & _WORD for i in range(len(seconds)) for half in (a, b)]
    return torch.tensor(words, dtype=torch.int64, device="cpu").view(-1, 2)


def check_key(operation: str, key: object) -> None:
    if not isinstance(key, torch.Tensor) or key.dtype != torch.int64 or key.shape != (2,):
        raise TypeError(
            f"{operation}: key must be an int64 tensor of shape (2,), got {describe(key)}. "
            "Make one with mx.random.key(seed)."
        )


def required_key(
    operation: str, key: torch.Tensor | None, use: str | None, device: torch.device
) -> torch.Tensor | None:
    """The key for `device` if something has a `use` for it, and otherwise None.

    An upload would make the host wait for an Ascend, so there a key on the host stays where it is.
    """
    if key is not None:
        check_key(operation, key)
    elif use:
        raise ValueError(f"{operation}: {use} needs a key, got None. Pass key=mx.random.key(seed).")
    if key is None or not use:
        return None
    return key if device.type == "npu" and key.is_cpu and is_concrete(key) else key.to(device)


def _words(operation: str, name: str, value: int | torch.Tensor) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        if value.ndim != 0 or value.is_floating_point() or value.is_complex():
            raise TypeError(f"{operation}: {name} must be one integer, got {describe(value)}.")
        value = value.long()
        return torch.stack([value >> 32 & _WORD, value & _WORD])
    if not isinstance(value, int):
        value = as_int(operation, name, value)
    if not -(2**63) <= value < 2**64:
        raise ValueError(f"{operation}: {name} must fit in 64 bits, got {value}.")
    return torch.tensor([value // 2**32 % 2**32, value % 2**32])


def key(seed: int | torch.Tensor) -> torch.Tensor:
    """The key of a 64-bit seed."""
    return _words("random.key", "seed", seed)


def split(key: torch.Tensor, num: int = 2) -> torch.Tensor:
    """`num` independent keys, as the rows of a tensor."""
    check_key("random.split", key)
    if not 0 <= as_int("random.split", "num", num) <= _WORD:
        raise ValueError(f"random.split: num must be from 0 to 2**32 - 1, got {num}.")
    if _is_readable(key) and 0 < num <= _FEW:
        return _on_host(key, _SPLIT, range(num))
    return threefry(key, _SPLIT, torch.arange(num, device=key.device))


def fold_in(key: torch.Tensor, data: int | torch.Tensor) -> torch.Tensor:
    """A key derived from `key` and an integer, such as a step number."""
    check_key("random.fold_in", key)
    words = _words("random.fold_in", "data", data).to(key.device)
    if _is_readable(key) and _is_readable(words):
        first, second = words.tolist()
        return _on_host(key, first + _FOLD_IN, [second])[0]
    high, low = words
    return threefry(key, high + _FOLD_IN, low)
