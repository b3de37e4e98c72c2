"""Launches kernels on any library's arrays. Every buffer comes from that library, and every launch is in its stream."""

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Generic

from quantjit import _capi, _kernels
from quantjit._calls import (
    ACTIVATIONS,
    BYTES,
    FLOATS,
    SCALED_CODES,
    DType,
    Matmul,
    Shape,
    decoded_shape,
    name_of,
    quantized_shapes,
    require,
)
from quantjit._kernels import data_shape, kernel, scales_offset
from quantjit.weight import A, Weight, byte_shape


class Launcher(ABC, Generic[A]):
    uint8: DType
    int32: DType
    float32: DType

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

    def copy(self, array: A) -> A:
        result = self.empty(array.shape, array.dtype, array.device)
        result[...] = array
        return result

    def _indices(self, array: A) -> A:
        # Narrowing alone would turn 2^32 into the valid index 0.
        return self.dense(array if array.dtype == self.int32 else array.clip(-1, 2**31 - 1), self.int32)

    def _hold(self, held: list[A], array: A, dtype: DType) -> int:
        """The address of the array's dense form, which lives as long as `held`."""
        held.append(array := self.dense(array, dtype))
        return self.address(array)

    def _bytes(self, held: list[A], weight: Weight[A], device: Hashable) -> tuple[int, int, int]:
        """The addresses of a weight's blocks, its scales and its multiplier."""
        data, format, shape, multiplier = weight
        found = data.shape
        packed = len(found) == 1
        if found != data_shape(device, format, shape, packed) or data.dtype != self.uint8:
            if packed:
                raise ValueError(
                    f"these bytes are not {format} {list(shape)} as packed for {device}: a packed weight must be "
                    "unpacked before it moves, which `to` and a module's own .to() do"
                )
            require(f"the data of {format} {list(shape)}", data, BYTES, device, byte_shape(format, shape))
        blocks = self._hold(held, data, self.uint8)
        return (
            blocks,
            blocks + scales_offset(format, shape) if format == "MXFP8" and not packed else 0,
            0 if multiplier is None else self._hold(held, multiplier, self.float32),
        )

    def matmul(self, call: Matmul[A]) -> A:
        shape = call.result_shape()
        x, weight, bias, dtype, ids, slot_weights, x_scales, activation, clamp, up, up_bias = call
        device, x_type, float32 = x.device, x.dtype, self.float32
        held: list[A] = []
        blocks, scales, multiplier = self._bytes(held, weight, device)
        up_blocks, up_scales, up_multiplier = (0, 0, 0) if up is None else self._bytes(held, up, device)
        packed = weight.packed
        flags = _capi.CONSTANT_WEIGHTS if packed else 0  # nothing writes them once `pack` has returned
        tokens, top_k, tiled = math.prod(shape[:-1]), 0, False
        if ids is not None:
            *batch, top_k = ids.shape
            tokens, ids = math.prod(batch), self._indices(ids)
            flags |= _capi.INPUT_PER_SLOT if x.ndim > ids.ndim else 0
        if x_scales is not None:
            tiled = x_scales.shape != (*x.shape[:-1], x.shape[-1] // SCALED_CODES)
            x_scales = self.copy(x_scales) if self.address(x_scales) % _capi.ALIGNMENT else x_scales

        handle = kernel(
            device,
            _capi.MATMUL,
            weight.format,
            weight.shape,
            packed,
            FLOATS[name_of(x_type)] if x_scales is None else _capi.MXFP8,
            FLOATS[name_of(dtype)],
            tiled,
            _capi.NOT_GATED if activation is None else ACTIVATIONS[activation],
            None if up is None else up.format,
            top_k,
            slot_weights is not None,
        )
        y = self.empty(shape, dtype, device)
        # Torch's allocator reuses this only later in the same stream, and under capture keeps it for the graph.
        room = _kernels.workspace_bytes(handle, tokens)
        workspace = self.empty((room,), self.uint8, device) if room else None
        limits = None if clamp is None else _capi.Clamp(*clamp)
        arguments = _capi.MATMUL_ARGS.pack(
            _capi.MATMUL_ARGS.size,
            blocks,
            self._hold(held, x, x_type),
            self.address(y),
            tokens,
            0,  # x_stride
            0,  # y_stride
            0 if bias is None else self._hold(held, bias, float32),
            0,  # beta
            flags,
            0 if workspace is None else self.address(workspace),
            room,
            0,  # max_blocks
            multiplier,
            up_blocks,
            0 if up_bias is None else self._hold(held, up_bias, float32),
            up_multiplier,
            0 if limits is None else ctypes.addressof(limits),
            0 if ids is None else self.address(ids),
            0 if slot_weights is None else self._hold(held, slot_weights, float32),
            scales,
            up_scales,
            0 if x_scales is None else self._hold(held, x_scales, self.uint8),
            0,  # y_scales
            0,  # siblings
        )
        _capi.check(_capi.matmul(handle, arguments, self.stream(device)))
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
        blocks, scales, multiplier = self._bytes(held, weight, device)
        if count == 0:
            return  # an empty array's address may be NULL, which means every row
        matrix = shape[-2:]
        if weight.packed:
            stride = _kernels.packed_bytes(device, format, matrix)
        else:
            stride = scales_offset(format, matrix) or math.prod(byte_shape(format, matrix))
        arguments = _capi.DEQUANTIZE_ARGS.pack(
            _capi.DEQUANTIZE_ARGS.size,
            blocks + expert * stride,
            self.address(y),
            0,  # y_stride
            0 if rows is None else self._hold(held, self._indices(rows), self.int32),
            count,
            multiplier and multiplier + expert * ctypes.sizeof(ctypes.c_float),
            scales and scales + expert * stride // SCALED_CODES,
        )
        handle = kernel(device, _capi.DEQUANTIZE, format, matrix, weight.packed, _capi.F32, FLOATS[name_of(y.dtype)])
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
        source, scales, _ = self._bytes(held, weight, device)
        result = weight._replace(data=self.empty(data_shape(device, format, shape, packed), self.uint8, device))
        target, new_scales, _ = self._bytes(held, result, device)
        handle = kernel(device, _capi.PACK if packed else _capi.UNPACK, format, shape)
        if packed:
            _capi.check(_capi.pack(handle, source, scales, target, self.stream(device)))
            self.wait(device)  # matmuls fetch packed weights without waiting for the kernel before them
        else:
            _capi.check(_capi.unpack(handle, source, target, new_scales, self.stream(device)))
        return result
