"""The quick flattening, against torch's own."""

import collections

import torch
from torch.utils import _pytree

import mxarray as mx
from mxarray.core import trees

Pair = collections.namedtuple("Pair", "left right")


def test_it_agrees_with_torch():
    x, groups = torch.randn(4, 32, requires_grad=True), mx.Groups.from_counts([1, 3])
    q = mx.quantize(x, mx.nvfp4, groups=groups)
    tree = [Pair(x, None), {"b": (q.mT, 3), "a": groups}, collections.OrderedDict(z=mx.mxfp8), x.shape, ()]
    for whole in ((), (mx.QuantizedTensor, mx.Format)):
        leaves, structure = trees.flatten(tree, whole)
        expected, spec = _pytree.tree_flatten(tree, is_leaf=lambda node, whole=whole: isinstance(node, whole))
        assert list(map(id, leaves)) == list(map(id, expected))
        numbers = list(range(len(leaves)))
        ours, theirs = trees.unflatten(numbers, structure), _pytree.tree_unflatten(numbers, spec)
        assert _pytree.tree_flatten(ours) == _pytree.tree_flatten(theirs)
