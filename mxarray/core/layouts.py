"""How the codes of a quantized tensor lie in memory."""

import torch

from mxarray.core.errors import as_int, check_choice
from mxarray.core.packing import extended, shortfall
from mxarray.core.record import Record, named

TILE_ROWS = 16


class Layout(Record):
    """`mx.ND` is row-major order. `mx.NZ` is Ascend's order: columns of tiles of 16 rows by `c0` codes."""

    kind: str
    c0: int | None

    def __init__(self, kind: str, c0: int | None = None) -> None:
        check_choice("Layout", "kind", kind, ("ND", "NZ"))
        c0 = None if c0 is None else as_int("Layout", "c0", c0)
        if c0 not in ((32, 64) if kind == "NZ" else (None,)):
            raise ValueError(f"Layout: c0 must be 32 or 64 for NZ and None for ND, got {c0} for {kind}.")
        self._fill(kind, c0)


ND = named("ND", Layout("ND"))
NZ = named("NZ", Layout("NZ", 32))


def pad_matrices(x: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """`x` with zeros added up to multiples of `rows` and `columns`."""
    down, across = shortfall(x.shape[-2], rows), shortfall(x.shape[-1], columns)
    return extended(x, -2, down, across) if down or across else x


def tile(data: torch.Tensor, tile_bytes: int) -> torch.Tensor:
    """`[..., R, C]` bytes as `[..., ⌈C / tile_bytes⌉, ⌈R / 16⌉, 16, tile_bytes]`."""
    data = pad_matrices(data, TILE_ROWS, tile_bytes)
    *batch, rows, width = data.shape
    tiles = data.reshape(*batch, rows // TILE_ROWS, TILE_ROWS, width // tile_bytes, tile_bytes)
    return tiles.movedim(-2, -4).contiguous()


def untile(tiles: torch.Tensor, rows: int, row_bytes: int) -> torch.Tensor:
    return tiles.movedim(-4, -2).flatten(-2).flatten(-3, -2)[..., :rows, :row_bytes].contiguous()
