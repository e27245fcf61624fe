"""Control flow and memory access for generating one kernel."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from llvmlite import ir

from mxarray.primitives.backends.cpu.jit.vector import (
    I1,
    I8,
    I32,
    I64,
    Number,
    Type,
    Value,
    call,
    constant,
    vector_type,
    width_of,
)

A = TypeVar("A", bound=tuple[Any, ...])

ENTRY = "kernel"
SIGNATURE = ir.FunctionType(ir.VoidType(), [I64, I64])
_POINTER = ir.PointerType()


class Variable:
    """A value that loops and branches can change."""

    def __init__(self, builder: Any, slot: Any) -> None:
        self._builder, self._slot = builder, slot

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        self._builder.store(new.ir, self._slot)


class Kernel:
    """Builds `void kernel(address of int64 arguments, task number)`. Addresses are int64 values."""

    def __init__(self) -> None:
        self.module = ir.Module()
        function = ir.Function(self.module, SIGNATURE, ENTRY)
        function.attributes.add("nounwind")
        self._stack = ir.IRBuilder(function.append_basic_block())
        self._body = function.append_basic_block()
        self.builder = ir.IRBuilder(self._body)
        self._positions = itertools.count()
        self.address, self.task = (Value(self.builder, argument) for argument in function.args)

    def finish(self) -> str:
        self._stack.branch(self._body)
        self.builder.ret_void()
        return str(self.module)

    def argument(self) -> Value:
        """The next of the host's arguments."""
        return self.load(self.address + 8 * next(self._positions), I64)

    def arguments(self, names: type[A]) -> A:
        """The next arguments, which the host passes as the named tuple `names`."""
        values: list[Any] = [self.argument() for _ in names.__annotations__]
        return names(*values)

    def iota(self, lanes: int) -> Value:
        return self.vector(I32, range(lanes))

    def vector(self, scalar: Type, numbers: Iterable[float]) -> Value:
        items = [ir.Constant(scalar, number) for number in numbers]
        return Value(self.builder, ir.Constant(ir.VectorType(scalar, len(items)), items))

    def lookup(self, scalar: Type, table: Sequence[float], indices: Value) -> Value:
        """`table[indices]`, lane by lane through the stack, which beats a gather on most CPUs."""
        content = ir.Constant(ir.ArrayType(scalar, len(table)), [ir.Constant(scalar, item) for item in table])
        array = ir.GlobalVariable(self.module, content.type, self.module.get_unique_name("table"))
        array.initializer, array.global_constant, array.linkage = content, True, "private"
        base, lanes = Value(self.builder, self.builder.ptrtoint(array, I64)), indices.lanes or 1
        if indices.lanes is None:
            return self.load(base + indices.to(I64) * (width_of(scalar) // 8), scalar)
        step, size = width_of(indices.scalar) // 8, width_of(scalar) // 8
        positions, results = self.buffer(lanes * step), self.buffer(lanes * size)
        self.store(positions, indices)
        for lane in range(lanes):
            position = self.load(positions + lane * step, indices.scalar).to(I64)
            self.store(results + lane * size, self.load(base + position * size, scalar))
        return self.load(results, scalar, lanes)

    def constant(self, scalar: Type, number: Number, lanes: int | None = None) -> Value:
        return number if isinstance(number, Value) else constant(self.builder, scalar, number, lanes)

    def variable(self, initial: Value) -> Variable:
        result = Variable(self.builder, self._stack.alloca(initial.ir.type))
        result.value = initial
        return result

    def buffer(self, size: int) -> Value:
        """The address of `size` bytes of stack."""
        slot = self._stack.alloca(ir.ArrayType(I8, size))
        slot.align = 64
        return Value(self.builder, self.builder.ptrtoint(slot, I64))

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        head, body, end = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(head)
        self.builder.position_at_end(head)
        self.builder.cbranch(condition().ir, body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(head)
        self.builder.position_at_end(end)

    @contextmanager
    def until(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Run the body once, and again for as long as the condition fails after it."""
        body, end = (self.builder.append_basic_block() for _ in range(2))
        self.builder.branch(body)
        self.builder.position_at_end(body)
        yield
        self.builder.cbranch(condition().ir, end, body)
        self.builder.position_at_end(end)

    @contextmanager
    def loop(self, start: Number, stop: Number, step: Number = 1) -> Iterator[Value]:
        index = self.variable(self.constant(I64, start))
        with self.repeat(lambda: index.value < stop):
            current = index.value
            yield current
            index.value = current + step

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.ir):
            yield

    def vectors(
        self, start: Number, stop: Value, lanes: int, body: Callable[[Value, Value | None], None]
    ) -> None:
        """Emit `body(index, None)` for each whole vector of a range, then `body(index, count)` for a rest."""
        whole = stop - (stop - start) % lanes
        with self.loop(start, whole, lanes) as index:
            body(index, None)
        with self.when(whole < stop):
            body(whole, stop - whole)

    def batches(self, start: Value, stop: Value, most: int, body: Callable[[list[Value]], None]) -> None:
        """Emit `body(indices)` for a range, `most` at a time, with a copy for each number that can remain."""
        with self.loop(start, stop, most) as first:
            for count in range(1, most + 1):
                with self.when((stop - first).min(most).equals(count)):
                    body([first + i for i in range(count)])

    def pointer(self, address: Value) -> Any:
        return self.builder.inttoptr(address.ir, _POINTER)

    def load(
        self, address: Value, scalar: Type, lanes: int | None = None, size: Value | None = None
    ) -> Value:
        """With `size`, reads only that many bytes, and the rest is zero."""
        if size is not None:
            staging = self.buffer(width_of(scalar) * (lanes or 1) // 8)
            self.store(staging, self.constant(scalar, 0, lanes))
            self._copy(staging, address, size)
            address = staging
        return Value(
            self.builder, self.builder.load(self.pointer(address), typ=vector_type(scalar, lanes), align=1)
        )

    def store(self, address: Value, value: Value, size: Value | None = None) -> None:
        """With `size`, writes only that many bytes."""
        target = address if size is None else self.buffer(width_of(value.scalar) * (value.lanes or 1) // 8)
        self.builder.store(value.ir, self.pointer(target), align=1)
        if size is not None:
            self._copy(address, target, size)

    def _copy(self, target: Value, source: Value, size: Value) -> None:
        operands = self.pointer(target), self.pointer(source), size.ir, I1(0)
        call(self.builder, "llvm.memcpy.p0.p0.i64", ir.VoidType(), *operands)

    def clear(self, address: Value, size: Value) -> None:
        call(self.builder, "llvm.memset.p0.i64", ir.VoidType(), self.pointer(address), I8(0), size.ir, I1(0))

    def prefetch(self, address: Value) -> None:
        """Start loading into the second-level cache. Any address is safe."""
        call(self.builder, "llvm.prefetch.p0", ir.VoidType(), self.pointer(address), I32(0), I32(2), I32(1))

    def fetch_add(self, address: Value, amount: Value) -> Value:
        pointer = self.builder.inttoptr(address.ir, I64.as_pointer())
        return Value(self.builder, self.builder.atomic_rmw("add", pointer, amount.ir, "monotonic"))

    def call_kernel(self, kernel: Value, arguments: Value, task: Value) -> None:
        self.builder.call(self.builder.inttoptr(kernel.ir, SIGNATURE.as_pointer()), [arguments.ir, task.ir])
