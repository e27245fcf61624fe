"""`npu_format_cast`, between ND and NZ."""

from tests.cann import checks, elements, loader, nz
from tests.cann.checks import require
from tests.cann.elements import E2M1, E4M3
from tests.cann.entry import EntryPoint

# dtype: (the dtype of the activations it will meet, format, C0)
LAYOUTS = {
    "INT8": ("INT8", "FRACTAL_NZ", 32),
    "UINT8": ("UINT8", "FRACTAL_NZ", 32),
    "HIFLOAT8": ("HIFLOAT8", "FRACTAL_NZ", 32),
    E4M3: (E4M3, "FRACTAL_NZ", 32),
    E2M1: (E4M3, "FRACTAL_NZ_C0_32", 32),
    "FLOAT16": ("FLOAT16", "FRACTAL_NZ", 16),
    "BF16": ("BF16", "FRACTAL_NZ", 16),
}


def plan(src, wanted, partner):
    """The format and storage shape of the result, which torch_npu asks for before it allocates."""
    checks.one_of("the format to cast to", wanted, ["ND", "FRACTAL_NZ"])
    expected_partner, format, c0 = _layout(src)
    if wanted == "ND":
        require(partner == src.dtype, f"customize_dtype must be {src.dtype} for a cast to ND, got {partner}")
        return "ND", src.shape
    require(
        partner == expected_partner,
        f"customize_dtype must be {expected_partner} for {src.dtype} data, got {partner}",
    )
    return format, nz.storage_shape(src.shape, c0)


def format_cast(src, dst):
    _, format, c0 = _layout(src)
    require(
        src.is_nz or dst.is_nz or loader.chip() == "950",
        "dst was allocated as ND: on this chip NZ needs torch.npu.config.allow_internal_format = True",
    )
    checks.dense("dst", dst, [src.dtype], src.shape, c0=c0)
    checks.layout("src", src, transposed=False)
    require(
        {src.format, dst.format} == {"ND", format},
        f"{src.dtype} is cast between ND and {format}, got {src.format} to {dst.format}",
    )
    dst.write(src.read())


def _layout(src):
    checks.one_of("the dtype of src", src.dtype, LAYOUTS)
    partner, format, c0 = LAYOUTS[src.dtype]
    if src.dtype == "UINT8" and src.format == "FRACTAL_NZ_C0_16":  # W4A8 weights without their tag
        format, c0 = src.format, 16
    if src.dtype in ("HIFLOAT8", E4M3, E2M1):
        checks.only_on_950(src.dtype)
    checks.one_of(f"the format of {src.dtype} data", src.format, ["ND", format])
    checks.tensor("src", src, LAYOUTS, ranks=[2, 3] if src.dtype in elements.FP4 else range(2, 7), c0=c0)
    return partner, format, c0


ENTRY_POINTS = {
    "NpuFormatCast": EntryPoint(format_cast, "src dst"),
}
