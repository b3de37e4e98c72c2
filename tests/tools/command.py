"""Runs the quantjit command, and writes the models that it is tested on."""

import csv
import io
import os
import re
import struct
import subprocess
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

Array = NDArray[Any]
Tensor = tuple[Array, Type]

K, N = 256, 40
INT8_LIMIT, FLOAT_LIMIT = 1.5e-4, 2e-6


def quantjit(*args: object, status: int = 0, **settings: object) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {f"QUANTJIT_{name.upper()}": str(value) for name, value in settings.items()}
    command = [os.environ["QUANTJIT_BIN"], *map(str, args)]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", env=environment, timeout=300, check=False)
    assert result.returncode == status, result.stderr
    return result


def refusal(*args: object, status: int = 1, **settings: object) -> str:
    result = quantjit(*args, status=status, **settings)
    assert not result.stdout
    return result.stderr


def commands(*above: str) -> list[tuple[str, ...]]:
    """The words of a command and of all those below it, as --help lists them."""
    listing = quantjit(*above, "--help").stdout.partition("\nSubcommands:\n")[2].partition("\n\n")[0]
    return [
        above,
        *(words for name in re.findall(r"^  (\w+)", listing, re.MULTILINE) for words in commands(*above, name)),
    ]


def rows_of(*args: object, status: int = 0) -> list[dict[str, str]]:
    return list(csv.DictReader(io.StringIO(quantjit(*args, "--device", "cpu", "--csv", status=status).stdout)))


def noise(*shape: int) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def nvfp4_blocks(n: int = N) -> Array:
    blocks = np.random.default_rng(1).integers(256, size=(n, K // 64, 36), dtype=np.uint8)
    blocks[..., :4] = blocks[..., :4] % 16 + 0x38  # scales from 1 to 4
    return blocks.reshape(n, -1)


def write_model(
    path: Path,
    tensors: dict[str, Tensor],
    alignment: int = 32,
    order: gguf.GGUFEndian = gguf.GGUFEndian.LITTLE,
    split: bool = False,
    experts_used: int = 0,
) -> Path:
    """A split model has a first shard with no tensors, then one for each tensor."""
    writer = gguf.GGUFWriter(path, "llama", endianess=order, split_max_tensors=int(split), small_first_shard=split)
    writer.add_custom_alignment(alignment)
    writer.add_token_list(["a", "", "ü"])
    writer.add_array("nested", [[1, 2], ["three"]])
    if experts_used:
        writer.add_expert_used_count(experts_used)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def run_args(model: Path, tensor: str = "w") -> list[object]:
    files = ["--input", model.with_name("x.npy"), "--output", model.with_name("y.npy")]
    return ["run", model, tensor, *files, "--device", "cpu"]


def weights(kind: Type, n: int = N) -> Tensor:
    if kind in (Type.F32, Type.F16, Type.Q4_0, Type.Q8_0):
        return gguf.quantize(noise(n, K), kind), kind
    # The package cannot quantize to the others, so draw arbitrary blocks and keep those of a sensible size.
    blocks = np.random.default_rng(1).integers(256, size=(100 * n, gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
    return blocks[(peaks > 1) & (peaks < 8)][:n], kind


def patch(path: Path, old: bytes, new: bytes) -> None:
    data = path.read_bytes()
    assert data.count(old) == 1
    path.write_bytes(data.replace(old, new))


def tensor_entry(name: str, kind: int, k: int = K, n: int = N) -> bytes:
    return name.encode() + struct.pack("<IQQI", 2, k, n, kind)


def assert_product(model: Path, x: Array, tensor: Tensor, name: str = "w", **settings: object) -> None:
    """Runs on the x.npy beside the model, which is written here unless it is there already."""
    if not model.with_name("x.npy").exists():
        np.save(model.with_name("x.npy"), x)
    quantjit(*run_args(model, name), status=0, **settings)
    y = np.load(model.with_name("y.npy"))
    expected = np.matmul(x, gguf.dequantize(*tensor).T, dtype=np.float64)
    assert (y.dtype, y.shape) == (np.float32, expected.shape)
    limit = INT8_LIMIT if gguf.GGML_QUANT_SIZES[tensor[1]][0] > 1 else FLOAT_LIMIT
    assert np.sum((y - expected) ** 2) <= limit * np.sum(expected**2)
