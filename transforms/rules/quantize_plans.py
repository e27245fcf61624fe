"""Quantizations by built-in quantizers, with their checks and the choice of kernels done once."""

from collections.abc import Callable, Sequence

import torch

from mxarray.core.groups import Groups
from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import Request
from mxarray.primitives import quantize as quantize_primitive
from mxarray.primitives.backends.base import Quantize


def _with_keys(ready: Request, device: torch.device) -> Callable[[Request], Request]:
    """From the request of a call to `ready` with that call's keys."""
    names = [name for name in ("key", "rotation_key") if getattr(ready, name) is not None]
    return lambda request: ready.with_keys({name: getattr(request, name).to(device) for name in names})


def planned(x: torch.Tensor, groups: Groups | None, ready: Sequence[Request]) -> Quantize | None:
    """For requests that `for_backend` has checked. The plan takes them as they were before that."""
    if (
        any(request.has_given for request in ready)
        or (run := quantize_primitive.plan(x, groups, ready)) is None
    ):
        return None
    if not any(request.tensors for request in ready):
        return lambda x, groups, _: run(x, groups, ready)
    binders = [_with_keys(request, x.device) for request in ready]

    def keyed(x: torch.Tensor, groups: Groups | None, requests: Sequence[Request]) -> list[QuantizedTensor]:
        return run(x, groups, [bind(request) for bind, request in zip(binders, requests, strict=True)])

    return keyed
