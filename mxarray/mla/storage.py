"""The rows of a cache tensor `[blocks, block size, 1, width]`, plain or tiled."""

import torch

TILE_BYTES = 32


def _by_row(storage: torch.Tensor, tiled: bool) -> torch.Tensor:
    """A view `[blocks, block size, ...]`. A tiled block holds 32 bytes of every row, then the next 32."""
    if not tiled:
        return storage
    blocks, size, _, width = storage.shape
    tile = TILE_BYTES // storage.itemsize
    return storage.view(blocks, width // tile, size, tile).transpose(1, 2)


def read(storage: torch.Tensor, slots: torch.Tensor, tiled: bool) -> torch.Tensor:
    """`[T, width]`. A negative slot gives the first row."""
    slots, size = slots.clamp(min=0), storage.shape[1]
    return _by_row(storage, tiled)[slots // size, slots % size].flatten(1)


class Writer:
    """Puts rows into slots, with no shape that depends on which slots are negative.

    A padding token repeats the write of a real one, or if there is none rewrites the first row.
    """

    def __init__(self, slots: torch.Tensor, size: int, has_padding: bool) -> None:
        self._real = self._twin = None
        if has_padding:
            self._real, self._twin = (slots >= 0)[:, None], slots.argmax(0, keepdim=True)
            slots = torch.where(slots >= 0, slots, slots[self._twin].clamp(min=0))
        self._index = slots // size, slots % size

    def write(self, storage: torch.Tensor, rows: torch.Tensor, tiled: bool, in_place: bool) -> torch.Tensor:
        view = _by_row(storage, tiled)
        if self._real is not None:
            spare = torch.where(self._real[self._twin], rows[self._twin], view[0, 0].flatten())
            rows = torch.where(self._real, rows, spare.detach())
        rows = rows.reshape(len(rows), *view.shape[2:])
        if in_place:
            view.index_put_(self._index, rows)
            return storage
        view = view.index_put(self._index, rows)
        return view.transpose(1, 2).reshape(storage.shape) if tiled else view
