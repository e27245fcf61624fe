"""The backend's host code on meta tensors, which have no values to read, and its launches compiled."""

from typing import Any, NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

import mxarray as mx
from mxarray.primitives import primitive
from mxarray.primitives.backends import selection


class Launch(NamedTuple):
    kernel: JITFunction
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    @property
    def name(self):
        return self.kernel.__name__

    def compile(self, capability=90):
        """Specialised on its arguments by the steps that Triton takes before a launch on a card."""
        kernel, target = self.kernel, GPUTarget("cuda", capability, 32)
        backend = make_backend(target)
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        options, *source = kernel._pack_args(backend, self.options, *bind(*self.arguments, **self.options))
        return triton.compile(ASTSource(kernel, *source), target, options.__dict__)


def record(monkeypatch):
    """The list that launches go to from now on, in place of a card."""
    launches = []

    def run(kernel, *arguments, grid, warmup, **options):
        launches.append(Launch(kernel, grid, arguments, options))

    monkeypatch.setattr(JITFunction, "run", run)
    monkeypatch.setattr(primitive, "is_concrete", lambda *_: True)
    monkeypatch.setattr(selection.load("cuda"), "device_type", "meta")
    return launches


def blank(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def layer():
    """The arguments of `step` for eight experts."""
    groups = mx.Groups.from_counts([512] * 8).to("meta")
    return blank(4096, 2048), blank(8, 1408, 2048), blank(4096, 1408), groups, mx.random.key(0).to("meta")


def step(recipe, x, w, dy, groups, key):
    """Forward and backward, with `w` stored `[G, N, K]`."""
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
    y = mx.project(x, w.mT, groups, recipe, key)
    return y.detach(), *torch.autograd.grad(y, (x, w), dy)
