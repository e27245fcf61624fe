"""The short names that the tables give to dtypes."""

import functools

import torch

NAMES = {
    "b": torch.bool,
    "u8": torch.uint8,
    "u16": torch.uint16,
    "u32": torch.uint32,
    "u64": torch.uint64,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
    "f32": torch.float32,
    "f64": torch.float64,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e8m0": torch.float8_e8m0fnu,
}
GROUPS = {"F": "f32 f16 bf16", "I": "i8 u8 i16 i32 i64", "FP8": "e4m3 e5m2"}


@functools.cache
def parse(text):
    return frozenset(NAMES[name] for word in text.split() for name in GROUPS.get(word, word).split())


def show(dtypes):
    return ", ".join(str(dtype).removeprefix("torch.") for dtype in dtypes)
