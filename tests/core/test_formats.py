import copy
import pickle

import pytest

import mxarray as mx

CUSTOM = mx.Format(mx.Minifloat(3, 1), 16)


def test_formats_compare_and_hash_by_value():
    declared = mx.Format(mx.Minifloat(4, 3, 7, "nan"), 32, mx.e8m0)
    assert {mx.mxfp8: "found"}[declared] == "found"
    assert declared != mx.Format(mx.Minifloat(4, 3, 7, "ieee"))
    assert declared != mx.Format(mx.e4m3, 16)


def test_presets_print_as_their_names():
    assert repr(mx.Format(mx.e2m1)) == "mxfp4"
    assert repr(mx.Format(mx.e2m1, 16)) == "Format(element=e2m1, block=16, scale=e8m0)"


def test_replace_validates_and_leaves_the_original():
    assert mx.mxfp8.replace(element=mx.e2m1) == mx.mxfp4
    assert mx.mxfp8.element == mx.e4m3
    with pytest.raises(ValueError, match="block must be from 1"):
        mx.mxfp8.replace(block=0)
    with pytest.raises(TypeError, match="no field 'size'"):
        mx.mxfp8.replace(size=16)


@pytest.mark.parametrize(("value", "field"), [(CUSTOM, "block"), (mx.e4m3, "bias"), (mx.ND, "kind")])
def test_records_are_frozen(value, field):
    with pytest.raises(AttributeError):
        setattr(value, field, 1)


@pytest.mark.parametrize("value", [mx.mxint8, CUSTOM, mx.e8m0, mx.ND, mx.Quantizer(CUSTOM, "even", "away")])
def test_records_survive_pickle_and_copy(value):
    for twin in (pickle.loads(pickle.dumps(value)), copy.deepcopy(value)):
        assert twin == value
        assert repr(twin) == repr(value)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (("e4m3",), TypeError, "element must be one such as"),
        ((mx.e4m3, 2**16 + 1), ValueError, "block must be from 1 to 65536"),
        ((mx.e4m3, True), TypeError, "block must be an integer"),
        ((mx.e4m3, 32, mx.int8), TypeError, "scale must be mx.e8m0"),
    ],
)
def test_bad_formats_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        mx.Format(*arguments)
