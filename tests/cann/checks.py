"""What kernels use to refuse a call."""

from tests.cann import elements, loader, nz


class Refusal(Exception):
    """The call is outside the vendor's documented contract."""


def require(condition, message):
    if not condition:
        raise Refusal(message)


def one_of(name, value, allowed):
    require(value in allowed, f"{name} must be one of {list(allowed)}, got {value!r}")


def only_on_950(what):
    require(loader.chip() == "950", f"{what} needs an Ascend 950, and this is an {loader.chip()}")


def absent(**arguments):
    for name, value in arguments.items():
        require(not value, f"{name} must not be given in this mode, got {value}")


def tensor(name, given, dtypes, shape=None, *, ranks=None, c0=None):
    """Require a non-empty tensor: in ND format, or else in NZ with strips of `c0` elements if that is set."""
    require(given is not None, f"{name} is required")
    one_of(f"the dtype of {name}", given.dtype, dtypes)
    require(0 not in given.shape, f"{name} must not be empty, got shape {given.shape}")
    require(
        given.offset == 0 or given.dtype not in elements.FP4,
        f"{name} is FP4 and must start at the start of its storage: torch_npu passes the offset, "
        f"{given.offset}, in bytes although it counts sizes and strides in elements",
    )
    if ranks is not None:
        one_of(f"the rank of {name}", len(given.shape), ranks)
    if shape is not None:
        require(given.shape == tuple(shape), f"{name} must have shape {tuple(shape)}, got {given.shape}")
    if c0 is not None and given.is_nz:
        _nz(name, given, c0)
    else:
        require(given.format == "ND", f"{name} must be in ND format, got {given.format}")


def dense(name, given, dtypes, shape=None, **options):
    """As `tensor`, and contiguous."""
    tensor(name, given, dtypes, shape, **options)
    layout(name, given, transposed=False)


def layout(name, given, *, transposed, axis=-2):
    """Require contiguous storage, seen as it is or with `axis` and the next one exchanged."""
    wanted = "a transposed view of contiguous storage" if transposed else "contiguous"
    require(
        (given.swap(axis) if transposed else given).is_contiguous,
        f"{name} must be {wanted}, got shape {given.shape} with strides {given.strides}",
    )


def orientations(name, given):
    """The values that `transposed` can have for a matrix: two if a dimension of 1 hides the difference."""
    found = [flag for flag, view in ((False, given), (True, given.swap())) if view.is_contiguous]
    require(
        found,
        f"{name} must be contiguous or a transposed view of contiguous storage, "
        f"got shape {given.shape} with strides {given.strides}",
    )
    return found


def _nz(name, given, c0):
    require(1 not in given.shape[-2:], f"{name} is NZ, which allows no dimension of 1, got {given.shape}")
    stored = given.swap() if orientations(name, given)[0] else given
    expected = nz.storage_shape(stored.shape, c0)
    require(
        given.offset == 0 and given.storage == expected,
        f"{name} must be a whole NZ tensor with C0 = {c0}, stored as {expected}; "
        f"got storage {given.storage} at offset {given.offset}",
    )


def since(release, what):
    """Refuse `what` under a CANN release older than `release`."""
    require(
        loader.release() >= release,
        "{} needs CANN {}.{}, and this is {}.{}".format(what, *release, *loader.release()),
    )
