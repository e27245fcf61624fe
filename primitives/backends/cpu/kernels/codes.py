"""Vector code that rounds to, decodes and packs an element type."""

import math

from mxarray.core import noise
from mxarray.formats import Element, HiFloat8, Integer, Minifloat
from mxarray.formats.scaling import TINY
from mxarray.primitives.backends.cpu.jit.kernel import Kernel
from mxarray.primitives.backends.cpu.jit.vector import F16, F32, I1, I8, I16, I32, I64, Value
from mxarray.primitives.backends.cpu.kernels import hifloat8, tables
from mxarray.primitives.backends.cpu.kernels.floats import INFINITY_BITS

_WORDS = {16: I16, 32: I32, 64: I64}


def takes(element: Element) -> bool:
    return type(element) in (Minifloat, Integer, HiFloat8) or tables.takes(element)


def _is_table(element: Element) -> bool:
    """If not, its type is exactly one of those that round by arithmetic."""
    if not takes(element):
        raise TypeError(f"The cpu kernels cannot encode or decode {element}. Check `takes` first.")
    return tables.takes(element)


def _binades(k: Kernel, size: Value, element: Element) -> tuple[Value, Value, int]:
    """The float32 exponent bits of the binade that each size rounds in, its first code, its mantissa bits.

    Codes count steps from zero, so code = first code + size / step. Subnormals use the first normal binade.
    """
    if isinstance(element, Minifloat):
        mantissa, lowest = element.mantissa_bits, 128 - element.bias
        exponent = (size.view(I32) & INFINITY_BITS).max(lowest << 23)
        return exponent, (exponent >> 23 - mantissa) - (lowest << mantissa), mantissa
    exponent = k.constant(I32, element.emax + 127 << 23, size.lanes)
    return exponent, k.constant(I32, 0, size.lanes), element.precision


def _goes_up(fraction: Value, negative: Value, vanished: Value, rounding: str, draws: Value | None) -> Value:
    """Whether a magnitude takes the code above. It has `vanished` if scaling flushed it to zero."""
    if draws is not None:
        return (fraction * 2.0**noise.BITS).to(I32) + draws >= 1 << noise.BITS
    if rounding == "away":
        return fraction >= 0.5
    return negative & ((fraction > 0) | vanished)


def _magnitude_codes(
    k: Kernel,
    size: Value,
    negative: Value,
    nonzero: Value,
    element: Element,
    rounding: str,
    draws: Value | None,
) -> Value:
    if isinstance(element, HiFloat8):
        if rounding in ("nearest", "away"):
            return hifloat8.nearest(size)
        code, above, fraction = hifloat8.neighbours(size.min(element.max))
        return _goes_up(fraction, negative, size.equals(0) & nonzero, rounding, draws).where(above, code)
    size = size.min(max(element.max, -element.min))
    exponent, first, mantissa = _binades(k, size, element)
    if rounding == "nearest":
        # The sum's last place is one step, so the addition rounds, and its low bits are the code.
        return (size + (exponent + (23 - mantissa << 23) + first).view(F32)).view(I32).to(I8)
    if draws is not None:  # in fixed point, the draw carries into the code as often as the fraction says
        fixed = (size * ((254 + mantissa + noise.BITS << 23) - exponent).view(F32)).to(I32)
        return (first + (fixed + draws >> noise.BITS)).to(I8)
    steps = size * ((254 + mantissa << 23) - exponent).view(F32)
    whole = steps.to(I32)
    up = _goes_up(steps - whole.to(F32), negative, steps.equals(0) & nonzero, rounding, draws)
    return (first + whole + up.to(I32)).to(I8)


def encode(
    k: Kernel,
    size: Value,
    negative: Value,
    nonzero: Value,
    element: Element,
    rounding: str,
    draws: Value | None,
) -> Value:
    """The codes, one a byte, of scaled float32 magnitudes. `nonzero` holds where the input was not zero."""
    if _is_table(element):
        if rounding == "floor":
            size = (negative & nonzero & size.equals(0)).where(TINY, size)
        values = (size.view(I32) | negative.to(I32, signed=True) & -(1 << 31)).view(F32)
        return tables.encode(k, values, element, rounding, draws)
    if isinstance(element, Minifloat) and not element.signed:
        never = k.constant(I1, 0, size.lanes)
        return _magnitude_codes(k, negative.where(0, size), never, never, element, rounding, draws)
    code = _magnitude_codes(k, size, negative, nonzero, element, rounding, draws)
    if element.min < -element.max:  # only a negative value may take the last step
        code = (~negative & code.equals(int(-element.min))).where(int(element.max), code)
    if isinstance(element, Integer):
        return negative.where(0 - code, code) & (1 << element.bits) - 1
    if math.isnan(element.value(1 << element.bits - 1)):  # there is no negative zero
        negative = negative & code.differs(0)
    return negative.where(code | 1 << element.bits - 1, code)


def decode(k: Kernel, codes: Value, element: Element) -> Value:
    """The float32 values of codes that are held in 16-bit lanes."""
    if _is_table(element):
        return tables.decode(k, codes, element)
    if isinstance(element, Integer):
        half = 1 << element.bits - 1
        return (((codes & 2 * half - 1) ^ half) - half).to(F32) * 2.0**-element.fraction_bits
    if not isinstance(element, Minifloat):
        return hifloat8.decode(k, codes)
    # Lay the fields into a wider float, subnormals included, and correct the bias. Half precision is the
    # first choice: converting its subnormals is fast, while multiplying float32's is not.
    sign_bit, mantissa = element.bits - element.signed, element.mantissa_bits
    in_half = element.exponent_bits < 5 or (element.exponent_bits == 5 and element.specials == "ieee")
    top, fraction_bits, infinity = (15, 10, 0x7C00) if in_half else (31, 23, INFINITY_BITS)
    codes = codes.to(I16 if in_half else I32)
    size = codes & (1 << sign_bit) - 1
    bits = size << fraction_bits - mantissa
    nan = infinity | 1 << fraction_bits - 1
    if element.specials == "nan":
        bits = (size > element.max_code).where(nan, bits)
    elif element.specials == "fnuz":
        bits = (codes & (2 << sign_bit) - 1).equals(1 << sign_bit).where(nan, bits)
    elif element.specials == "ieee" and element.exponent_bits != 5:
        bits = (size > element.max_code).where(bits | infinity, bits)
    if element.signed:
        bits = bits | (codes << top - sign_bit & 1 << top)
    if in_half:
        return bits.view(F16).to(F32) * 2.0 ** (15 - element.bias)
    return bits.view(F32) * 2.0**64 * 2.0 ** (63 - element.bias)


def _unit(bits: int) -> int:
    """The fewest codes that fill whole bytes."""
    return 8 // math.gcd(bits, 8)


def _packed_size(count: Value | None, bits: int) -> Value | None:
    """The bytes of `count` codes with their padding."""
    unit = _unit(bits)
    return None if count is None else (count + (unit - 1)) // unit * (unit * bits // 8)


def store_codes(k: Kernel, row: Value, column: Value, codes: Value, bits: int, count: Value | None) -> None:
    """Pack and store one code a byte. `column` starts a byte."""
    lanes, unit = codes.lanes or 0, _unit(bits)
    if count is not None and unit > 1:
        codes = (k.iota(lanes) < count.to(I32)).where(codes, 0)
    if bits == 4:
        pairs = codes.view(I16)
        codes = (pairs | pairs >> 4).to(I8)
    elif unit > 1:
        for held in (1, 2, 4)[: unit.bit_length() - 1]:  # each half of a word holds this many codes
            words, low = codes.view(_WORDS[16 * held]), (1 << held * bits) - 1
            codes = words & low | words >> held * (8 - bits) & low << held * bits
        codes = codes.view(I8).take([i for i in range(lanes) if i % unit < unit * bits // 8])
    k.store(row + column * bits // 8, codes, _packed_size(count, bits))


def load_codes(k: Kernel, row: Value, column: Value, bits: int, lanes: int, count: Value | None) -> Value:
    """Load and unpack to 16-bit lanes. Bits above the code's own are arbitrary."""
    data = k.load(row + column * bits // 8, I8, lanes * bits // 8, _packed_size(count, bits))
    if bits == 4:
        pairs = data.to(I32)
        return (pairs | pairs << 12).view(I16)
    if (unit := _unit(bits)) > 1:
        size = unit * bits // 8
        data = data.take([i // unit * size + min(i % unit, size - 1) for i in range(lanes)])
        for held in reversed((1, 2, 4)[: unit.bit_length() - 1]):
            words, low = data.view(_WORDS[16 * held]), (1 << held * bits) - 1
            data = words & low | words << held * (8 - bits) & low << 8 * held
    return data.view(I8).to(I16)
