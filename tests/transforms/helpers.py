"""Inputs, comparisons and oracles for the tests of gradients."""

import contextlib

import torch

import mxarray as mx


def normal(*shape, seed=0, dtype=torch.float32, grad=False):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator).to(dtype).requires_grad_(grad)


def tracked(*tensors):
    return [tensor.detach().clone().requires_grad_() for tensor in tensors]


def same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def close(found, exact):
    """Equal to a non-zero float64 result, up to float32 sums and one rounding to the dtype of `found`."""
    largest = exact.abs().max().item()
    assert largest > 0
    rounding = torch.finfo(found.dtype).eps
    torch.testing.assert_close(found.double(), exact.double(), rtol=rounding, atol=2e-6 * largest)


def decoded(value):
    plain = mx.dequantize(value, torch.float32) if isinstance(value, mx.QuantizedTensor) else value
    return plain.detach().double()


def grouped_product(a, b, counts):
    """Both forms of a grouped product, in differentiable plain torch."""
    ends = torch.tensor(counts).cumsum(0)
    token = torch.arange(a.shape[0] if b.ndim == 3 else b.shape[0])[:, None]
    member = ((token < ends) & (token >= ends - torch.tensor(counts))).to(a.dtype)
    return torch.einsum("tg,tk,gkn->tn" if b.ndim == 3 else "tg,kt,tn->gkn", member, a, b)


def pull(function, cotangent, *primals):
    """The output and all gradients, through torch's own autograd."""
    primals = tracked(*primals)
    out = function(*primals)
    return out.detach(), *torch.autograd.grad(out, primals, cotangent)


def jit(function, **options):
    return mx.jit(function, **{"backend": "aot_eager", **options})


def counting_jit(function, **options):
    """A compiled function, and the list of graphs that have been compiled for it."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    return mx.jit(function, backend=backend, **options), graphs


@contextlib.contextmanager
def saved_tensors():
    """Collects what autograd saves for the backward pass."""
    saved = []

    def pack(tensor):
        saved.append(tensor.detach())
        return saved[-1]

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield saved


def storage_bytes(tensors):
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def with_rules(function, backward, **options):
    """A custom_vjp that saves nothing."""
    rule = mx.custom_vjp(function, **options)
    rule.defvjp(lambda *args: (function(*args), None), backward)
    return rule
