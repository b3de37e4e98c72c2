"""What each operation takes and gives. Only shapes, types and devices are read, so this serves tensors with no data."""

import functools
import math
from collections.abc import Hashable
from typing import Any, Generic, NamedTuple, TypeAlias

from quantjit import _capi
from quantjit.weight import SCALED_CODES, A, Weight, byte_shape

DType: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]

FLOATS = {"float32": _capi.F32, "float16": _capi.F16, "bfloat16": _capi.BF16}
ACTIVATIONS = {"swiglu": _capi.SWIGLU, "geglu": _capi.GEGLU, "swiglu_clamped": _capi.SWIGLU_CLAMPED}
BYTES = ("uint8",)
INDICES = ("int32", "int64")


@functools.cache
def name_of(dtype: DType) -> str:
    return str(dtype).removeprefix("torch.")


def require(name: str, array: A, dtypes: tuple[str, ...] | dict[str, int], device: Hashable, *shapes: Shape) -> None:
    if name_of(array.dtype) not in dtypes:
        raise TypeError(f"{name} is {name_of(array.dtype)}, and must be {' or '.join(dtypes)}")
    if array.device != device:
        if type(array.device) is not type(device):
            raise TypeError(f"one of {name} and the weight is NumPy's, and the other torch's; see quantjit.torch.to")
        raise ValueError(f"{name} is on {array.device}, and must be on {device} with the weight")
    if shapes and array.shape not in shapes:
        raise ValueError(f"{name} is {list(array.shape)}, and must be {' or '.join(str(list(s)) for s in shapes)}")


def as_weight(weight: Weight[A]) -> Weight[A]:
    if not isinstance(weight, Weight):
        raise TypeError(f"a weight must be a Weight, as Weight.from_bytes gives, and not a {type(weight).__name__}")
    return weight


def require_float(dtype: DType) -> None:
    if name_of(dtype) not in FLOATS:
        raise TypeError(f"the result's dtype is {name_of(dtype)}, and must be {' or '.join(FLOATS)}")


def require_weight(name: str, weight: Weight[A], bias: A | None, device: Hashable) -> None:
    if weight.multiplier is not None:
        experts = weight.shape[:-2]
        require(f"{name}'s multiplier", weight.multiplier, FLOATS, device, experts, experts or (1,))
    if bias is not None:
        require(f"{name}'s bias", bias, FLOATS, device, weight.shape[:-1])


def scale_shape(codes: Shape, tiled: bool) -> Shape:
    columns = codes[-1] // SCALED_CODES
    return ((math.prod(codes[:-1]) + 127) // 128 * ((columns + 3) // 4) * 512,) if tiled else (*codes[:-1], columns)


def quantized_shapes(x: A, tiled: bool) -> tuple[Shape, Shape]:
    require("x", x, FLOATS, x.device)
    if not x.shape or x.shape[-1] % SCALED_CODES:
        raise ValueError(f"x is {list(x.shape)}, and rows of MXFP8 must be a multiple of {SCALED_CODES} long")
    return x.shape, scale_shape(x.shape, tiled)


def decoded_shape(weight: Weight[A], rows: A | None, dtype: DType) -> Shape:
    byte_shape(weight.format, weight.shape)
    require_float(dtype)
    require_weight("the weight", weight, None, weight.data.device)
    if rows is None:
        return weight.shape
    if len(weight.shape) != 2:
        raise ValueError("an embedding is one matrix, and this weight has experts")
    require("ids", rows, INDICES, weight.data.device)
    return (*rows.shape, weight.shape[-1])


class Matmul(NamedTuple, Generic[A]):
    x: A
    weight: Weight[A]
    bias: A | None
    dtype: DType
    ids: A | None = None
    slot_weights: A | None = None
    x_scales: A | None = None
    activation: str | None = None
    clamp: tuple[float, ...] | None = None
    up: Weight[A] | None = None
    up_bias: A | None = None

    def result_shape(self) -> Shape:
        x, weight, bias, dtype, ids, slot_weights, x_scales, activation, _, _, _ = self
        device, shape = weight.data.device, x.shape
        require("x", x, FLOATS if x_scales is None else BYTES, device)
        if not shape or shape[-1] != weight.shape[-1]:
            raise ValueError(f"x is {list(shape)}, and must be [..., {weight.shape[-1]}] for this weight")
        if x_scales is not None:
            require("x_scales", x_scales, BYTES, device, scale_shape(shape, False), scale_shape(shape, True))
        require_float(dtype)
        require_weight("the weight", weight, bias, device)
        n = weight.shape[-2] if activation is None else self._gated_width()
        if ids is None and slot_weights is None and len(weight.shape) == 2:
            return (*shape[:-1], n)
        return (*self._routed_shape(), n)

    def _gated_width(self) -> int:
        gate, up, n = self.weight, self.up, self.weight.shape[-2]
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"there is no activation {self.activation!r}; there are {', '.join(ACTIVATIONS)}")
        if self.clamp is not None and (self.activation != "swiglu_clamped" or len(self.clamp) != 3):
            raise ValueError("clamp is (limit, alpha, offset), and only swiglu_clamped takes one")
        if up is None:
            if n % 2 or self.up_bias is not None:
                raise ValueError("with no up, the weight and its bias have gate's rows and then as many of up's")
            return n // 2
        if up.shape != gate.shape:
            raise ValueError(f"gate is {list(gate.shape)} and up is {list(up.shape)}, and they must be alike")
        if up.packed != gate.packed:
            raise ValueError("one of gate and up is packed, and the other is not")
        require("up", up.data, BYTES, gate.data.device)
        require_weight("up", up, self.up_bias, gate.data.device)
        return n

    def _routed_shape(self) -> Shape:
        ids, rows = self.ids, self.x.shape[:-1]
        if ids is None or len(self.weight.shape) != 3:
            raise ValueError("a weight with experts needs ids, and only such a weight takes ids or slot_weights")
        require("ids", ids, INDICES, self.x.device)
        slots: Shape = ids.shape
        if not slots or rows != (slots if len(rows) == len(slots) else slots[:-1]):
            raise ValueError(f"ids is {list(slots)} and x is {list(self.x.shape)}, which needs a row per token or slot")
        if self.slot_weights is None:
            return slots
        require("slot_weights", self.slot_weights, FLOATS, self.x.device, slots)
        return slots[:-1]
