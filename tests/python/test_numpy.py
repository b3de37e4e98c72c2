"""The operations on NumPy arrays. Their checks and launches are the ones that torch's tensors go through."""

import os
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import pytest
from reference import EXPERTS, TOP_K, K, N, assert_near, finish, full_only, mxfp8_values, sample, start, values_of

import quantjit
import quantjit.numpy as qn
from quantjit.weight import FORMATS

random = np.random.default_rng(int(os.environ.get("QUANTJIT_TEST_SEED", "1")))
W, VALUES = sample()
MANY, MANY_VALUES = sample(shape=(EXPERTS, N, K), scaled=True)
X = random.normal(size=(3, K)).astype(np.float32)
IDS = np.array([[0, 3], [2, 2], [1, 0]])


def normal(*shape):
    return random.normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_linear_in_each_type(dtype):
    x, bias = normal(2, 5, K).astype(dtype), normal(N).astype(dtype)
    y = qn.linear(x, W, bias)
    assert y.dtype == dtype
    assert_near(y, x.astype(float) @ VALUES.T + bias.astype(float))


@full_only
@pytest.mark.parametrize("format", sorted(FORMATS.keys() - {"Q1_0", "Q2_0"}))  # the gguf package decodes neither
def test_every_format(format):
    weight, values = sample(format)
    assert_near(qn.linear(X, weight), X @ values.T)
    assert_near(qn.dequantize(weight), values, 1e-14)


def test_any_batch_dimensions_and_strides():
    for _ in range(30):
        batch = tuple(random.integers(1, 5, random.integers(4)))
        whole = normal(*[2 * size for size in (*batch, K)])
        order = random.permutation(len(batch) + 1)
        whole = whole.transpose(order).copy().transpose(np.argsort(order))
        x = whole[tuple(slice(None, None, random.choice([2, -2])) for _ in whole.shape)]
        assert_near(qn.linear(x, W), x @ VALUES.T)
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    assert_near(qn.linear(unaligned, W._replace(data=np.asfortranarray(W.data))), X @ VALUES.T)


@pytest.mark.parametrize("format", ["F16", "MXFP8", "Q8_0"])
def test_bytes_that_are_not_aligned(format):
    """Nor are these experts' rows and scales a multiple of 16 bytes long."""
    weight, values = sample(format, (3, 5, 32))
    shifted = weight._replace(data=np.frombuffer(b"\0" + weight.data.tobytes(), np.uint8, offset=1))
    shifted = shifted._replace(data=shifted.data.reshape(weight.data.shape))
    for each in (weight, shifted):
        np.testing.assert_array_equal(qn.dequantize(each), values)
    assert_near(qn.linear(X[0, :32], shifted, ids=np.array([2, 1])), values[[2, 1]] @ X[0, :32])


def test_calls_that_differ_in_one_thing():
    """Each must be told from the others, whose outlines the launcher remembers."""
    (other, other_values), product = sample("Q4_0"), X @ VALUES.T
    assert other.data.shape == W.data.shape
    for _ in range(2):
        assert_near(qn.linear(X, W), product)
        assert_near(qn.linear(X, other), X @ other_values.T)
        assert_near(qn.linear(X, W._replace(multiplier=np.float32([3]))), 3 * product)
        assert_near(qn.linear(X, W, np.full(N, 3, np.float16)), 3 + product)
        for limit in (0.1, 0.2):
            wanted = np.minimum(product, limit) / 2 * (product.clip(-limit, limit) + 1)
            assert_near(qn.gated(X, W, W, activation="swiglu_clamped", clamp=(limit, 0, 1)), wanted)


def test_no_tokens():
    assert qn.linear(np.empty((2, 0, K), np.float32), W).shape == (2, 0, N)
    assert qn.embedding(np.empty((0, 3), np.int64), W).shape == (0, 3, K)
    assert qn.linear(X[:0], MANY, ids=IDS[:0]).shape == (0, TOP_K, N)


def test_embedding_and_dequantize():
    ids = np.array([[5, 0, 63], [-1, 64, 2**32 + 5]])
    np.testing.assert_allclose(qn.embedding(ids, W), [VALUES[ids[0]], np.zeros((3, K))], rtol=1e-6)
    np.testing.assert_allclose(qn.dequantize(MANY), MANY_VALUES, rtol=1e-6)
    assert_near(qn.dequantize(W, dtype=np.float16), VALUES, 0)


def test_bytes_from_the_gguf_package():
    data = gguf.quantize(normal(N, K), gguf.GGMLQuantizationType.Q8_0)
    weight = qn.Weight.from_bytes(data, "Q8_0")
    assert weight.shape == (N, K)
    assert_near(qn.linear(X, weight), X @ values_of(weight).T)


def test_experts():
    ids, shares, bias = np.array([[0, 3], [2, 2], [-1, 2**32 + 1]]), normal(3, TOP_K), normal(EXPERTS, N)
    slots = np.einsum("tk,tsnk->tsn", X, MANY_VALUES[ids % EXPERTS]) + bias[ids % EXPERTS]
    slots[2] = 0
    assert_near(qn.linear(X, MANY, bias, ids=ids), slots)
    assert_near(qn.linear(X, MANY, bias, ids=ids, slot_weights=shares), np.einsum("tsn,ts->tn", slots, shares))


def test_mxfp8():
    x = normal(2, 70, K)
    codes, scales = qn.quantize_mxfp8(x)
    blocks = x.reshape(2, 70, -1, 32).astype(float)
    exponents = np.ceil(np.log2(np.abs(blocks).max(-1) / 448))
    np.testing.assert_array_equal(scales, exponents + 127)
    wanted = (blocks / 2.0 ** exponents[..., None]).astype(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(codes, wanted.view(np.uint8).reshape(x.shape))

    tiles = qn.quantize_mxfp8(x, tiled=True)[1]
    padded = np.pad(scales.reshape(140, -1), ((0, 256 - 140), (0, 0)))
    np.testing.assert_array_equal(tiles, padded.reshape(2, 4, 32, -1, 4).transpose(0, 3, 2, 1, 4).ravel())

    values = mxfp8_values(codes, scales)
    weight = qn.mxfp8_weight(codes[0], scales[0])
    assert_near(qn.linear(codes, weight, x_scales=tiles), values @ values[0].T)
    assert_near(qn.linear(codes[1, 1:], weight, x_scales=scales[1, 1:]), values[1, 1:] @ values[0].T)
    np.testing.assert_array_equal(qn.dequantize(qn.mxfp8_weight(codes[:, :64], scales[:, :64])), values[:, :64])


@pytest.mark.parametrize("format", ["Q4_0", "Q6_K", "MXFP8"])
def test_narrow(format):
    weight, values = sample(format, (3, 10, 768), scaled=True)
    np.testing.assert_array_equal(values_of(qn.narrow(weight, -2, 3, 8)), values[:, 3:8])
    np.testing.assert_array_equal(values_of(qn.narrow(weight, -1, 256, 768)), values[..., 256:])


REFUSALS = [
    (TypeError, "x is float64", lambda: qn.linear(X.astype(float), W)),
    (TypeError, "x is >f4", lambda: qn.linear(X.astype(">f4"), W)),
    (TypeError, "dtype is int32", lambda: qn.linear(X, W, dtype=np.int32)),
    (TypeError, "ids is float32", lambda: qn.embedding(X, W)),
    (TypeError, "are float32", lambda: qn.Weight.from_bytes(X, "Q4_K")),
    (TypeError, "data of Q4_K .* is float32", lambda: qn.linear(X, W._replace(data=W.data.astype(np.float32)))),
    (TypeError, "x is float32, and must be uint8", lambda: qn.linear(X, W, x_scales=W.data[:3, :8])),
    (TypeError, "must be a Weight", lambda: qn.linear(X, VALUES)),
    (TypeError, "not a ndarray", lambda: qn.gated(X, W, VALUES)),
    (ValueError, r"GGUF bytes must be \[64, 144\]", lambda: qn.linear(X, W._replace(data=W.data.ravel()))),
    (ValueError, r"x is \[3, 255\]", lambda: qn.linear(X[:, 1:], W)),
    (ValueError, r"bias is \[3\], and must be \[64\]", lambda: qn.linear(X, W, normal(3))),
    (ValueError, r"multiplier is \[1\]", lambda: qn.linear(X, MANY._replace(multiplier=normal(1)), ids=IDS)),
    (ValueError, r"is \[63, 144\], and must be \[64, 144\]", lambda: qn.linear(X, W._replace(data=W.data[1:]))),
    (ValueError, r"is \[63, 144\]", lambda: qn.dequantize(W._replace(data=W.data[1:]))),
    (ValueError, r"is \[63, 144\]", lambda: qn.gated(X, W, W._replace(data=W.data[1:]))),
    (ValueError, "x_scales is", lambda: qn.linear(X.astype(np.uint8), W, x_scales=W.data[:2, :8])),
    (ValueError, "no format 'Q4'", lambda: qn.Weight.from_bytes(W.data, "Q4")),
    (ValueError, "blocks of 210 bytes", lambda: qn.Weight.from_bytes(W.data, "Q6_K")),
    (ValueError, "needs ids", lambda: qn.linear(X, MANY)),
    (ValueError, "only such a weight", lambda: qn.linear(X, W, ids=IDS)),
    (ValueError, "a row per token or slot", lambda: qn.linear(X, MANY, ids=IDS[1:])),
    (ValueError, "slot_weights is", lambda: qn.linear(X, MANY, ids=IDS, slot_weights=normal(3))),
    (ValueError, "top_k", lambda: qn.linear(X, MANY, ids=IDS[:, :0])),
    (ValueError, "no activation 'relu'", lambda: qn.gated(X, W, W, activation="relu")),
    (ValueError, "only swiglu_clamped", lambda: qn.gated(X, W, W, clamp=(1, 1, 1))),
    (ValueError, "must be alike", lambda: qn.gated(X, W, qn.narrow(W, -2, 0, 32))),
    (ValueError, "with no up", lambda: qn.gated(X, qn.narrow(W, -2, 0, 33))),
    (ValueError, "has experts", lambda: qn.embedding(IDS, MANY)),
    (ValueError, "multiple of 32", lambda: qn.quantize_mxfp8(X[:, :40])),
    (ValueError, "split one of Q4_K's blocks", lambda: qn.narrow(W, -1, 0, 128)),
    (ValueError, "is not rows", lambda: qn.narrow(W, -2, 0, 65)),
]


@pytest.mark.parametrize(("kind", "message", "call"), REFUSALS, ids=[case[1] for case in REFUSALS])
def test_refusals(kind, message, call):
    qn.linear(X, W), qn.linear(X, MANY, ids=IDS), qn.gated(X, W, W)  # calls like these are not checked again
    with pytest.raises(kind, match=message):
        call()


def test_description():
    assert quantjit.describe()["version"] == quantjit.__version__
    for name, format in FORMATS.items():
        if name in gguf.GGMLQuantizationType.__members__:
            assert gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(format.id)] == format[2:]


def test_on_emulated_cards_without_torch():
    folder = os.environ["QUANTJIT_TEST_EMULATION"]
    settings = {"LD_LIBRARY_PATH": folder, "QUANTJIT_NVRTC": f"{folder}/nvrtc", "QJ_EMULATED_GPUS": "9.0:4,8.6:4"}
    finish(start(Path(__file__).with_name("on_emulated_cards.py"), QUANTJIT_THREADS="128", **settings))
