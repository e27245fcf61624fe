"""Intel's matrix unit. It has eight tile registers, which are all given 16 rows of 64 bytes here."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import I8, I64, Value, call

ROWS, ROW_BYTES = 16, 64
TILE_BYTES = ROWS * ROW_BYTES


class Registers:
    def __init__(self, k: Kernel) -> None:
        self._k = k

    def _emit(self, name: str, *numbers: int, address: Value | None = None) -> None:
        memory = () if address is None else (self._k.pointer(address), I64(ROW_BYTES))
        call(self._k.builder, f"llvm.x86.{name}", ir.VoidType(), *map(I8, numbers), *memory)

    def clear(self, tile: int) -> None:
        self._emit("tilezero", tile)

    def load(self, tile: int, address: Value) -> None:
        self._emit("tileloadd64", tile, address=address)

    def stream(self, tile: int, address: Value) -> None:
        """`load`, for data that should not push other data out of the first-level cache."""
        self._emit("tileloaddt164", tile, address=address)

    def store(self, tile: int, address: Value) -> None:
        self._emit("tilestored64", tile, address=address)

    def add_product(self, sums: int, left: int, right: int) -> None:
        """16 x 32 bfloat16 values, times 16 rows of 16 pairs, in float32. Subnormals are flushed."""
        self._emit("tdpbf16ps", sums, left, right)


@contextmanager
def registers(k: Kernel) -> Iterator[Registers]:
    """Configures the tiles, and releases them so that a thread switch need not save them."""
    palette, widths, heights = [1] + [0] * 15, [ROW_BYTES, 0] * 8 + [0] * 16, [ROWS] * 8 + [0] * 8
    k.store(configuration := k.buffer(64), k.vector(I8, palette + widths + heights))
    call(k.builder, "llvm.x86.ldtilecfg", ir.VoidType(), k.pointer(configuration))
    yield Registers(k)
    call(k.builder, "llvm.x86.tilerelease", ir.VoidType())
