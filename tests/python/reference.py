"""Expected values, from the gguf package's decoders and float64 arithmetic."""

import os
import subprocess
import sys

import gguf
import ml_dtypes
import numpy as np
import pytest

from quantjit.weight import Weight

EXACT, INT8 = 2e-6, 1.5e-4  # the limits of docs/testing.md
ROUNDING = {"float32": 0, "float16": 2.0**-22, "bfloat16": 2.0**-16}  # the square of half a unit in the last place
K, N, EXPERTS, TOP_K = 256, 64, 4, 2  # most tests share these, and so their kernels

full_only = pytest.mark.skipif(os.environ.get("QUANTJIT_TEST_FULL") != "1", reason="runs with --full")


def as_float64(array):
    return array.detach().double().cpu().numpy() if hasattr(array, "detach") else np.asarray(array).astype(np.float64)


def mxfp8_values(codes, scales):
    return as_float64(codes.view(ml_dtypes.float8_e4m3fn)) * 2.0 ** (scales.repeat(32, -1) - 127.0)


def values_of(weight):
    if weight.format == "MXFP8":
        codes, scales = np.split(weight.data.ravel(), [np.prod(weight.shape)])
        values = mxfp8_values(codes, scales).reshape(weight.shape)
    else:
        values = as_float64(gguf.dequantize(weight.data, gguf.GGMLQuantizationType[weight.format]))
    return values if weight.multiplier is None else values * weight.multiplier.reshape(-1, *[1] * (values.ndim - 1))


def sample(format="Q4_K", shape=(N, K), seed=0, scaled=False):
    """A weight of NumPy arrays, and its values."""
    weight = Weight.sample(format, shape, seed)
    if scaled:
        weight = weight._replace(multiplier=np.arange(2, 2 + (shape[0] if len(shape) == 3 else 1), dtype=np.float32))
    return weight, values_of(weight)


def assert_near(got, wanted, limit=EXACT):
    limit += ROUNDING[str(got.dtype).removeprefix("torch.")]
    got, wanted = as_float64(got), as_float64(wanted)
    assert got.shape == wanted.shape
    assert np.square(got - wanted).sum() / np.square(wanted).sum() <= limit


def start(*arguments, **settings):
    """Another Python, with the library's default arithmetic."""
    environment = {**os.environ, "QUANTJIT_INT8": "1", **settings}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, **pipes)


def finish(process):
    try:
        output = process.communicate(timeout=1800)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def write_gguf(path, architecture, tensors, fields=(), **options):
    """Tensors are weights or float arrays. Each field is the name of one of the writer's methods, and its arguments."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for method, *arguments in fields:
        getattr(writer, f"add_{method}")(*arguments)
    for name, tensor in tensors.items():
        if isinstance(tensor, Weight):
            writer.add_tensor(name, tensor.data, raw_dtype=gguf.GGMLQuantizationType[tensor.format])
        else:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantized(values, format="Q8_0"):
    return Weight.from_bytes(gguf.quantize(np.asarray(values, np.float32), gguf.GGMLQuantizationType[format]), format)
