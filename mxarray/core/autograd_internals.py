"""Torch's private APIs that tell where in autograd a call is, and that step outside it."""

import contextlib
from collections.abc import Iterator

import torch
from torch._C import _functorch
from torch.utils import _python_dispatch

from mxarray.core.torch_internals import is_concrete


def in_backward() -> bool:
    """Whether this thread is in a backward pass, as a checkpoint's recomputation is."""
    return torch._C._current_graph_task_id() != -1


def in_function_forward() -> bool:
    """Whether an autograd Function's forward is running, such as a reentrant checkpoint's first pass."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def in_nonreentrant_recomputation() -> bool:
    """Whether a checkpoint is running a pass only for the tensors that it saves, and will drop its graph."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and "_recomputation_hook" in getattr(hooks[0], "__qualname__", "")


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether `module` is a result of `torch.compile`, or had its `compile` method called."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide operators from autograd, autocast, `torch.func` and dispatch modes."""
    with contextlib.ExitStack() as stack:
        if torch._C._are_functorch_transforms_active():
            from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

            stack.enter_context(temporarily_clear_interpreter_stack())
        if torch._C._len_torch_dispatch_stack():  # selective checkpointing matches operators by their count
            stack.enter_context(_python_dispatch._disable_current_modes())
        with torch.no_grad(), torch._C._DisableAutocast():
            yield


def untracked(tensor: torch.Tensor) -> torch.Tensor:
    """The values of `tensor`, without any derivative. A batch of vmap stays one. Use it in `unobserved`."""
    while _functorch.is_gradtrackingtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor if _functorch.is_batchedtensor(tensor) else tensor.detach()


def is_known_false(mask: torch.Tensor) -> bool:
    """Whether no value is true, if the host can tell at once and no tracer would miss the branch."""
    if not mask.is_cpu or torch._C._len_torch_dispatch_stack():
        return False
    with unobserved():
        values = untracked(mask)
        return is_concrete(values) and not values.any()
