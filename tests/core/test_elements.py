import ml_dtypes
import numpy as np
import pytest

import mxarray as mx
from tests.helpers import ML_DTYPES, code_values


@pytest.mark.parametrize(
    ("element", "dtype"), ML_DTYPES.items(), ids=[t.__name__ for t in ML_DTYPES.values()]
)
def test_codes_mean_what_they_do_in_ml_dtypes(element, dtype):
    info = ml_dtypes.finfo(dtype)
    expected = np.arange(2**info.bits, dtype=np.uint8).view(dtype).astype(np.float64)
    np.testing.assert_array_equal([element.value(code) for code in range(2**info.bits)], expected)
    np.testing.assert_array_equal(code_values(element), expected)
    assert (element.bits, element.max, element.emax) == (info.bits, float(info.max), info.maxexp - 1)


def test_int8_is_twos_complement_and_mx_reads_it_as_fixed_point():
    assert [mx.int8.value(code) for code in (0, 1, 127, 128, 255)] == [0, 1, 127, -128, -1]
    assert [mx.mxint8.grid.value(code) for code in (1, 64, 127, 192)] == [1 / 64, 1, 127 / 64, -1]


def test_odd_widths_are_stored_in_the_next_even_one():
    assert [mx.Minifloat(1, mantissa).storage_bits for mantissa in range(7)] == [4, 4, 4, 6, 6, 8, 8]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((0, 3), ValueError, "at least 1 exponent bit"),
        ((4, -1), ValueError, "mantissa_bits=-1"),
        ((5, 3), ValueError, "at most 8 bits"),
        ((4.0, 3), TypeError, "exponent_bits must be an integer"),
        ((4, 3, 16), ValueError, "bias must be from -49 to 15"),
        ((4, 3, -50), ValueError, "bias must be from -49 to 15"),
        ((4, 3, None, "inf"), ValueError, "specials must be one of"),
        ((1, 2, None, "ieee"), ValueError, "no normal number"),
    ],
)
def test_bad_minifloats_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        mx.Minifloat(*arguments)
