import pytest
import torch

import mxarray as mx
from mxarray.core.keys import threefry
from tests.helpers import assert_equal, assert_same_bytes


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [
        ([0, 0], [0, 0], [0x6B200159, 0x99BA4EFE]),
        ([0xFFFFFFFF] * 2, [0xFFFFFFFF] * 2, [0x1CB996FC, 0xBB002BE7]),
        ([0x13198A2E, 0x03707344], [0x243F6A88, 0x85A308D3], [0xC4923A9C, 0x483DF7A0]),
    ],
)
def test_random123_known_answers(key, counter, expected):
    assert threefry(torch.tensor(key), *counter).tolist() == expected


@pytest.mark.parametrize(("seed", "words"), [(7, [0, 7]), (2**32 + 5, [1, 5]), (-1, [2**32 - 1] * 2)])
def test_a_key_is_the_two_words_of_its_seed(seed, words):
    assert mx.random.key(seed).tolist() == words
    assert mx.random.key(torch.tensor(seed)).tolist() == words


def test_derived_keys_are_all_different():
    keys = []
    for parent in (mx.random.key(0), mx.random.key(1)):
        steps = [*range(20), -1, 2**32]
        keys += [parent, *mx.random.split(parent, 20), *[mx.random.fold_in(parent, step) for step in steps]]
    assert len({tuple(key.tolist()) for key in keys}) == len(keys)


def test_derivation_is_pure():
    key, state = mx.random.key(3), torch.get_rng_state()
    assert_equal(mx.random.split(key), mx.random.split(key, 5)[:2])
    assert_equal(mx.random.fold_in(key, 4), mx.random.fold_in(key, torch.tensor(4, dtype=torch.int32)))
    assert mx.random.split(key, 0).shape == (0, 2)
    assert key.tolist() == [0, 3]
    assert_equal(torch.get_rng_state(), state)


def test_a_deterministic_rounding_ignores_its_key():
    x = torch.randn(4, 32)
    assert_same_bytes(mx.quantize(x, mx.mxfp8, key=mx.random.key(1)), mx.quantize(x, mx.mxfp8))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mx.random.key(1.5), TypeError, "seed must be an integer"),
        (lambda: mx.random.key(2**64), ValueError, "fit in 64 bits"),
        (lambda: mx.random.key(torch.tensor([1, 2])), TypeError, "one integer"),
        (lambda: mx.random.split(0), TypeError, r"mx.random.key\(seed\)"),
        (lambda: mx.random.split(mx.random.key(0), -1), ValueError, "num must be from 0"),
        (lambda: mx.random.fold_in(torch.zeros(2), 1), TypeError, "int64 tensor"),
        (lambda: mx.quantize(torch.ones(32), mx.mxfp8, key=0), TypeError, "int64 tensor"),
    ],
)
def test_bad_arguments_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("seed", [0, 7, 2**64 - 1])
def test_keys_on_the_host_are_those_of_a_batch(seed):
    key = mx.random.key(seed)
    for derive in (
        lambda key: mx.random.split(key, 9),
        lambda key: mx.random.split(key, 64),
        lambda key: mx.random.fold_in(key, 2**64 - 1),
        lambda key: mx.random.fold_in(key, 3),
    ):
        assert torch.equal(derive(key), torch.vmap(derive)(key[None])[0])
