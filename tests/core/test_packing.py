import pytest
import torch

from mxarray.core import packing
from tests.helpers import assert_equal, packed


@pytest.mark.parametrize(
    ("bits", "codes", "data"),
    [
        (4, [1, 2, 15], [0x21, 0x0F]),
        (6, [1, 2, 3, 4], [0x81, 0x30, 0x10]),
        (6, [63], [0x3F, 0, 0]),
    ],
)
def test_known_bytes(bits, codes, data):
    assert packing.pack(torch.tensor(codes, dtype=torch.uint8), bits).tolist() == data


@pytest.mark.parametrize(("bits", "unit"), [(4, 2), (6, 4), (8, 1)])
def test_rows_are_zero_padded_bit_streams(bits, unit):
    for length in range(14):
        codes = torch.randint(2**bits, (length, 3, 2), dtype=torch.uint8).permute(2, 1, 0)
        data = packing.pack(codes, bits)
        assert data.is_contiguous()
        assert data.shape[-1] == packing.packed_length(length, bits)
        assert_equal(data, packed(torch.nn.functional.pad(codes, (0, -length % unit)), bits))
        assert_equal(packing.unpack(data, bits, length), codes)
