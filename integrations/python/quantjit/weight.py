"""A quantized weight: an array of bytes, and what they mean."""

import itertools
import math
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from quantjit import _capi

A = TypeVar("A", bound=Any)  # a NumPy array or a torch tensor
SCALED_CODES = 32  # of MXFP8, to one scale


class Format(NamedTuple):
    name: str
    id: int  # as in GGUF files
    block_weights: int
    block_bytes: int


FORMATS = {
    info.name.decode(): Format(info.name.decode(), info.id, info.block_weights, info.block_bytes)
    for info in (found.contents for found in itertools.takewhile(bool, map(_capi.format_at, itertools.count())))
}


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"there is no format {name!r}; there are {', '.join(FORMATS)}")
    return FORMATS[name]


def byte_shape(format: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of a weight's GGUF bytes."""
    _, _, block_weights, block_bytes = format_named(format)
    if len(shape) not in (2, 3) or min(shape) < 1:
        raise ValueError(f"a weight's shape is [n, k] or [experts, n, k], and not {list(shape)}")
    if shape[-1] % block_weights:
        raise ValueError(f"k is {shape[-1]}, and must be a multiple of {format}'s block of {block_weights} weights")
    return (*shape[:-1], shape[-1] // block_weights * block_bytes)


class Weight(NamedTuple, Generic[A]):
    """A matrix `[n, k]`, or one for each expert, `[experts, n, k]`. Its values are its bytes' times `multiplier`.

    `data` is uint8. GGUF bytes have the weight's shape, with a row's bytes for k; MXFP8 fills that shape with all its
    codes and then all its scales. Packed bytes have one dimension, and serve one kind of device.
    """

    data: A
    format: str
    shape: tuple[int, ...]
    multiplier: A | None = None  # one value, or one for each expert, such as NVFP4's second scale

    @property
    def packed(self) -> bool:
        return len(self.data.shape) == 1

    def planes(self) -> list[A]:
        """Views of GGUF bytes that have a row for each of the weight's: its blocks, or MXFP8's codes and scales."""
        if self.format != "MXFP8":
            return [self.data]
        flat, count, (*rows, k) = self.data.reshape(-1), math.prod(self.shape), self.shape
        return [flat[:count].reshape(self.shape), flat[count:].reshape(*rows, k // SCALED_CODES)]

    @staticmethod
    def from_bytes(data: A, format: str, multiplier: A | None = None) -> "Weight[A]":
        """Wraps rows of blocks, as the `gguf` package reads or quantizes them, without copying."""
        _, _, block_weights, block_bytes = format_named(format)
        if not str(data.dtype).endswith("uint8"):
            raise TypeError(f"a weight's bytes are uint8, and these are {data.dtype}")
        if len(data.shape) not in (2, 3) or data.shape[-1] % block_bytes:
            raise ValueError(f"{list(data.shape)} is not the shape of rows of {format}'s blocks of {block_bytes} bytes")
        return Weight(data, format, (*data.shape[:-1], data.shape[-1] // block_bytes * block_weights), multiplier)

    @staticmethod
    def sample(format: str, shape: tuple[int, ...], seed: int = 0) -> "Weight[NDArray[Any]]":
        """Seeded weights of about a trained layer's size and spread, for tests and benchmarks."""
        data = np.empty(byte_shape(format, shape), np.uint8)
        _capi.check(_capi.sample_weights(FORMATS[format].id, seed, math.prod(shape), data.ctypes.data))
        return Weight(data, format, tuple(shape))
