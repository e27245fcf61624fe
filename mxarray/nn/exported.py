"""A converted weight as the layers of a checkpoint."""

from collections.abc import Iterator, Sequence

import torch

from mxarray.checkpoints.writing.writer import Inexpressible, Kind, Layer, Tensors
from mxarray.core.tensor import QuantizedTensor
from mxarray.formats import Quantizer
from mxarray.nn import fusing, projecting
from mxarray.nn.hub_names import Piece
from mxarray.nn.packed import Packed
from mxarray.nn.weights import Weight
from mxarray.primitives import layouts
from mxarray.training.delayed import Delayed
from mxarray.training.learned import Learned
from mxarray.training.recipe import Recipe
from mxarray.training.static import Static
from mxarray.training.variables import own_state


def value_of(weight: Weight) -> QuantizedTensor | torch.Tensor:
    """What the forward product multiplies by, as `[..., N, K]`."""
    frozen = weight.held if isinstance(weight.held, Packed) else projecting.packed(weight.module, weight.slot)
    return frozen.weight().forward.mT


def kind_of(recipe: Recipe, value: QuantizedTensor) -> Kind:
    """For a quantizer of inputs that no checkpoint has, this is the most similar one."""
    inputs: object = recipe.forward.lhs
    if isinstance(inputs, (Static, Delayed, Learned)):
        inputs = inputs.format if isinstance(inputs.format, Quantizer) else Quantizer(inputs.format)
    is_static = inputs is not recipe.forward.lhs
    return Kind(
        value.format, value.zero_point is None, inputs if isinstance(inputs, Quantizer) else None, is_static
    )


def check_recipe(recipe: Recipe, value: QuantizedTensor) -> None:
    """Refuse what a `Kind` does not tell."""
    inputs = recipe.forward.lhs
    if recipe.forward.rotation is not None:
        raise Inexpressible("is written without a rotation of the inputs, and the recipe has one")
    if value.axis != -1 or (value.global_scale is not None and value.format.outer is None):
        raise Inexpressible("needs weights that are blocked along the inputs, and have no prescale")
    if isinstance(inputs, Quantizer):
        rule = (
            inputs.scale_rule if inputs.format.is_mx and inputs.scale_rule in ("round_up", "even") else None
        )
        if inputs != Quantizer(inputs.format, rule, symmetric=inputs.symmetric):
            raise Inexpressible(f"rounds inputs to nearest under their amax, unlike {inputs}")
    elif not (inputs is None or isinstance(inputs, Static)):
        raise Inexpressible(f"needs a format or an mx.Static for the inputs, not {inputs!r}")


def input_state(weight: Weight, kind: Kind) -> Tensors:
    """That of its `mx.Static`, with the scale rounded as the format rounds it."""
    variables = projecting.variables_of(weight.module, weight.slot.attribute)
    if variables is None or kind.inputs is None or not kind.is_static:
        return {}
    state = {name: value.cpu() for name, value in own_state(variables.current().state["forward_lhs"]).items()}
    scale = kind.inputs.format.scale
    return state | {"scale": state["scale"].to(scale).float()} if isinstance(scale, torch.dtype) else state


def _rows(q: QuantizedTensor, rows: torch.Tensor) -> QuantizedTensor:
    if torch.equal(rows, torch.arange(len(q))):
        return q
    blocks = torch.zeros(1, dtype=torch.int64)
    if size := q.format.across:
        blocks = rows[::size] // size
        if not torch.equal(rows, (blocks[:, None] * size + torch.arange(size)).flatten()[: len(rows)]):
            raise Inexpressible(f"stores parts of {len(rows)} rows, which would cut tiles of {size}")
    zero_point = None if q.zero_point is None else q.zero_point[blocks]
    return QuantizedTensor.from_parts(
        q.data[rows],
        q.scales[blocks],
        q.format,
        shape=(len(rows), q.shape[-1]),
        zero_point=zero_point,
        global_scale=q.global_scale,
    )


def layers(
    weight: Weight, value: QuantizedTensor, kind: Kind, state: Tensors, pieces: Sequence[Piece]
) -> Iterator[Layer]:
    value = layouts.repacked(layouts.plain(value.to("cpu")), False)
    for name, expert, rows in pieces:
        own = state if expert is None else {entry: values[expert] for entry, values in state.items()}
        matrix = _rows(value if expert is None else value[expert], rows)
        yield Layer(name, weight.layer, kind, matrix, own, expert is not None or ".experts." in name)


def fusion_cautions(model: torch.nn.Module, layers: Sequence[Layer]) -> list[str]:
    """Where vLLM, which joins some layers into one matrix, would compute something else or refuse."""
    by_module = {layer.module: layer for layer in layers}
    mixed, unshared = [], []
    for family in fusing.families(model):
        members = [by_module[name] for name in family if name in by_module]
        if members and (len(members) < len(family) or len({layer.kind for layer in members}) > 1):
            mixed.append(list(family))
        scales = [
            float(scale) for layer in members if (scale := fusing.whole_scale(layer.weight)) is not None
        ]
        if len(set(scales)) > 1:
            unshared.append(
                (max(scales) / max(min(scales), 2.0**-126), list(family), members[0].kind.weights)
            )
    cautions = []
    if mixed:
        cautions.append(f"vLLM joins {', '.join(mixed[0])}, and refuses them unless they have one recipe.")
    if unshared:
        ratio, names, format = max(unshared, key=lambda each: each[0])
        cautions.append(
            f"vLLM joins layers such as q, k and v under one scale, so its results will differ from this "
            f"model's. In {len(unshared)} such groups the scales differ, by {ratio:.2f} times in "
            f"{', '.join(names)}. Give the weights mx.Fused({format}), as mx.recipes.nvfp4_w4a16_fused does."
        )
    return cautions
