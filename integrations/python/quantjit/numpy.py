"""The operations on NumPy arrays, on the CPU. bfloat16 is that of the `ml_dtypes` package."""

from collections.abc import Hashable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from quantjit._calls import DType, Shape
from quantjit._launches import Launcher
from quantjit._operations import Operations
from quantjit.weight import Weight

__all__ = [
    "Weight",
    "dequantize",
    "embedding",
    "gated",
    "linear",
    "mixture_of_experts",
    "mxfp8_weight",
    "narrow",
    "quantize_mxfp8",
]

Array: TypeAlias = NDArray[Any]


class _Launcher(Launcher[Array]):
    uint8, int32, float32 = np.dtype(np.uint8), np.dtype(np.int32), np.dtype(np.float32)

    def empty(self, shape: Shape, dtype: DType, device: Hashable) -> Array:
        return np.empty(shape, dtype)

    def address(self, array: Array) -> int:
        return array.ctypes.data

    def dense(self, array: Array, dtype: DType) -> Array:
        flags = array.flags
        return (
            array
            if flags.c_contiguous and flags.aligned and array.dtype == dtype
            else np.array(array, dtype, order="C")
        )

    def stream(self, device: Hashable) -> int:
        return 0

    def wait(self, device: Hashable) -> None:
        """The CPU's work is done when a launch returns."""


class _Operations(Operations[Array]):
    def _result_type(self, dtype: DType, x: Array | None) -> DType:
        return super()._result_type(None, x) if dtype is None else np.dtype(dtype)


_operations = _Operations(_Launcher())
linear = _operations.linear
gated = _operations.gated
mixture_of_experts = _operations.mixture_of_experts
embedding = _operations.embedding
dequantize = _operations.dequantize
quantize_mxfp8 = _operations.quantize_mxfp8
mxfp8_weight = _operations.mxfp8_weight
narrow = _operations.narrow
