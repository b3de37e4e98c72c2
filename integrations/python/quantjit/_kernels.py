"""Devices and prepared kernels. They last as long as the process, since a captured graph may replay at any time."""

import ctypes
import functools
from collections.abc import Hashable

from quantjit import _capi, _library
from quantjit.weight import byte_shape, format_named


@functools.cache
def _open(device: Hashable) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    _capi.check(_capi.device_open(_library.handle(), str(device).encode(), handle))
    return handle


def _problem(
    operation: int,
    format: str,
    shape: tuple[int, ...],
    packed: bool = False,
    input: int = _capi.F32,
    output: int = _capi.F32,
    tiled_scales: bool = False,
    activation: int = _capi.NOT_GATED,
    up_format: str | None = None,
    top_k: int = 0,
    combine: bool = False,
) -> bytes:
    """A gated matmul with no `up_format` has a fused weight. `tiled_scales` is of whichever activations are MXFP8."""
    *experts, n, k = shape
    gating = _capi.TWO_WEIGHTS if up_format in (None, format) else _capi.MIXED_WEIGHTS
    if activation and up_format is None:
        gating, n = _capi.FUSED_WEIGHT, n // 2
    return _capi.PROBLEM.pack(
        *(_capi.PROBLEM.size, operation, format_named(format).id, k, n, packed, input, output, 0),
        *(activation, gating, format_named(up_format or format).id),
        *(sum(experts), top_k, combine),
        *(0, tiled_scales, tiled_scales),
        *(0, 0),
    )


@functools.cache
def kernel(device: Hashable, *problem: object) -> int:
    """Takes the arguments of `_problem`."""
    handle = ctypes.c_void_p()
    _capi.check(_capi.prepare(_open(device), _problem(*problem), 1, handle))  # type: ignore[arg-type]
    return handle.value or 0


def workspace_bytes(kernel: int, tokens: int) -> int:
    size = ctypes.c_size_t()
    _capi.check(_capi.workspace_bytes(kernel, tokens, size))
    return size.value


@functools.cache
def packed_bytes(device: Hashable, format: str, shape: tuple[int, ...]) -> int:
    size = ctypes.c_size_t()
    _capi.check(_capi.footprint(_open(device), _problem(_capi.PACK, format, shape), 0, size, ctypes.c_size_t()))
    return size.value


@functools.cache
def _signature(device: Hashable) -> int:
    """Packed arrays are this many bytes longer than they need be. Frameworks move arrays without asking, and bytes that
    were packed for another target, or only flattened, then have the wrong length instead of wrong results."""
    library = _library.describe()
    target = next(found["target"] for found in library["devices"] if found["name"] == str(device))
    return 1 + int(library["targets"].index(target))


def data_shape(device: Hashable, format: str, shape: tuple[int, ...], packed: bool) -> tuple[int, ...]:
    plain = byte_shape(format, shape)
    return (packed_bytes(device, format, shape) + _signature(device),) if packed else plain
