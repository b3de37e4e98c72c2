"""The reference decoder equals two outside ones, bit for bit: the gguf package, and stored output of ggml."""

import ctypes
import itertools
import os
from collections.abc import Iterator

import gguf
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

# As f16: both zeros, the least and greatest subnormals, the least normal, the largest values, both infinities, a NaN.
EXTREME_HALVES = (0x0000, 0x8000, 0x0001, 0x83FF, 0x0400, 0x7BFF, 0xFBFF, 0x7C00, 0xFC00, 0x7E00)


def decode(info: FormatInfo, blocks: Blocks) -> Values:
    blocks = np.ascontiguousarray(blocks)
    values = np.empty(blocks.nbytes // info.block_bytes * info.block_weights, np.float32)
    assert library.qj_reference_decode(info.id, blocks.ctypes.data, values.size, values.ctypes.data) == 0
    return values


def assert_same_bits(got: Values, wanted: Values) -> None:
    """Any NaN equals any other; zeros of different signs differ."""
    got_bits, wanted_bits = (np.where(np.isnan(a), np.float32("nan"), a).ravel().view(np.uint32) for a in (got, wanted))
    np.testing.assert_array_equal(got_bits, wanted_bits)


def assert_equals_package(info: FormatInfo, blocks: Blocks) -> None:
    with np.errstate(all="ignore"):
        wanted = gguf.dequantize(blocks, gguf.GGMLQuantizationType(info.id))
    assert_same_bits(decode(info, blocks), wanted)


def random_blocks(info: FormatInfo, count: int) -> Blocks:
    return np.random.default_rng(info.id).integers(0, 256, (count, info.block_bytes), np.uint8)


def with_halves(blocks: Blocks, *, adjacent: int) -> Iterator[Blocks]:
    """Extreme values at every place where an f16 could sit, so that this file need not know where the scales are."""
    for halves in itertools.product(EXTREME_HALVES, repeat=adjacent):
        for place in range(blocks.shape[1] // 2 - adjacent + 1):
            changed = blocks.copy()
            changed.view(np.uint16)[:, place : place + adjacent] = halves
            yield changed


def test_the_promised_formats_exist() -> None:
    promised = {"Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "Q8_0", "Q4_0", "Q5_0", "IQ3_S", "F16", "BF16", "F32"}
    assert promised <= {info.name.decode() for info in FORMATS}


@each_format
def test_ids_and_sizes_are_those_of_gguf(info: FormatInfo) -> None:
    kind = gguf.GGMLQuantizationType(info.id)
    assert (kind.name, *gguf.GGML_QUANT_SIZES[kind]) == (info.name.decode(), info.block_weights, info.block_bytes)


@each_format
def test_arbitrary_bits(info: FormatInfo) -> None:
    assert_equals_package(info, random_blocks(info, (1 << 20) // info.block_weights))


@each_format
def test_zero_subnormal_huge_and_non_finite_scales(info: FormatInfo) -> None:
    blocks = random_blocks(info, 1)
    assert_equals_package(info, np.concatenate([*with_halves(blocks, adjacent=1), *with_halves(blocks, adjacent=2)]))


@each_format
def test_every_table_and_grid_entry(info: FormatInfo) -> None:
    """Each byte value fills a block, around scales of 1 and with all or none of the higher index bits set."""
    blocks = np.empty((256, 3, info.block_bytes), np.uint8)
    blocks[:] = np.arange(256).reshape(-1, 1, 1)
    # An index's low byte comes before its high bits, so some cut leaves the one as it is and sets the others.
    variants = []
    for cut in range(2, info.block_bytes + 1, 8):
        variant = blocks.copy()
        variant[:, 1, cut:], variant[:, 2, cut:] = 0x00, 0xFF
        variant.view(np.uint16)[..., 0] = 0x3C00
        variants.append(variant.reshape(-1, info.block_bytes))
    assert_equals_package(info, np.concatenate(variants))


@pytest.mark.parametrize("name", ["F16", "BF16"])
def test_every_16_bit_float(name: str) -> None:
    info = next(info for info in FORMATS if info.name.decode() == name)
    assert_equals_package(info, np.arange(1 << 16, dtype=np.uint16).view(np.uint8).reshape(-1, 2))


class Reader(gguf.GGUFReader):
    """Passes over tensors of other formats, some of which are newer than the package."""

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        ids = {info.id for info in FORMATS}
        super()._build_tensors(start_offs, [field for field in fields if field.parts[4][0] in ids])


def test_stored_output_of_ggml() -> None:
    path = os.environ.get("QUANTJIT_TEST_VECTORS")
    if not path:
        pytest.skip("QUANTJIT_TEST_VECTORS names no file of ggml's decoded values")
    tensors = {tensor.name.lower(): tensor.data for tensor in Reader(path).tensors}
    for info in FORMATS:
        if info.name == b"F32":  # is its own value
            continue
        for kind in ("trained", "random"):
            name = f"{info.name.decode().lower()}.{kind}"
            assert_same_bits(decode(info, tensors[name].view(np.uint8)), tensors[f"{name}.values"].view(np.float32))
