"""The legal combinations of weight and cache formats."""

from typing import NamedTuple

from mxarray import formats
from mxarray.formats import Format, mxfp8, per_axis, per_block, per_tensor

TILE = 128


class WeightMode(NamedTuple):
    number: int
    """The vendor's `weight_quant_mode`."""
    down: Format | None
    """Of `x`, `dq` and `dkv_kr`."""
    up: Format | None
    """Of the normalised query and `uq_qr`."""

    @property
    def cache_formats(self) -> dict[Format | None, int]:
        """The caches that it can fill, with the vendor's `kv_cache_quant_mode`."""
        if self.up is None:
            return {None: 0}
        element = self.up.element
        static: dict[Format | None, int] = (
            {per_axis(element): 2} if self.down is None else {per_tensor(element): 1}
        )
        return {None: 0, **static, per_block(element, TILE): 3}


_int8, _fp8, _hif8 = (per_axis(element) for element in (formats.int8, formats.e4m3, formats.hif8))

WEIGHT_MODES = {
    "bfloat16": WeightMode(0, None, None),
    "partly_int8": WeightMode(1, None, _int8),
    "int8": WeightMode(2, _int8, _int8),
    "mxfp8": WeightMode(3, mxfp8, mxfp8),
    "fp8": WeightMode(4, _fp8, _fp8),
    "hif8": WeightMode(5, _hif8, _hif8),
}
CACHE_FORMATS = {
    format: number for mode in WEIGHT_MODES.values() for format, number in mode.cache_formats.items()
}
