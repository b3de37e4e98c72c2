"""All of a matmul's launch that follows from its shapes, types and devices: everything but the addresses."""

import ctypes
import math
from typing import NamedTuple

from quantjit import _capi, _kernels
from quantjit._calls import ACTIVATIONS, BYTES, FLOATS, DType, Matmul, Shape, name_of, require, scale_shape
from quantjit.weight import A, Weight, byte_shape, format_named

# The order in which a launch lists a call's arrays.
X, DATA, BIAS, MULTIPLIER, IDS, SLOT_WEIGHTS, X_SCALES, UP, UP_MULTIPLIER, UP_BIAS = range(10)
OPTIONAL = tuple(range(BIAS, UP_BIAS + 1))

_FIELDS = (
    *("size", "weights", "x", "y", "tokens", "x_stride", "y_stride", "bias", "beta", "flags", "workspace"),
    *("workspace_bytes", "max_blocks", "multiplier", "up_weights", "up_bias", "up_multiplier", "clamp", "ids"),
    *("slot_weights", "weight_scales", "up_scales", "x_scales", "y_scales", "siblings"),
)
Y_FIELD, WORKSPACE_FIELD = _FIELDS.index("y"), _FIELDS.index("workspace")


class Outline(NamedTuple):
    kernel: int
    y_shape: Shape
    workspace_bytes: int
    fields: list[int]  # of qj_matmul_args, with an offset in place of each array's address
    operands: list[tuple[int, DType, int]]  # an array, the type that the kernel reads it in, and its field
    aligned: list[int]  # the arrays that must be copied if they are not aligned
    clamp: object  # which `fields` points at


def require_bytes(weight: Weight[A]) -> None:
    """Checks that a kernel stays within the weight's data."""
    data, format, shape, _ = weight
    if not weight.packed:
        require(f"the data of {format} {list(shape)}", data, BYTES, data.device, byte_shape(format, shape))
    elif data.shape != _kernels.data_shape(data.device, format, shape, True) or name_of(data.dtype) not in BYTES:
        raise ValueError(
            f"these bytes are not {format} {list(shape)} as packed for {data.device}: GGUF bytes must be "
            f"{list(byte_shape(format, shape))}, and a packed weight must be unpacked before it moves, which `to` and "
            "a module's own .to() do"
        )


def needs_alignment(weight: Weight[A]) -> bool:
    """The CPU reads blocks from any address, and so a view of a mapped file is never copied."""
    return (
        str(weight.data.device) != "cpu" or weight.format == "MXFP8" or format_named(weight.format).block_weights == 1
    )


def outline(call: Matmul[A], uint8: DType, int32: DType, float32: DType) -> Outline:
    y_shape = call.result_shape()
    x, weight, bias, dtype, ids, slot_weights, x_scales, activation, clamp, up, up_bias = call
    operands = {
        "x": (X, x.dtype, x),
        "weights": (DATA, uint8, weight),
        "bias": (BIAS, float32, bias),
        "multiplier": (MULTIPLIER, float32, weight.multiplier),
        "ids": (IDS, int32, ids),
        "slot_weights": (SLOT_WEIGHTS, float32, slot_weights),
        "x_scales": (X_SCALES, uint8, x_scales),
        "up_weights": (UP, uint8, up),
        "up_multiplier": (UP_MULTIPLIER, float32, up and up.multiplier),
        "up_bias": (UP_BIAS, float32, up_bias),
    }
    fields = dict.fromkeys(_FIELDS, 0)
    aligned = [] if x_scales is None else [X_SCALES]
    for field, index, each in (("weight_scales", DATA, weight), ("up_scales", UP, up)):
        if each is not None:
            require_bytes(each)
            if not each.packed and needs_alignment(each):
                aligned.append(index)
            if not each.packed and each.format == "MXFP8":
                fields[field], operands[field] = math.prod(each.shape), (index, uint8, each)

    *batch, top_k = (*x.shape[:-1], 0) if ids is None else ids.shape
    tokens = math.prod(batch)
    kernel = _kernels.kernel(
        x.device,
        _capi.MATMUL,
        weight.format,
        weight.shape,
        weight.packed,
        FLOATS[name_of(x.dtype)] if x_scales is None else _capi.MXFP8,
        FLOATS[name_of(dtype)],
        x_scales is not None and x_scales.shape != scale_shape(x.shape, False),
        _capi.NOT_GATED if activation is None else ACTIVATIONS[activation],
        up and up.format,
        top_k,
        slot_weights is not None,
    )
    room = _kernels.workspace_bytes(kernel, tokens)
    fields |= {"size": _capi.MATMUL_ARGS.size, "tokens": tokens, "workspace_bytes": room}
    if weight.packed:
        fields["flags"] |= _capi.CONSTANT_WEIGHTS  # nothing writes them once `pack` has returned
    if ids is not None and x.ndim > ids.ndim:
        fields["flags"] |= _capi.INPUT_PER_SLOT
    limits = None if clamp is None else _capi.Clamp(*clamp)
    if limits is not None:
        fields["clamp"] = ctypes.addressof(limits)
    given = [(index, kind, _FIELDS.index(field)) for field, (index, kind, it) in operands.items() if it is not None]
    return Outline(kernel, tuple(y_shape), room, list(fields.values()), given, aligned, limits)
