"""The stored fields of the library's own values, and the checked way back.

Files and pickles both use these names, so changing one needs a new `VERSION`. A value that an older version
can hold is still written in that version.
"""

from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from mxarray import formats, recipes
from mxarray.core import packing, scale_layouts
from mxarray.core.errors import as_int, check_choice, check_dtype, describe
from mxarray.core.groups import Groups, check_ends, wrap_ends
from mxarray.core.keys import check_key
from mxarray.core.layouts import TILE_ROWS, Layout
from mxarray.core.record import CLASSES, Record, is_built_in
from mxarray.core.tensor import QuantizedTensor, assemble, evolve, stored
from mxarray.core.validation import check_operand, check_optional_parts, check_quantized, check_scale_layout
from mxarray.formats import Format, Hadamard, PowerOfTwo, Quantizer
from mxarray.formats.powers import Powers
from mxarray.mla.cache import Kind, MLACache, _new
from mxarray.mla.weights import MLAWeights
from mxarray.primitives.layouts import portable
from mxarray.training.adaptive import Adaptive
from mxarray.training.delayed import Delayed
from mxarray.training.eden import Eden
from mxarray.training.fused import Fused
from mxarray.training.learned import Learned
from mxarray.training.prepared import PreparedWeight
from mxarray.training.recipe import Dot, Recipe
from mxarray.training.static import Static
from mxarray.training.variables import Variables

VERSION = 2


class MissingClass(ValueError):
    """A stored format needs a class of the user's that is not defined."""


def is_users_own(cls: type) -> bool:
    return issubclass(cls, (formats.Element, formats.Scaling, Adaptive)) and not is_built_in(cls)


_quartet: Any = recipes.quartet.forward.lhs
_BUILT_IN_RULES = {"quartet": _quartet.scale_rule}


def _check_type(operation: str, name: str, value: object, *types: type) -> None:
    if not isinstance(value, types):
        wanted = " or ".join(cls.__name__ for cls in types)
        raise TypeError(f"{operation}: {name} must be of type {wanted}, got {describe(value)}.")


def _integer(width: int, **fields: Any) -> formats.Integer:
    return formats.Integer(width, **fields)


def _users_own(name: str, fields: dict[str, Hashable]) -> Record:
    """Only a class that is already defined can be named, and only its `Record` constructor runs."""
    _check_type("a stored class", "name", name, str)
    _check_type("a stored class", "fields", fields, dict)
    module, _, short = name.rpartition(".")
    found = [cls for cls in CLASSES.values() if cls.__name__ == short and is_users_own(cls)]
    if len({cls.__module__ for cls in found}) > 1:
        found = [cls for cls in found if cls.__module__ == module]
    if not found:
        raise MissingClass(
            f"it holds a format or quantizer built on the class {name}, and a file holds no code. Import or "
            f"define {short} first."
        )
    return found[-1](**fields)


def _quantizer(scale_rule: Any, **fields: Any) -> Quantizer:
    if isinstance(scale_rule, str):
        scale_rule = _BUILT_IN_RULES.get(scale_rule, scale_rule)
    return Quantizer(scale_rule=scale_rule, **fields)


def _groups(ends: torch.Tensor) -> Groups:
    if not (isinstance(ends, torch.Tensor) and ends.dtype == torch.int64 and ends.ndim and ends.shape[-1]):
        raise ValueError(f"Groups: needs one int64 end for each group, got {describe(ends)}.")
    return wrap_ends(ends)


def _quantized(**fields: Any) -> QuantizedTensor:
    name, f = "QuantizedTensor", SimpleNamespace(**fields)
    types = {"format": Format, "layout": Layout, "shape": tuple, "transposed": bool, "vectors": bool}
    for field, cls in types.items():
        _check_type(name, field, fields[field], cls)
    _check_type(name, "groups", f.groups, Groups, type(None))
    check_dtype(name, "dtype", f.dtype)
    check_choice(name, "scale_layout", f.scale_layout, scale_layouts.NAMES)
    shape = torch.Size([as_int(name, "each length in shape", length) for length in f.shape])
    axis, bits, c0 = as_int(name, "axis", f.axis), f.format.element.storage_bits, f.layout.c0
    if not -len(shape) <= axis < 0 or min(shape) < 0 or (c0 and len(shape) < 2) or (f.vectors and axis != -1):
        raise ValueError(f"{name}: shape {f.shape} does not go with axis {axis} and layout {f.layout}.")
    padding = (0, packing.padding(shape[-1], bits))
    if c0:
        padding = (packing.shortfall(shape[-2], TILE_ROWS), packing.shortfall(shape[-1], c0))
    source = SimpleNamespace(shape=shape, dtype=f.dtype)
    q = assemble(
        f.data, f.scales, f.format, axis, source, f.groups, f.scale_layout, f.zero_point, f.global_scale
    )
    q = evolve(q, layout=f.layout, _padding=padding, _vectors=f.vectors)
    _check_type(name, "data", f.data, torch.Tensor)
    if f.data.ndim != len(shape) + (2 if c0 else 0) or q.shape != shape:
        raise ValueError(
            f"{name}: data of shape {tuple(f.data.shape)} does not hold {f.format} of shape {f.shape} in "
            f"layout {f.layout}."
        )
    check_optional_parts(name, q)
    check_scale_layout(name, q, f.scale_layout)
    check_quantized(name, q)
    return q.mT if f.transposed else q


def _prepared(forward: Any, dgrad: Any, recipe: Recipe, rotation_keys: dict[str, Any]) -> PreparedWeight:
    name = "PreparedWeight"
    check_operand(name, "forward", forward)
    check_operand(name, "dgrad", dgrad)
    _check_type(name, "recipe", recipe, Recipe)
    _check_type(name, "rotation_keys", rotation_keys, dict)
    if forward.shape != dgrad.shape or forward.ndim < 2:
        raise ValueError(
            f"{name}: needs two copies of one weight, got {tuple(forward.shape)} and {tuple(dgrad.shape)}."
        )
    rotations = {"forward": recipe.forward.rotation, "dgrad": recipe.dgrad.rotation}
    keyed = [product for product, rotation in rotations.items() if rotation and rotation.needs_key]
    if set(rotation_keys) != set(keyed):
        raise ValueError(f"{name}: its recipe needs rotation keys for {keyed}, got {list(rotation_keys)}.")
    for key in rotation_keys.values():
        _check_type(name, "a rotation key", key, torch.Tensor)
        check_key(name, key.new_empty(key.shape[-1:], device="cpu") if key.shape[-1:] == (2,) else key)
    return PreparedWeight(forward, dgrad, recipe, rotation_keys)


def _variables(**fields: Any) -> Variables:
    for field, entries in fields.items():
        _check_type("Variables", field, entries, dict)
        for entry in entries.values():
            _check_type("Variables", f"each of {field}", entry, Adaptive if field == "quantizers" else dict)
    if len({frozenset(entries) for entries in fields.values()}) > 1:
        raise ValueError(
            f"Variables: needs the same operands throughout, got {[*map(list, fields.values())]}."
        )
    return Variables(**fields)


def _cache(
    format: Any, dtype: Any, widths: Any, paged: bool, tiled: bool, clip: Any, **parts: Any
) -> MLACache:
    name, parts = "MLACache", {field: part for field, part in parts.items() if part is not None}
    _check_type(name, "paged", paged, bool)
    _check_type(name, "tiled", tiled, bool)
    for field in {"latent", "rope", *parts}:
        _check_type(name, field, parts.get(field), torch.Tensor)
    slots = parts["latent"].shape[:-2]  # vmap may have added leading dimensions
    if len(slots) < 1 + paged or parts["rope"].shape[:-2] != slots or (tiled and not paged):
        found = f"{describe(parts['latent'])} and {describe(parts['rope'])}"
        raise ValueError(f"{name}: latent and rope need the same slots, and pages if tiled, got {found}.")
    scales = [1.0 if field in parts else None for field in ("scale", "rope_scale")]
    clip = None if clip == 1 else clip
    model = _new(slots[-2:], paged, widths, dtype, format, scales[0], scales[1], clip, tiled, "meta")
    for field, like in model._parts.items():
        if (parts[field].dtype, parts[field].shape[-2:]) != (like.dtype, like.shape[-2:]):
            raise ValueError(f"{name}: {field} must be {describe(like)}, got {describe(parts[field])}.")
    return MLACache(model._kind, {field: parts[field] for field in model._parts})


class Schema(NamedTuple):
    cls: type
    fields: str
    build: Callable[..., Any] | None = None
    """Takes the fields by name and checks them. By default the class does."""
    added: str = ""
    """A field of version 2. It is left out while it is what version 1 `implied` for the value."""
    implied: Callable[[Any], object] = bool
    since: int = 1


SCHEMAS = {
    "Minifloat": Schema(
        formats.Minifloat, "exponent_bits mantissa_bits bias specials", None, "signed", lambda _: True
    ),
    "Integer": Schema(
        formats.Integer, "width fraction_bits", _integer, "symmetric", lambda i: i.fraction_bits > 0
    ),
    "HiFloat8": Schema(formats.HiFloat8, ""),
    "E8M0": Schema(PowerOfTwo, ""),
    "Codebook": Schema(formats.Codebook, "values", since=2),
    "Powers": Schema(Powers, "width exponent signed", since=2),
    "HiF4": Schema(formats.HiF4, "", since=2),
    "DualLevel": Schema(formats.DualLevel, "", since=2),
    "Format": Schema(Format, "element block scale", None, "outer", lambda f: f.scaling._default_outer),
    "Class": Schema(Record, "name fields", _users_own, since=2),
    "Layout": Schema(Layout, "kind c0"),
    "Quantizer": Schema(
        Quantizer, "format scale_rule rounding target_max symmetric scale_max prescale", _quantizer
    ),
    "Eden": Schema(Eden, "quantizer size"),
    "Learned": Schema(Learned, "format", since=2),
    "Delayed": Schema(Delayed, "format history margin", since=2),
    "Static": Schema(Static, "format", since=2),
    "Fused": Schema(Fused, "format", since=2),
    "Variables": Schema(Variables, "params state quantizers", _variables, since=2),
    "Hadamard": Schema(Hadamard, "size signs"),
    "Dot": Schema(Dot, "lhs rhs rotation"),
    "Recipe": Schema(Recipe, "forward dgrad wgrad requantize clip_mask"),
    "Groups": Schema(Groups, "ends", _groups),
    "QuantizedTensor": Schema(
        QuantizedTensor,
        "data scales global_scale zero_point groups format shape axis dtype layout scale_layout transposed "
        "vectors",
        _quantized,
    ),
    "PreparedWeight": Schema(PreparedWeight, "forward dgrad recipe rotation_keys", _prepared),
    "MLAWeights": Schema(
        MLAWeights, "dq uq_qr uk dkv_kr gamma_cq gamma_ckv smooth eps_cq eps_ckv qc_qr_scale kc_scale"
    ),
    "MLACache": Schema(MLACache, "latent rope scale rope_scale format dtype widths paged tiled clip", _cache),
}
NAMES = {schema.cls: name for name, schema in SCHEMAS.items() if name != "Class"}


def name_of(value: object) -> str | None:
    return "Class" if is_users_own(type(value)) else NAMES.get(type(value))


def version_of(name: str, fields: dict[str, Any]) -> int:
    """The first version that can hold these fields, apart from the values within them."""
    is_new = SCHEMAS[name].added in fields or fields.get("scale_rule") == "mse"
    if name == "Integer":
        is_new |= fields["width"] not in (4, 8)
    elif name == "Format":
        is_new |= fields["scale"] not in (formats.e8m0, formats.e4m3, torch.float32)
    elif name == "QuantizedTensor":
        is_new |= fields["global_scale"] is not None and fields["scales"].is_floating_point()
    return max(SCHEMAS[name].since, 1 + is_new)


def fields_of(value: Any) -> dict[str, Any]:
    """The fields of a value that has a `name_of`, as they would be on any device."""
    if is_users_own(cls := type(value)):
        fields = {name: getattr(value, name) for name in value.__match_args__}
        return {"name": f"{cls.__module__}.{cls.__name__}", "fields": fields}
    schema, own = SCHEMAS[NAMES[cls]], dict[str, object]()
    names = schema.fields.split()
    if isinstance(value, QuantizedTensor):
        check_quantized("QuantizedTensor", value)
        own = {"transposed": value.transposed, "vectors": value._vectors}
        value = stored(portable(evolve(value, _link=None)))
        own["shape"] = tuple(value.shape)
    elif isinstance(value, MLACache):
        kind: Kind = value._kind
        own = {name: value._parts.get(name) for name in names} | kind._asdict()
    elif isinstance(value, Quantizer):
        named = (name for name, rule in _BUILT_IN_RULES.items() if rule == value.scale_rule)
        own = {"scale_rule": next(named, value.scale_rule)}
    fields = {name: own[name] if name in own else getattr(value, name) for name in names}
    if schema.added and getattr(value, schema.added) != schema.implied(value):
        fields[schema.added] = getattr(value, schema.added)
    return fields


def build(name: str, fields: dict[str, Any]) -> Any:
    """The value with these fields. Checks all but the contents of tensors."""
    check_choice("a stored value", "type", name, SCHEMAS)
    schema = SCHEMAS[name]
    if set(fields) - {schema.added} != set(schema.fields.split()):
        raise ValueError(f"{name}: needs the fields {schema.fields.split()}, got {list(fields)}.")
    return (schema.build or schema.cls)(**fields)


def check_contents(value: object) -> None:
    """Check the few tensors whose contents can be invalid."""
    groups, rows = value, None
    if isinstance(value, QuantizedTensor) and value.groups is not None:
        groups, rows = value.groups, stored(value).shape[-2]
    if isinstance(groups, Groups):
        for ends in groups.ends.reshape(-1, len(groups)).tolist():
            check_ends("Groups", ends, rows)
    if isinstance(value, MLACache):
        for name in ("scale", "rope_scale"):
            scale = value._parts.get(name)
            if scale is not None and not bool(((scale > 0) & scale.isfinite()).all()):
                raise ValueError(f"MLACache: {name} must be positive and finite.")
