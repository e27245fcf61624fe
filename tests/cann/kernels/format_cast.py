"""`npu_format_cast`, between ND and NZ.

The vendor's functions named here are in ops-math, conversion/npu_format_cast/aclnn_npu_format_cast.cpp. An A2
or A3 does not always come this way: see format_cast_graph.py.
"""

from tests.cann import checks, elements, loader, nz
from tests.cann.checks import require
from tests.cann.elements import E2M1, E4M3, HALVES, HIF8
from tests.cann.entry import EntryPoint

ANY_RANK = range(2, 7)

# (dtype, the dtype of the activations it will meet): (format, C0, ranks, first release)
# Check95NdToNzCalculateSizeAndFormatInputs, CheckFormatValid and CalcNdToNz
LAYOUTS_950 = {
    ("INT8", "INT8"): ("FRACTAL_NZ", 32, ANY_RANK, (9, 0)),
    (E4M3, E4M3): ("FRACTAL_NZ", 32, ANY_RANK, (9, 0)),
    ("UINT8", "UINT8"): ("FRACTAL_NZ", 32, ANY_RANK, (9, 1)),
    (HIF8, HIF8): ("FRACTAL_NZ", 32, ANY_RANK, (9, 1)),
    (E2M1, E4M3): ("FRACTAL_NZ_C0_32", 32, [2, 3], (9, 0)),
    # torch_npu calls ranks 4 and 5 NCHW and NCDHW, which only the 8-bit types may be.
    **{(half, half): ("FRACTAL_NZ", 16, [2, 3, 6], (9, 0)) for half in HALVES},
    # INT4 values, one to a word, on their way to `npu_convert_weight_to_int4pack`
    **{("INT32", half): ("FRACTAL_NZ_C0_16", 16, [2, 3], (9, 0)) for half in HALVES},
}

# dtype: {format: C0}. ValidNzShape and ValidDtypeFormatForNz2Nd
BACK_TO_ND_950 = {
    "INT8": {"FRACTAL_NZ": 32},
    "UINT8": {"FRACTAL_NZ": 32, "FRACTAL_NZ_C0_16": 16},  # the second is a W4A8 weight without its tag
    E4M3: {"FRACTAL_NZ": 32},
    E2M1: {"FRACTAL_NZ_C0_32": 32},
    "FLOAT16": {"FRACTAL_NZ": 16},
    "BF16": {"FRACTAL_NZ": 16},
    "INT32": {"FRACTAL_NZ_C0_16": 16, "FRACTAL_NZ_C0_2": 2},
}

# dtype: C0 on an A2 or A3. CheckDtypeValid and CalcNdToNz
C0_BEFORE_950 = {"INT8": 32, "UINT8": 32, "FLOAT16": 16, "BF16": 16, "INT32": 16}


def plan(src, wanted, partner):
    """The format and storage shape of the result, which torch_npu asks for before it allocates."""
    checks.one_of("the format to cast to", wanted, ["ND", "FRACTAL_NZ"])
    if wanted == "ND":
        if src.format != "FRACTAL_NZ":  # aclnnNpuFormatCastCalculateSizeAndFormat
            checks.since((9, 1), f"a cast from {src.format}")
        return "ND", src.shape
    if loader.chip() != "950":  # torch_npu would hide a refusal here, so `format_cast` makes the checks
        return "FRACTAL_NZ", nz.storage_shape(src.shape, 256 // elements.bits(partner))
    checks.one_of("the pair of the dtype and customize_dtype", (src.dtype, partner), LAYOUTS_950)
    format, c0, ranks, release = LAYOUTS_950[src.dtype, partner]
    checks.since(release, f"a cast of {src.dtype} to NZ")
    checks.tensor("src", src, [src.dtype], ranks=ranks)
    if src.dtype in HALVES:  # ValidateNonQuantMatmulParams
        require(src.shape[-2] != 1, f"a {src.dtype} matrix of one row cannot be cast to NZ")
    return format, nz.storage_shape(src.shape, c0)


def format_cast(src, dst):
    require(
        src.is_nz or dst.is_nz or loader.chip() == "950",
        "dst was allocated as ND: on this chip NZ needs torch.npu.config.allow_internal_format = True",
    )
    plain, tiled = (dst, src) if src.is_nz else (src, dst)
    # CheckGetWorkSpaceSizeInputs
    checks.dense("the ND side", plain, [tiled.dtype], tiled.shape, ranks=ANY_RANK)
    checks.layout("the NZ side", tiled, transposed=False)
    if loader.chip() != "950":
        checks.one_of("on this chip, the dtype of src", src.dtype, C0_BEFORE_950)
        _check_storage(tiled, {"FRACTAL_NZ": C0_BEFORE_950[src.dtype]})
    elif src.is_nz:
        checks.one_of("for a cast to ND, the dtype of src", src.dtype, BACK_TO_ND_950)
        _check_storage(src, BACK_TO_ND_950[src.dtype])
    else:
        _check_storage(dst, {dst.format: dst.storage[-1]})
    # torch_npu gives the result the offset of the source, though it is written from the start of its storage.
    require(src.offset == 0, f"src must start at the start of its storage, got offset {src.offset}")
    dst.write(src.read())


def _check_storage(tiled, layouts):
    """ValidNz2NdShape."""
    checks.one_of(f"the format of {tiled.dtype} data", tiled.format, layouts)
    expected = nz.storage_shape(tiled.shape, layouts[tiled.format])
    require(
        tiled.storage == expected,
        f"an NZ tensor of shape {tiled.shape} must be stored as {expected}, got {tiled.storage}",
    )


ENTRY_POINTS = {
    "NpuFormatCast": EntryPoint(format_cast, "src dst"),
}
