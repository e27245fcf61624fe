"""The FRACTAL_NZ layout: a matrix cut into strips of C0 columns, each padded to a multiple of 16 rows."""

import numpy as np


def storage_shape(shape, c0):
    *batch, rows, columns = shape
    return (*batch, -(-columns // c0), -(-rows // 16), 16, c0)


def positions(shape, c0):
    """The index in flat NZ storage of each element of an array of `shape`."""
    *batch, strips, tiles, _, _ = storage_shape(shape, c0)
    strip_size = tiles * 16 * c0
    row, column = np.ogrid[: shape[-2], : shape[-1]]
    matrix = np.arange(np.prod(batch, dtype=int)).reshape(*batch, 1, 1)
    return (matrix * strips + column // c0) * strip_size + row * c0 + column % c0
