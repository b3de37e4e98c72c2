"""The reference decoder equals two outside ones, bit for bit: the gguf package, and stored output of ggml.

The package decodes neither Q1_0 nor Q2_0. For those, a few lines here restate ggml's definitions. GGUF has no
MXFP8, whose numbers come from ml_dtypes.
"""

import ctypes
import itertools
import os
from collections.abc import Sequence
from unittest import mock

import gguf
import ml_dtypes
import numpy as np
import pytest
from numpy.typing import NDArray

Blocks = NDArray[np.uint8]
Values = NDArray[np.float32]


class FormatInfo(ctypes.Structure):
    _fields_ = (
        ("id", ctypes.c_int32),
        ("name", ctypes.c_char_p),
        ("block_weights", ctypes.c_int32),
        ("block_bytes", ctypes.c_int32),
    )


library = ctypes.CDLL(os.environ["QUANTJIT_TEST_LIBRARY"])
library.qj_format_at.argtypes = (ctypes.c_size_t,)
library.qj_format_at.restype = ctypes.POINTER(FormatInfo)
library.qj_reference_decode.argtypes = (ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)

FORMATS = [info.contents for info in itertools.takewhile(bool, map(library.qj_format_at, itertools.count()))]
each_format = pytest.mark.parametrize("info", FORMATS, ids=lambda info: info.name.decode())
WITH_CODEBOOKS = [info for info in FORMATS if info.name.startswith(b"IQ") or info.name.endswith(b"FP4")]
RESTATED = {b"Q1_0": (-1, 1), b"Q2_0": (-1, 0, 1, 2)}

# As f16: both zeros, the least and greatest subnormals, the least normal, the largest values, both infinities, a NaN.
EXTREME_HALVES = (0x0000, 0x8000, 0x0001, 0x83FF, 0x0400, 0x7BFF, 0xFBFF, 0x7C00, 0xFC00, 0x7E00)


def decode(info: FormatInfo, blocks: Blocks) -> Values:
    if info.name == b"MXFP8":  # all the codes, and then the scales
        blocks = np.concatenate([blocks[:, :-1].ravel(), blocks[:, -1]])
    blocks = np.ascontiguousarray(blocks)
    values = np.empty(blocks.nbytes // info.block_bytes * info.block_weights, np.float32)
    assert library.qj_reference_decode(info.id, blocks.ctypes.data, values.size, values.ctypes.data) == 0
    return values


def assert_same_bits(got: Values, wanted: Values) -> None:
    """Any NaN equals any other; zeros of different signs differ."""
    got_bits, wanted_bits = (np.where(np.isnan(a), np.float32("nan"), a).ravel().view(np.uint32) for a in (got, wanted))
    np.testing.assert_array_equal(got_bits, wanted_bits)


def restated(blocks: Blocks, levels: Sequence[int]) -> Values:
    """An f16 scale, and then codes from the lowest bit up, which pick the levels."""
    width = (len(levels) - 1).bit_length()
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").reshape(len(blocks), -1, width)
    scales = blocks[:, :2].copy().view(np.float16).astype(np.float32)
    values: Values = scales * np.array(levels, np.float32)[bits @ (1 << np.arange(width))]
    return values


def microscaled(blocks: Blocks) -> Values:
    """The product is exact in float64. The standard's scale of NaN is infinity here, as docs/formats.md says."""
    scales = blocks[:, -1:].view(ml_dtypes.float8_e8m0fnu).astype(np.float64)
    codes = blocks[:, :-1].view(ml_dtypes.float8_e4m3fn).astype(np.float64)
    values: Values = (codes * np.where(np.isnan(scales), np.inf, scales)).astype(np.float32)
    return values


def decode_outside(info: FormatInfo, blocks: Blocks) -> Values:
    with np.errstate(all="ignore"):
        if info.name == b"MXFP8":
            return microscaled(blocks)
        if info.name in RESTATED:
            return restated(blocks, RESTATED[info.name])
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType(info.id))


def assert_equals_outside(info: FormatInfo, blocks: Blocks) -> None:
    assert_same_bits(decode(info, blocks), decode_outside(info, blocks))


def random_blocks(info: FormatInfo, count: int) -> Blocks:
    return np.random.default_rng(info.id).integers(0, 256, (count, info.block_bytes), np.uint8)


def with_bits(block: Blocks, places: NDArray[np.int64], patterns: Blocks) -> Blocks:
    """A copy of the block for each pattern of bytes, whose bits are put at the places."""
    bits = np.unpackbits(block, axis=1, bitorder="little").repeat(len(patterns), axis=0)
    bits[:, places] = np.unpackbits(patterns, axis=1, bitorder="little")
    return np.packbits(bits, axis=1, bitorder="little")


def assert_equal_everywhere(info: FormatInfo, places: NDArray[np.int64], patterns: Blocks) -> None:
    """Moves the places through a block byte by byte, so that this file need not know where the scales are."""
    block = random_blocks(info, 1)
    if starts := range(0, 8 * info.block_bytes - places.max(), 8):
        assert_equals_outside(info, np.concatenate([with_bits(block, start + places, patterns) for start in starts]))


def test_every_format_of_ggml_exists() -> None:
    not_weights = {"Q8_1", "Q8_K", "I8", "I16", "I32", "I64", "F64"}
    wanted = {kind.name for kind in gguf.GGMLQuantizationType} - not_weights | {"Q2_0"}
    assert wanted <= {info.name.decode() for info in FORMATS}


@each_format
def test_ids_and_sizes_are_those_of_gguf(info: FormatInfo) -> None:
    known = {kind.name: (kind.value, *size) for kind, size in gguf.GGML_QUANT_SIZES.items()}
    known["Q2_0"] = (42, 64, 18)  # from ggml.h and ggml-common.h
    assert all(number != 1000 for number, _, _ in known.values())
    known["MXFP8"] = (1000, 32, 33)  # from quantjit.h
    assert (info.id, info.block_weights, info.block_bytes) == known[info.name.decode()]


@each_format
def test_arbitrary_bits(info: FormatInfo) -> None:
    assert_equals_outside(info, random_blocks(info, (1 << 20) // info.block_weights))


@each_format
def test_zero_subnormal_huge_and_non_finite_scales(info: FormatInfo) -> None:
    """As one f16, as two in a row, and as one whose nibbles lie 16 bits apart."""
    singles = np.array(EXTREME_HALVES, np.uint16).reshape(-1, 1).view(np.uint8)
    pairs = np.array(list(itertools.product(EXTREME_HALVES, repeat=2)), np.uint16).view(np.uint8)
    assert_equal_everywhere(info, np.arange(16), singles)
    assert_equal_everywhere(info, np.arange(32), pairs)
    assert_equal_everywhere(info, np.add.outer(np.arange(4, 64, 16), np.arange(4)).ravel(), singles)


@each_format
def test_every_byte_at_every_place(info: FormatInfo) -> None:
    """That includes every E8M0 exponent, every UE4M3 scale, and the bytes of base-3 digits that no quantizer writes."""
    assert_equal_everywhere(info, np.arange(8), np.arange(256, dtype=np.uint8).reshape(-1, 1))


@pytest.mark.parametrize("info", WITH_CODEBOOKS, ids=lambda info: info.name.decode())
def test_every_table_and_grid_entry(info: FormatInfo) -> None:
    blocks = random_blocks(info, 2048)
    values = decode_outside(info, blocks)
    telling = blocks[np.isfinite(values).all(axis=1) & values.any(axis=1)]
    # The package looks entries up with this function, which shows that the blocks reach them all.
    with mock.patch("numpy.take_along_axis", wraps=np.take_along_axis) as look_up:
        assert_equals_outside(info, telling)
    codebook, _ = look_up.call_args.args
    reached = np.unique(
        np.concatenate(
            [call.args[1].ravel() for call in look_up.call_args_list if call.args[0].shape == codebook.shape]
        )
    )
    assert reached.tolist() == list(range(codebook.shape[look_up.call_args.kwargs["axis"]]))


@pytest.mark.parametrize("name", ["F16", "BF16"])
def test_every_16_bit_float(name: str) -> None:
    info = next(info for info in FORMATS if info.name.decode() == name)
    assert_equals_outside(info, np.arange(1 << 16, dtype=np.uint16).view(np.uint8).reshape(-1, 2))


def test_every_mxfp8_code_with_every_scale() -> None:
    info = next(info for info in FORMATS if info.name == b"MXFP8")
    every = np.arange(256, dtype=np.uint8)
    assert_equals_outside(info, np.column_stack([np.tile(every, 256).reshape(-1, 32), every.repeat(8)]))


class Reader(gguf.GGUFReader):
    """Keeps each tensor's bytes, whatever its type: some are newer than the package."""

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self.starts = {field.name.lower(): start_offs + int(field.parts[5][0]) for field in fields}
        self.weights = {field.name.lower(): int(field.parts[3].prod()) for field in fields}

    def read(self, name: str, block_weights: int, block_bytes: int) -> Blocks:
        return np.asarray(self.data[self.starts[name] :][: self.weights[name] // block_weights * block_bytes])


def test_stored_output_of_ggml() -> None:
    path = os.environ.get("QUANTJIT_TEST_VECTORS")
    if not path:
        pytest.skip("QUANTJIT_TEST_VECTORS names no file of ggml's decoded values")
    tensors = Reader(path)
    for info in FORMATS:
        if info.name in (b"F32", b"MXFP8"):  # one is its own value, and ggml lacks the other
            continue
        for kind in ("trained", "random"):
            name = f"{info.name.decode().lower()}.{kind}"
            blocks = tensors.read(name, info.block_weights, info.block_bytes)
            assert_same_bits(decode(info, blocks), tensors.read(f"{name}.values", 1, 4).view(np.float32))
