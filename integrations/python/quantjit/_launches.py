"""Launches kernels on any library's arrays. Every buffer comes from that library, and every launch is in its stream."""

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any, Generic, TypeAlias

from quantjit import _capi, _kernels
from quantjit._calls import FLOATS, DType, Matmul, Shape, decoded_shape, name_of, quantized_shapes
from quantjit._kernels import data_shape, kernel
from quantjit._outlines import (
    IDS,
    OPTIONAL,
    UP,
    UP_MULTIPLIER,
    WORKSPACE_FIELD,
    Y_FIELD,
    Outline,
    needs_alignment,
    outline,
    require_bytes,
)
from quantjit.weight import A, Weight

Likeness: TypeAlias = tuple[object, ...]  # all that an outline depends on
_MOST_KNOWN = 1 << 14  # a model's few shapes times the token counts that it meets


class Launcher(ABC, Generic[A]):
    uint8: DType
    int32: DType
    float32: DType

    def __init__(self) -> None:
        self._known: dict[Likeness, Outline] = {}

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType, device: Hashable) -> A:
        """A dense array that is aligned to 16 bytes."""

    @abstractmethod
    def address(self, array: A) -> int: ...

    @abstractmethod
    def dense(self, array: A, dtype: DType) -> A:
        """The array itself if it is contiguous and of this type, or else a copy that is."""

    @abstractmethod
    def stream(self, device: Hashable) -> int: ...

    @abstractmethod
    def wait(self, device: Hashable) -> None:
        """Returns when the stream's work is done."""

    def _aligned(self, array: A) -> A:
        """A view may start at any byte."""
        if self.address(array) % _capi.ALIGNMENT == 0:
            return array
        copy = self.empty(array.shape, array.dtype, array.device)
        copy[...] = array
        return copy

    def _indices(self, array: A) -> A:
        # Narrowing alone would turn 2^32 into the valid index 0.
        return self.dense(array if array.dtype == self.int32 else array.clip(-1, 2**31 - 1), self.int32)

    def _hold(self, held: list[A], array: A, dtype: DType) -> int:
        """The address of the array's dense form, which lives as long as `held`."""
        held.append(array := self.dense(array, dtype))
        return self.address(array)

    def _bytes(self, held: list[A], weight: Weight[A], expert: int | None = None) -> tuple[int, int]:
        """The addresses of a weight's blocks, or of one expert's, and of its scales if they lie apart."""
        require_bytes(weight)
        if weight.packed:
            skipped = (
                expert * _kernels.packed_bytes(weight.data.device, weight.format, weight.shape[-2:]) if expert else 0
            )
            return self._hold(held, self._aligned(weight.data), self.uint8) + skipped, 0
        planes = [plane if expert is None or plane.ndim == 2 else plane[expert] for plane in weight.planes()]
        if needs_alignment(weight):
            planes = [self._aligned(plane) for plane in planes]
        blocks, *scales = (self._hold(held, plane, self.uint8) for plane in planes)
        return blocks, scales[0] if scales else 0

    def matmul(self, call: Matmul[A]) -> A:
        """Checks a call the first time that it sees its like. After that, only addresses are left to fill in."""
        x, (data, format, shape, multiplier), bias, dtype, ids, slot_weights, x_scales, activation, clamp, up, _ = call
        device = x.device
        likeness: Likeness = (x.shape, x.dtype, device, data.shape, data.dtype, data.device, format, shape, dtype)
        arrays: list[Any] = [x, data, bias, multiplier, ids, slot_weights, x_scales, None, None, call.up_bias]
        if activation is not None or clamp or up:
            likeness += (activation, clamp and tuple(clamp), up and (up.format, up.shape))
            if up is not None:
                arrays[UP], arrays[UP_MULTIPLIER] = up.data, up.multiplier
        for index in OPTIONAL:
            if (array := arrays[index]) is not None:
                likeness += (index, array.shape, array.dtype, array.device)
        if (known := self._known.get(likeness)) is None:
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
            known = self._known[likeness] = outline(call, self.uint8, self.int32, self.float32)
        handle, y_shape, room, fields, operands, aligned, _ = known

        dense, address, fields = self.dense, self.address, fields.copy()
        if ids is not None:
            arrays[IDS] = self._indices(ids)
        for index in aligned:
            arrays[index] = self._aligned(arrays[index])
        for index, its_type, field in operands:
            arrays[index] = array = dense(arrays[index], its_type)
            fields[field] += address(array)
        y = self.empty(y_shape, dtype, device)
        fields[Y_FIELD] = address(y)
        if room:
            # Torch's allocator reuses this only later in the same stream, and under capture keeps it for the graph.
            workspace = self.empty((room,), self.uint8, device)
            fields[WORKSPACE_FIELD] = address(workspace)
        if status := _capi.matmul(handle, _capi.MATMUL_ARGS.pack(*fields), self.stream(device)):
            _capi.fail(status)
        return y

    def decode(self, weight: Weight[A], rows: A | None, dtype: DType) -> A:
        y = self.empty(decoded_shape(weight, rows, dtype), dtype, weight.data.device)
        for expert, matrix in enumerate(y if len(weight.shape) == 3 else [y]):
            self.decode_into(matrix, weight, expert, rows)
        return y

    def decode_into(self, y: A, weight: Weight[A], expert: int, rows: A | None) -> None:
        """Writes rows of one matrix to `y`, which is dense and has room for them."""
        device, (_, format, shape, _) = y.device, weight
        count = shape[-2] if rows is None else math.prod(rows.shape)
        held: list[A] = []
        blocks, scales = self._bytes(held, weight, expert)
        multiplier = 0 if weight.multiplier is None else self._hold(held, weight.multiplier, self.float32)
        if count == 0:
            return  # an empty array's address may be NULL, which means every row
        arguments = _capi.DEQUANTIZE_ARGS.pack(
            _capi.DEQUANTIZE_ARGS.size,
            blocks,
            self.address(y),
            0,  # y_stride
            0 if rows is None else self._hold(held, self._indices(rows), self.int32),
            count,
            multiplier and multiplier + expert * ctypes.sizeof(ctypes.c_float),
            scales,
        )
        output = FLOATS[name_of(y.dtype)]
        handle = kernel(device, _capi.DEQUANTIZE, format, shape[-2:], weight.packed, _capi.F32, output)
        _capi.check(_capi.dequantize(handle, arguments, self.stream(device)))

    def quantize(self, x: A, tiled: bool) -> tuple[A, A]:
        device = x.device
        codes, scales = (self.empty(shape, self.uint8, device) for shape in quantized_shapes(x, tiled))
        if tiled:
            scales[...] = 0  # the kernel leaves their padding alone
        x = self.dense(x, x.dtype)
        buffers = map(self.address, (x, codes, scales))
        arguments = _capi.QUANTIZE_ARGS.pack(_capi.QUANTIZE_ARGS.size, *buffers, math.prod(x.shape[:-1]), 0, 0)
        types = FLOATS[name_of(x.dtype)], _capi.MXFP8
        handle = kernel(device, _capi.QUANTIZE, "MXFP8", (1, x.shape[-1]), False, *types, tiled)
        _capi.check(_capi.quantize(handle, arguments, self.stream(device)))
        return codes, scales

    def convert(self, weight: Weight[A], packed: bool) -> Weight[A]:
        if weight.packed == packed:
            return weight
        device, (_, format, shape, _) = weight.data.device, weight
        held: list[A] = []
        source, scales = self._bytes(held, weight)
        result = weight._replace(data=self.empty(data_shape(device, format, shape, packed), self.uint8, device))
        target, new_scales = self._bytes(held, result)
        handle = kernel(device, _capi.PACK if packed else _capi.UNPACK, format, shape)
        if packed:
            _capi.check(_capi.pack(handle, source, scales, target, self.stream(device)))
            self.wait(device)  # matmuls fetch packed weights without waiting for the kernel before them
        else:
            _capi.check(_capi.unpack(handle, source, target, new_scales, self.stream(device)))
        return result
