"""AdamW as a `torch.optim.Optimizer`."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from mxarray.core import keys
from mxarray.core.errors import as_number, check_float_tensor, describe
from mxarray.core.tensor import Operand
from mxarray.formats import Format
from mxarray.optim import rule, slots
from mxarray.optim.moments import Moments, Quantizers, encode
from mxarray.optim.rule import Settings

_UNSUPPORTED = ("amsgrad", "maximize", "differentiable")


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW` with quantized moments. Each parameter group can have its own options.

    `moments`, `min_size`, `rounding`, `eco` and `key` are those of `mx.optim.adamw`. Parameters are float32,
    bfloat16 or float16, and may be DTensors. `load_state_dict` also takes a state of `torch.optim.AdamW`.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        moments: Moments = "8bit",
        min_size: int = 4096,
        rounding: str = "stochastic",
        eco: bool = False,
        key: torch.Tensor | None = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "moments": moments}
        defaults |= {"min_size": min_size, "rounding": rounding, "eco": eco}
        self._in_use: dict[torch.Tensor, list[Format | None]] = {}
        super().__init__(params, defaults | {"key": _words(keys.key(0) if key is None else key)})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._in_use = {}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        settings = _settings(group)
        for param in group["params"]:
            if param.requires_grad:
                check_float_tensor("AdamW", "each parameter", param)
                _quantizers(param, settings)
        if not isinstance(group["key"], tuple):
            group["key"] = _words(group["key"])
        self.param_groups.append(group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, in place."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        # Not a decorator, which would import the compiler along with mxarray.
        (torch.compiler.disable(self._step_all) if torch.compiler.is_compiling() else self._step_all)()
        return loss

    def _step_all(self) -> None:
        index = 0
        with torch.no_grad():
            for group in self.param_groups:
                settings, key = _settings(group), torch.tensor(group["key"], device="cpu")
                for param in group["params"]:
                    if param.grad is not None:
                        self._step(param, settings, group["lr"], key, index)
                    index += 1

    def _step(self, param: Any, settings: Settings, lr: rule.Scalar, key: torch.Tensor, index: int) -> None:
        check_float_tensor("AdamW", "each gradient", param.grad)
        grad, quantizers, state = param.grad, _quantizers(param, settings), self.state[param]
        if slots.is_distributed(param) and grad.placements != param.placements:
            grad = grad.redistribute(placements=param.placements)
        weight = slots.local(param)
        if not state:
            self._in_use.pop(param, None)
            state["step"] = torch.zeros((), dtype=torch.int64, device="cpu")
            for name, quantizer in zip(slots.NAMES, quantizers, strict=True):
                zeros = torch.zeros(weight.shape, dtype=torch.float32, device=weight.device)
                slots.create(
                    state, name, param, quantizer, encode(zeros, quantizer, slots.local_rows(param), key)
                )
        old: Any = tuple(
            slots.checked(state, n, param, q) for n, q in zip(slots.NAMES, quantizers, strict=True)
        )
        formats = [None if quantizer is None else quantizer.format for quantizer in quantizers]
        if self._in_use.setdefault(param, formats) != formats:
            raise ValueError(
                f"AdamW: the state holds moments in {self._in_use[param]}, got {formats} as the option. To "
                "change moments, make a new optimizer."
            )
        state["step"] += 1
        count = int(state["step"])
        rates, step_keys = settings.rates(lr, count), settings.keys(key, count, index, weight)
        if new := rule.step_in_place(weight, slots.local(grad), old, rates, settings, step_keys):
            for name, quantizer, moment in zip(slots.NAMES, quantizers, new, strict=True):
                slots.create(state, name, param, quantizer, moment)
        torch.autograd.graph.increment_version(param)

    def state_dict(self) -> dict[str, Any]:
        """Holds only tensors, numbers and strings. Formats are recorded by a signature, to be checked."""
        result = super().state_dict()
        for saved, group in zip(result["param_groups"], self.param_groups, strict=True):
            saved["moments"] = _signature(_settings(group))
        return result

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore a state bit for bit. Its formats must be this optimizer's, or float32."""
        states: dict[torch.Tensor, dict[str, Any]] = {}

        def take_states(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            """torch would cast every tensor to the dtype of its parameter, so it gets only the groups."""
            sizes = [[len(g["params"]) for g in each] for each in (self.param_groups, saved["param_groups"])]
            if sizes[0] != sizes[1]:
                raise ValueError(
                    f"AdamW: needs a state with groups of {sizes[0]} parameters, got {sizes[1]}."
                )
            groups = []
            for own, theirs in zip(self.param_groups, saved["param_groups"], strict=True):
                groups.append(own | theirs | {"moments": own["moments"]})
                settings = _settings(groups[-1])
                for param, number in zip(own["params"], theirs["params"], strict=True):
                    if state := saved["state"].get(number):
                        states[param] = _restored(state, param, settings, theirs.get("moments"))
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
            torch.no_grad(),
        ):
            super().load_state_dict(state_dict)


def _words(key: torch.Tensor) -> tuple[int, ...]:
    keys.check_key("AdamW", key)
    return tuple(rule.spread(key).tolist())


def _settings(group: dict[str, Any]) -> Settings:
    lr, betas = group["lr"], group["betas"]
    if not (isinstance(lr, torch.Tensor) and lr.ndim == 0):
        as_number("AdamW", "lr", lr, 0, math.inf)
    if not isinstance(betas, (tuple, list)) or len(betas) != 2:
        raise TypeError(f"AdamW: betas must be two numbers, got {describe(betas)}.")
    for name in _UNSUPPORTED:
        if group.get(name):
            raise ValueError(f"AdamW: has no option {name}, got {name}=True. Use torch.optim.AdamW for that.")
    if group["weight_decay"] and group.get("decoupled_weight_decay") is False:
        raise ValueError("AdamW: needs decoupled weight decay, got the options of torch.optim.Adam.")
    names = ("betas", "eps", "weight_decay", "moments", "min_size", "rounding", "eco")
    return rule.checked_settings("AdamW", *(group[name] for name in names))


def _quantizers(param: torch.Tensor, settings: Settings) -> Quantizers:
    first, second = (
        q if q is not None and param.numel() >= settings.min_size and slots.can_quantize(param, q) else None
        for q in settings.quantizers
    )
    return first, second


def _signature(settings: Settings) -> str:
    return "; ".join(slots.signature(q) for q in settings.quantizers)


def _restored(
    saved: dict[str, Any], param: torch.Tensor, settings: Settings, signature: str | None
) -> dict[str, Any]:
    state = {"step": torch.tensor(int(saved["step"]), device="cpu")}
    for position, (name, quantizer) in enumerate(zip(slots.NAMES, _quantizers(param, settings), strict=True)):
        source = None if name in saved else settings.quantizers[position]
        wanted = slots.signature(source)
        if name not in saved and (signature or ";").split(";")[position].strip() != wanted:
            raise ValueError(
                f"AdamW: needs a state whose moments are '{_signature(settings)}', got '{signature}'. "
                "Pass the moments= that it was saved with."
            )
        parts = {}
        for slot, (dtype, shape) in slots.layout(name, param, source).items():
            part = saved.get(slot)
            fits = isinstance(part, torch.Tensor) and slots.local(part).ndim == len(shape)
            if part is None or not fits or part.shape != shape or (source and part.dtype != dtype):
                raise ValueError(
                    f"AdamW: a parameter of shape {tuple(param.shape)} needs {slot} as {dtype} of shape "
                    f"{shape}, got {describe(part)}. Load the state of these parameters, in the same order."
                )
            if slots.is_distributed(part) != slots.is_distributed(param):
                raise ValueError(
                    f"AdamW: {slot} must be sharded exactly if its parameter is. Load it with "
                    "torch.distributed.checkpoint.state_dict.set_optimizer_state_dict."
                )
            parts[slot] = slots.local(part).to(param.device, dtype, copy=True)
        moment: Operand = slots.read(parts, name, param, source)
        if isinstance(moment, torch.Tensor):
            moment = encode(moment, quantizer, slots.local_rows(param), keys.key(0))
        elif quantizer is None:
            raise ValueError(f"AdamW: needs {name} in float32 for this sharding of a parameter, got codes.")
        slots.create(state, name, param, quantizer, moment)
    return state
