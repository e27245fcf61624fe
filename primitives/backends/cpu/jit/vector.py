"""LLVM scalars and vectors with Python operators, so that a kernel reads like array code."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from llvmlite import ir

I1, I8, I16, I32, I64 = (ir.IntType(width) for width in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()

Type: TypeAlias = Any
Number: TypeAlias = "Value | int | float"


class _BFloat16(ir.HalfType):  # type: ignore[misc]
    """llvmlite has no name for it."""

    _instance_cache = None

    def __new__(cls) -> "_BFloat16":
        return object.__new__(cls)

    def __str__(self) -> str:
        return "bfloat"


def width_of(scalar: Type) -> int:
    return int(scalar.width) if isinstance(scalar, ir.IntType) else {F16: 16, F32: 32, F64: 64}[scalar]


def vector_type(scalar: Type, lanes: int | None) -> Type:
    return scalar if lanes is None else ir.VectorType(scalar, lanes)


def constant(builder: Any, scalar: Type, number: int | float, lanes: int | None = None) -> "Value":
    one = ir.Constant(scalar, number if isinstance(scalar, ir.IntType) else float(number))
    return Value(builder, one if lanes is None else ir.Constant(ir.VectorType(scalar, lanes), [one] * lanes))


def call(builder: Any, name: str, result: Type, *operands: Any) -> Any:
    """Call an intrinsic or a C library function."""
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(result, [o.type for o in operands]), name)
    return builder.call(function, operands)


def _operator(on_ints: str, on_floats: str = "", swap: bool = False) -> Callable[["Value", Number], "Value"]:
    def apply(self: "Value", other: Number) -> "Value":
        a, b = self.paired(other)
        emit = getattr(self.builder, on_floats if self.is_float else on_ints)
        return Value(self.builder, emit(b.ir, a.ir) if swap else emit(a.ir, b.ir))

    return apply


def _comparison(symbol: str) -> Callable[["Value", Number], "Value"]:
    def apply(self: "Value", other: Number) -> "Value":
        a, b = self.paired(other)
        emit = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return Value(self.builder, emit(symbol, a.ir, b.ir))

    return apply


class Value:
    """A scalar or a vector. Scalars and Python numbers broadcast.

    Integers compare as signed, and shift right and divide as unsigned. A comparison with NaN is false.
    """

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.ir = builder, value
        is_vector = isinstance(value.type, ir.VectorType)
        self.scalar: Type = value.type.element if is_vector else value.type
        self.lanes: int | None = value.type.count if is_vector else None
        self.is_float = not isinstance(self.scalar, ir.IntType)

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swap=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(symbol) for symbol in ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")

    def __invert__(self) -> "Value":
        return self ^ -1

    def __bool__(self) -> bool:
        raise TypeError("A kernel's value is not known while it is generated. Use `where` or `Kernel.when`.")

    def _new(self, value: Any) -> "Value":
        return Value(self.builder, value)

    def paired(self, other: Number) -> tuple["Value", "Value"]:
        """Both operands, in one type."""
        if not isinstance(other, Value):
            return self, constant(self.builder, self.scalar, other, self.lanes)
        lanes = self.lanes or other.lanes
        return self.splat(lanes), other.splat(lanes)

    def splat(self, lanes: int | None) -> "Value":
        if lanes is None or self.lanes == lanes:
            return self
        single = self.builder.insert_element(
            ir.Constant(ir.VectorType(self.scalar, 1), None), self.ir, I32(0)
        )
        return self._new(single).take([0] * lanes)

    def take(self, indices: Sequence[int], second: "Value | None" = None) -> "Value":
        """Pick lanes, from this vector followed by `second`."""
        mask = ir.Constant(ir.VectorType(I32, len(indices)), list(indices))
        return self._new(self.builder.shuffle_vector(self.ir, (self if second is None else second).ir, mask))

    def joined(self, second: "Value") -> "Value":
        return self.take(range(2 * (self.lanes or 0)), second)

    def view(self, scalar: Type) -> "Value":
        """The same bits as another type. The lane count follows."""
        lanes = self.lanes and self.lanes * width_of(self.scalar) // width_of(scalar)
        return self._new(self.builder.bitcast(self.ir, vector_type(scalar, lanes)))

    def to(self, scalar: Type, signed: bool = False) -> "Value":
        """Convert each lane. Floats truncate toward zero on the way to integers."""
        if scalar == self.scalar:
            return self
        wider, to_float = width_of(scalar) > width_of(self.scalar), not isinstance(scalar, ir.IntType)
        if self.is_float:
            name = ("fpext" if wider else "fptrunc") if to_float else "fptosi"
        else:
            name = "sitofp" if to_float else ("sext" if signed else "zext") if wider else "trunc"
        return self._new(getattr(self.builder, name)(self.ir, vector_type(scalar, self.lanes)))

    def where(self, chosen: Number, otherwise: Number) -> "Value":
        """`chosen` where this mask holds. One of the two must be a `Value`."""
        if isinstance(chosen, Value):
            a, b = chosen.splat(self.lanes).paired(otherwise)
        elif isinstance(otherwise, Value):
            b, a = otherwise.splat(self.lanes).paired(chosen)
        else:
            raise TypeError("where: two Python numbers leave the type open.")
        return self._new(self.builder.select(self.ir, a.ir, b.ir))

    def min(self, other: Number) -> "Value":
        """A NaN in `self` stays."""
        return (self > other).where(other, self)

    def max(self, other: Number) -> "Value":
        """A NaN in `self` stays."""
        return (self < other).where(other, self)

    def _intrinsic(self, name: str, other: Number) -> "Value":
        a, b = self.paired(other)
        name = f"llvm.{name}.v{a.lanes}i{width_of(a.scalar)}"
        return self._new(call(self.builder, name, a.ir.type, a.ir, b.ir))

    def minus_at_most(self, other: Number) -> "Value":
        """Unsigned subtraction that stops at zero."""
        return self._intrinsic("usub.sat", other)

    def plus_at_most(self, other: Number) -> "Value":
        """Unsigned addition that stops at the largest number."""
        return self._intrinsic("uadd.sat", other)

    def max_unsigned(self, other: Number) -> "Value":
        return self._intrinsic("umax", other)

    def at_most_unsigned(self, other: Number) -> "Value":
        a, b = self.paired(other)
        return self._new(self.builder.icmp_unsigned("<=", a.ir, b.ir))

    def mean(self, other: int) -> "Value":
        """Of unsigned 16-bit lanes, rounded up."""
        return (self.to(I32) + (other + 1) >> 1).to(I16)

    def all(self) -> "Value":
        """Whether a mask holds in every lane."""
        if self.lanes is None:
            return self
        return self._new(self.builder.bitcast(self.ir, ir.IntType(self.lanes))).equals(-1)

    def bits(self) -> "Value":
        """A mask as an int64, with bit `i` for lane `i`."""
        return self._new(self.builder.bitcast(self.ir, ir.IntType(self.lanes))).to(I64)

    def lowest_bit(self) -> "Value":
        """The position of the lowest set bit of an int64 that is not zero."""
        return self._new(call(self.builder, "llvm.cttz.i64", I64, self.ir, I1(1)))

    def with_lane(self, lane: int, item: "Value") -> "Value":
        return self._new(self.builder.insert_element(self.ir, item.ir, I32(lane)))

    def shift_signed(self, count: int) -> "Value":
        """Shift right, repeating the sign bit."""
        return self._new(self.builder.ashr(self.ir, self.paired(count)[1].ir))

    def plus_product(self, a: "Value", b: Number) -> "Value":
        """`self + a * b` on float vectors, fused where the CPU can."""
        a, b = a.paired(b)
        name = f"llvm.fmuladd.v{self.lanes}f{width_of(self.scalar)}"
        return self._new(call(self.builder, name, self.ir.type, a.ir, b.ir, self.ir))

    def plus_pair_products(self, a: "Value", b: "Value") -> "Value":
        """Add the two bfloat16 products of each 32-bit lane. AVX-512 only, and it flushes subnormals."""
        pairs = [self.builder.bitcast(v.ir, ir.VectorType(_BFloat16(), 32)) for v in (a, b)]
        return self._new(
            call(self.builder, "llvm.x86.avx512bf16.dpbf16ps.512", self.ir.type, self.ir, *pairs)
        )

    def permuted(self, indices: "Value") -> "Value":
        """`self[indices % lanes]`, for 8 lanes of 32 bits with AVX2, or 32 lanes of 16 bits with AVX-512."""
        name = "llvm.x86.avx2.permd" if self.lanes == 8 else "llvm.x86.avx512.permvar.hi.512"
        return self._new(call(self.builder, name, self.ir.type, self.ir, indices.ir))

    def bytes_at(self, indices: "Value") -> "Value":
        """`self[indices % lanes]`, for 64 or 128 bytes and 64 indices. It needs AVX-512 VBMI."""
        if self.lanes == 64:
            name, operands = "permvar.qi.512", [self, indices]
        else:
            name, operands = "vpermi2var.qi.512", [self.take(range(64)), indices, self.take(range(64, 128))]
        return self._new(
            call(self.builder, f"llvm.x86.avx512.{name}", indices.ir.type, *(v.ir for v in operands))
        )

    def to_bfloat16(self, second: "Value") -> "Value":
        """The bits of 16 lanes and of the next 16, rounded to even. AVX-512 only; it flushes subnormals."""
        name, result = "llvm.x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(_BFloat16(), 32)
        return self._new(
            self.builder.bitcast(call(self.builder, name, result, second.ir, self.ir), vector_type(I16, 32))
        )

    def opaque(self) -> "Value":
        """The same register. LLVM cannot merge the shuffles around it into slower ones. x86 only."""
        signature = ir.FunctionType(self.ir.type, [self.ir.type])
        return self._new(self.builder.asm(signature, "", "=v,0", [self.ir], False))

    def sum(self) -> "Value":
        """Over the lanes, by halves."""
        value = self
        while (half := (value.lanes or 0) // 2) > 0:
            value = value.take(range(half)) + value.take(range(half, 2 * half))
        return self._new(self.builder.extract_element(value.ir, I32(0)))

    def abs(self) -> "Value":
        return (self.view(I32) & 0x7FFFFFFF).view(F32)

    def sqrt(self) -> "Value":
        name = f"llvm.sqrt.v{self.lanes}f{width_of(self.scalar)}"
        return self._new(call(self.builder, name, self.ir.type, self.ir))

    def rough_rsqrt(self) -> "Value":
        """`1 / sqrt` to 11 bits or more, for 8 lanes with AVX, or 16 with AVX-512."""
        if self.lanes == 8:
            return self._new(call(self.builder, "llvm.x86.avx.rsqrt.ps.256", self.ir.type, self.ir))
        name = "llvm.x86.avx512.rsqrt14.ps.512"
        return self._new(call(self.builder, name, self.ir.type, self.ir, self.ir, I16(-1)))

    def union(self) -> "Value":
        """The bitwise or over the lanes of an integer vector."""
        name = f"llvm.vector.reduce.or.v{self.lanes}i{width_of(self.scalar)}"
        return self._new(call(self.builder, name, self.scalar, self.ir))

    def largest(self) -> "Value":
        """The unsigned maximum over the lanes of an integer vector."""
        name = f"llvm.vector.reduce.umax.v{self.lanes}i{width_of(self.scalar)}"
        return self._new(call(self.builder, name, self.scalar, self.ir))
