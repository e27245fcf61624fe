"""Vector code that writes a block of minifloats as int16, all in integer lanes.

Each lane's values are shifted until the largest fills 15 bits. Then only a value that is thousands of times
smaller can have a bit below the last place. For E4M3 that is about one Gaussian value in a thousand.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mxarray.formats import Element, Minifloat
from mxarray.primitives.backends.cpu.jit import integers
from mxarray.primitives.backends.cpu.jit.compiler import Target
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F32, I8, I16, I32, Value
from mxarray.primitives.backends.cpu.kernels.strips import LINE, Packing

_POWERS = [1 << bit if bit < 8 else 0 for bit in range(16)]


def takes(element: Element) -> bool:
    if type(element) is not Minifloat or not element.signed or element.specials == "fnuz":
        return False
    return element.mantissa_bits in (2, 3) and abs(element.bias) < 64


class Written(NamedTuple):
    unit: Value
    """What the integer 1 is worth in each lane. It is NaN where some code is not finite."""
    inexact: Value
    """In some lane, the position `4 * i + j` is not exact if bit `i` of byte `j` is set."""


def _in_every_byte(numbers: Value) -> Value:
    return numbers.view(I8).take([byte // 4 * 4 for byte in range(4 * (numbers.lanes or 0))])


def _shifted(values: Value, count: int, mask: int) -> Value:
    """Of bytes, which x86 only shifts in pairs."""
    return (values.view(I16) >> count).view(I8) & mask >> count


def _halvings(k: Kernel, codes: Sequence[Value], top: Value, element: Minifloat, target: Target) -> Value:
    """How often to halve each lane's integers for the sum of their squares to stay below 2**31.

    The sum of products of two such lanes is then an int32, by the Cauchy-Schwarz inequality.
    """
    # A bound on the square of each quarter of the top four binades, where 2**30 is 256.
    gap = 2.0**-element.mantissa_bits
    squares = [math.ceil(((1.25 + i % 4 / 4 - gap) * 2 ** (i // 4)) ** 2) for i in range(16)]
    offset, total = _in_every_byte(12 - (top << 2)), k.constant(I8, 0, codes[0].lanes).view(I16)
    for code in codes:
        quarters = _shifted(code, element.mantissa_bits - 2, (1 << element.bits - 1) - 1)
        bounds = integers.look_up_bytes(target, squares, (quarters + offset).max(0))
        total += integers.byte_pairs(target, bounds, k.constant(I8, 1, code.lanes))
    total = integers.widened_pairs(target, total)
    result: Value = (total >= 512).to(I32) + (total >= 2048).to(I32)
    return result


def write(
    k: Kernel, quads: Value, lines: Value, element: Minifloat, packing: Packing, target: Target
) -> Written:
    """Convert one vector's worth of lanes, from lines of four codes per lane to lines of two words."""
    size, mantissa, sizes = integers.vector_bytes(target), element.mantissa_bits, (1 << element.bits - 1) - 1
    count, one = packing.block // 4, 1 << mantissa
    codes = [k.load(quads + quad * LINE, I8, size) for quad in range(count)]
    largest = codes[0] & sizes
    for code in codes[1:]:
        largest = largest.max_unsigned(code & sizes)
    for distance in (16, 8):
        largest = largest.max_unsigned((largest.view(I32) >> distance).view(I8))
    largest = largest.view(I32) & 0xFF
    top = largest >> mantissa
    shift = 15 - top - (_halvings(k, codes, top, element, target) if packing.bounds_norms else 0)

    # A value is its significand, as a byte, times 2 ** (exponent field - bias - 7).
    significands = [(index << 7 - mantissa + (index < one)) % 256 for index in range(16)]
    lowest_bits = [(byte & -byte).bit_length() - 1 if byte else 64 for byte in significands]
    shifts, inexact = _in_every_byte(shift), k.variable(k.constant(I8, 0, size))
    with k.loop(1, count + 1) as step:
        quad = count - step
        code = k.load(quads + quad * LINE, I8, size)
        index = (code & sizes).min(code & one - 1 | one)
        exponent = _shifted(code, mantissa, sizes) + shifts
        is_lost = integers.look_up_bytes(target, lowest_bits, index) + exponent < 8
        inexact.value = inexact.value + inexact.value - is_lost.to(I8, signed=True)
        pairs, signs = integers.look_up_bytes(target, significands, index).view(I16), code.view(I16)
        for half, significand in enumerate((pairs << 8, pairs & -256)):
            # The table has the low byte of each power of two, and eight places on its high byte.
            twice = exponent.take([byte // 2 * 2 + half for byte in range(size)]) ^ k.vector(
                I8, [0, 8] * (size // 2)
            )
            power = integers.look_up_bytes(target, _POWERS, twice).view(I16)
            words = (significand.to(I32) * power.to(I32) >> 16).to(I16)
            words = integers.with_sign(target, words, signs << 16 - 8 * half - element.bits)
            k.store(lines + (2 * quad + half) * LINE, words)
    unit = (128 - element.bias - shift << 23).view(F32)
    return Written((largest > element.max_code).where(math.nan, unit), inexact.value.view(I32))
