"""The GGUF files that the command reads, refuses and writes."""

import json
import struct
from collections.abc import Callable
from pathlib import Path

import gguf
import pytest
from command import (
    K,
    assert_product,
    noise,
    patch,
    quantjit,
    refusal,
    rows_of,
    run_args,
    tensor_entry,
    weights,
    write_model,
)
from gguf import GGMLQuantizationType as Type

HOSTILE_NAME = '=cmd|"x",\x1b[2J\u009b'


@pytest.mark.parametrize("alignment", [8, 4096])
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("order", list(gguf.GGUFEndian), ids=lambda order: order.name)
def test_gguf_variants(tmp_path: Path, alignment: int, version: int, order: gguf.GGUFEndian) -> None:
    tensors = {"before": (noise(3), Type.F32), "w": weights(Type.F16)}
    path = write_model(tmp_path / "m.gguf", tensors, alignment, order)
    layout = ">4sI" if order == gguf.GGUFEndian.BIG else "<4sI"
    patch(path, struct.pack(layout, b"GGUF", 3), struct.pack(layout, b"GGUF", version))
    assert_product(path, noise(2, K), tensors["w"])


def test_big_endian_blocks_prewarm_but_do_not_run(tmp_path: Path) -> None:
    path = write_model(tmp_path / "m.gguf", {"w": weights(Type.Q8_0)}, order=gguf.GGUFEndian.BIG)
    assert "1 matmul" in quantjit("prewarm", path, "--target", "cpu").stdout
    assert "big-endian" in refusal(*run_args(path))


def test_shards(tmp_path: Path) -> None:
    tensors = {"a": weights(Type.F16), "w": weights(Type.F32)}
    write_model(tmp_path / "m.gguf", tensors, split=True)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    assert_product(first, noise(2, K), tensors["w"])
    assert_product(third, noise(2, K), tensors["a"], "a")
    renamed = second.rename(tmp_path / "other.gguf")
    assert f'is missing: "{second}"' in refusal("prewarm", first)
    assert "must end in -00002-of-00003.gguf" in refusal("prewarm", renamed)
    second.write_bytes(third.read_bytes())
    assert "holds shard 3 of 3" in refusal("prewarm", first)


def test_merged_shards_are_one_file(model: Path) -> None:
    key = b"split.count"
    data = bytearray(model.read_bytes())
    data[16] += 2  # two more keys, which add a multiple of the alignment
    data[24:24] = struct.pack("<Q11sIHQ26sIB", len(key), key, 2, 0, 26, b"p" * 26, 0, 0)
    model.write_bytes(data)
    assert_product(model, noise(2, K), weights(Type.F32))


BAD_MODELS: dict[str, Callable[[bytes], bytes]] = {
    "empty": lambda _: b"",
    "Git LFS": lambda _: b"version https://git-lfs.github.com/spec/v1\n",
    "safetensors": lambda _: struct.pack("<Q", 8) + b'{"a":{}}',
    "cut off inside its header": lambda data: data[:60],
    '"w" lies past the end': lambda data: data[:-1],
    "version 1": lambda data: b"GGUF\1" + data[5:],
    "limit is 1048576": lambda data: data[:8] + struct.pack("<Q", 1 << 60) + data[16:],
    "impossible shape": lambda data: data.replace(tensor_entry("w", 0), tensor_entry("w", 0, 1 << 40, 1 << 40)),
    "block of 32": lambda data: data.replace(tensor_entry("w", 0), tensor_entry("w", Type.Q8_0, 48)),
}


@pytest.mark.parametrize("cause", BAD_MODELS)
def test_a_bad_model_is_named(model: Path, cause: str) -> None:
    model.write_bytes(BAD_MODELS[cause](model.read_bytes()))
    for command in ("info", "prewarm", "bench", "check"):
        assert cause in refusal(command, model).partition('model.gguf": ')[2]


def test_tensor_names_stay_text(tmp_path: Path) -> None:
    path = write_model(tmp_path / "m.gguf", {HOSTILE_NAME: weights(Type.F32), "bad??\x1b": (noise(3), Type.F32)})
    patch(path, b"bad??", b"bad\xff\xe2")
    for args in (["info"], ["prewarm", "--target", "cpu"], ["check", "--device", "cpu"]):
        result = quantjit(*args, path)
        assert (result.stdout + result.stderr).replace("\n", "").isprintable()
    names = [tensor["name"] for tensor in json.loads(quantjit("info", path, "--json").stdout)["tensors"]]
    assert names == [HOSTILE_NAME, "bad\ufffd\ufffd\x1b"]
    assert rows_of("check", path)[0]["tensor"].startswith("'=cmd")


def test_the_sample_is_a_model_that_gguf_reads(tmp_path: Path) -> None:
    quantjit("sample", path := tmp_path / "sample.gguf")
    quantjit("sample", path)
    tensor = next(tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == "blk.1.attn_v.weight")
    assert_product(path, noise(2, int(tensor.shape[0])), (tensor.data, tensor.tensor_type), tensor.name)
