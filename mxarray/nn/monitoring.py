"""Watching the quantization error of a model's layers while it runs."""

import contextlib
import functools
import itertools
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from mxarray.analysis.measure import quantizer_name
from mxarray.analysis.totals import device_sums
from mxarray.core import autograd_internals as autograd
from mxarray.core.errors import as_int, describe
from mxarray.core.groups import Groups
from mxarray.core.tensor import Operand, QuantizedTensor
from mxarray.core.torch_internals import is_concrete, tree_flatten, tree_unflatten
from mxarray.formats import Request
from mxarray.nn.monitor_log import OPERANDS, Call, Label, Log
from mxarray.nn.monitor_steps import Steps
from mxarray.nn.weights import held, weights_of
from mxarray.training import observing
from mxarray.transforms.autograd import unlinked

_NAME = "nn.monitor"
_SAVED, _GRADIENTS = ("dgrad rhs", "wgrad lhs"), ("dgrad lhs", "wgrad rhs")
_MOST_AWAITED = 1024
_UNCOMPILED = "Compiled layers cannot be observed, so run the model without torch.compile or mx.jit."

Layers = dict[torch.nn.Module, dict[str, str]]
"""For each module, the name in the log of each of its weights."""


def _layers(model: torch.nn.Module) -> Layers:
    layers: Layers = {}
    for weight in weights_of(model):
        if weight.rule is not None:
            layers.setdefault(weight.module, {})[weight.slot.attribute] = weight.label
    if not layers:
        raise ValueError(
            f"{_NAME}: needs a model with quantized layers, got a {type(model).__name__} with none. "
            "mx.nn.convert returns a copy, so monitor and run that."
        )
    for name, module in model.named_modules():
        if autograd.is_compiled(module) and any(part in layers for part in module.modules()):
            raise ValueError(f"{_NAME}: {name or 'the model'} is compiled. {_UNCOMPILED}")
    if any(module in observing.WATCHERS for module in layers):
        raise RuntimeError(f"{_NAME}: a layer can have one monitor at a time. Leave the other's block first.")
    return layers


class _Monitor:
    """Decides which calls and operands are measured, and files them."""

    def __init__(self, model: torch.nn.Module, layers: Layers, every: int) -> None:
        self._layers, self._every, self._steps = layers, every, Steps(model, self._next_step)
        self._names = [name for names in layers.values() for name in names.values()]
        self.log = Log(self._names, self._steps.end)
        self._is_open = True
        self._calls: Counter[tuple[str, bool]] = Counter()
        """How often each layer has run in this step, with and without a possible backward pass."""
        self._awaited: dict[str, deque[Call]] = defaultdict(lambda: deque(maxlen=_MOST_AWAITED))
        """First passes of reentrant checkpoints, which quantize nothing for the backward pass."""
        self._seen: set[str] = set()
        self._watched: set[str] = set()
        self._projecting: set[str] = set()
        self._said: set[str] = set()

    def watch(self, module: torch.nn.Module, weight: str) -> observing.Observers | None:
        name = self._layers[module].get(weight)
        if name is None:
            return None
        if autograd.in_backward():
            return self._watch_recomputation(name)
        self._steps.before_call(held(module, weight))
        self._seen.add(name)
        has_grad, is_first_pass = torch.is_grad_enabled(), autograd.in_function_forward()
        call = Call(self._steps.number, name, has_grad and module.training)
        if is_first_pass and not has_grad:
            self._awaited[name].append(call)
        may_train = has_grad or is_first_pass
        earlier = self._calls[name, may_train]
        self._calls[name, may_train] += 1
        return self._observers(call, OPERANDS) if may_train or earlier % self._every == 0 else None

    def _watch_recomputation(self, name: str) -> observing.Observers | None:
        """Only what the first pass left out. Gradients reach only the pass that autograd recorded."""
        if not torch.is_grad_enabled() or autograd.in_nonreentrant_recomputation():
            return None
        if not self._awaited[name]:
            return self._observers(Call(self._steps.number, name, True), _GRADIENTS)
        call = self._awaited[name].pop()
        call.training = True
        return self._observers(call, _SAVED + _GRADIENTS)

    def _observers(self, call: Call, operands: Collection[str]) -> observing.Observers | None:
        if call.step % self._every:
            return None
        self._watched.add(call.layer)
        numbers = itertools.count(1)
        return lambda: functools.partial(self._observe, call, next(numbers), operands)

    def _observe(
        self,
        call: Call,
        projection: int,
        operands: Collection[str],
        operand: str,
        x: torch.Tensor,
        request: Request,
        result: Operand,
        groups: Groups | None,
    ) -> None:
        if not self._is_open or operand not in operands:
            return
        self._projecting.add(call.layer)
        call.training = call.training or operand in _GRADIENTS
        with autograd.unobserved():
            leaves, tree = tree_flatten((x, request.rotation_key, unlinked(result), groups))
            leaves = [None if leaf is None else autograd.untracked(leaf) for leaf in leaves]
            if not is_concrete(*(leaf for leaf in leaves if leaf is not None)):
                self._say("layers under vmap, a compiler or the meta device have no values to measure.")
                return
            x, key, result, groups = tree_unflatten(leaves, tree)
            sums = device_sums(x, request.replace(rotation_key=key), result, groups)
            self.log._samples.add(Label(call, projection, operand, _format(request, result)), sums)

    def after_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling() and self._steps.after_optimizer(optimizer) and not self._seen:
            self._report_unseen()

    def _next_step(self) -> None:
        self.log._finished = self._steps.number
        self._calls.clear()
        with autograd.unobserved():
            self.log._samples.pack()
        self._report_silent()

    def close(self) -> None:
        self._is_open, self.log._end_step, self.log._finished = False, None, self._steps.number + 1

    def report(self) -> None:
        self._report_silent()
        self._report_unseen()
        passes = max((count for (_, may_train), count in self._calls.items() if may_train), default=0)
        if self._steps.number == 0 and passes > self._every > 1:
            self._say(
                f"no step ended in {passes} passes, so every={self._every} skipped none. "
                "If no torch optimizer updates the weights, call log.step() after each step."
            )

    def _report_silent(self) -> None:
        if silent := self._watched - self._projecting:
            self._say(f"the rule of {self._listed(silent)} did not call mx.project, so it gave no rows.")

    def _report_unseen(self) -> None:
        if unseen := set(self._names) - self._seen:
            self._say(f"{self._listed(unseen)} did not run, or ran compiled, and gave no rows. {_UNCOMPILED}")

    def _listed(self, names: set[str]) -> str:
        first = ", ".join([name for name in self._names if name in names][:4])
        return f"{len(names)} of {len(self._names)} layers ({first}{', ...' if len(names) > 4 else ''})"

    def _say(self, message: str) -> None:
        """Warn once. Reading a log that is still empty then raises the first such message."""
        if message not in self._said:
            self._said.add(message)
            self.log._why_empty = self.log._why_empty or f"{_NAME}: {message}"
            warnings.warn(f"{_NAME}: {message}", stacklevel=2)


def _format(request: Request, result: Operand) -> str | None:
    if request.quantizer is None:
        return None
    return str(result.format) if isinstance(result, QuantizedTensor) else quantizer_name(request.quantizer)


@contextlib.contextmanager
def monitor(model: torch.nn.Module, *, every: int = 1) -> Iterator[Log]:
    """Measure each operand that the model's layers quantize: `with mx.nn.monitor(model) as log: ...`.

    A step ends when the weights are updated, or at `log.step()`. Steps 0, `every`, `2 * every` and so on are
    measured. `log.rows()` gives a dict for each step, layer and operand, with the SNR, the amax and the
    shares clipped and flushed to zero. `log.new_rows()` gives each ended step once, and `log.plot()` a heat
    map. The model's results do not change, and the host waits for an accelerator only when the log is read.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{_NAME}: model must be a torch.nn.Module, got {describe(model)}.")
    if (every := as_int(_NAME, "every", every)) < 1:
        raise ValueError(f"{_NAME}: every must be at least 1, which measures each step, got {every}.")
    layers = _layers(model)
    running = _Monitor(model, layers, every)
    hook = register_optimizer_step_post_hook(running.after_optimizer)
    observing.WATCHERS.update({module: functools.partial(running.watch, module) for module in layers})
    try:
        yield running.log
    finally:
        hook.remove()
        for module in layers:
            del observing.WATCHERS[module]
        running.close()
    running.report()
