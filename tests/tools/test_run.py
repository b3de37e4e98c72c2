"""`quantjit run`, on files that the gguf and numpy packages write and read."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import gguf
import numpy as np
import pytest
from command import (
    FLOAT_LIMIT,
    K,
    N,
    assert_product,
    noise,
    nvfp4_blocks,
    quantjit,
    refusal,
    run_args,
    weights,
    write_model,
)
from gguf import GGMLQuantizationType as Type


@pytest.mark.parametrize("kind", [Type.F16, Type.Q8_0, Type.Q4_K, Type.IQ4_XS], ids=lambda kind: kind.name)
def test_run_matches_the_gguf_package(tmp_path: Path, kind: Type) -> None:
    tensor = weights(kind)
    assert_product(write_model(tmp_path / "m.gguf", {"before": (noise(3), Type.F32), "w": tensor}), noise(9, K), tensor)


@pytest.mark.parametrize("dtype", ["<f2", ">f2", "<f4", ">f4", "<f8", ">f8"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_run_reads_every_float_layout(model: Path, dtype: str, order: Literal["C", "F"]) -> None:
    assert_product(model, np.asarray(noise(2, 3, K), dtype, order), weights(Type.F32))


@pytest.mark.parametrize("shape", [(K,), (1, K), (0, K), (2, 0, K), (2, 1, 3, K)], ids=str)
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)], ids=str)
def test_run_reads_every_shape_and_version(model: Path, shape: tuple[int, ...], version: tuple[int, int]) -> None:
    with model.with_name("x.npy").open("wb") as file:
        np.lib.format.write_array(file, noise(*shape), version)
    assert_product(model, noise(*shape), weights(Type.F32))


def save_cut_off(file: io.BytesIO) -> None:
    np.save(file, noise(2, K))
    file.truncate(1000)


BAD_INPUTS: dict[str, Callable[[io.BytesIO], object]] = {
    "int64": lambda file: np.save(file, np.ones((2, K), np.int64)),
    "complex64": lambda file: np.save(file, np.ones((2, K), np.complex64)),
    "object": lambda file: np.save(file, np.ones((2, K), object)),
    "structured": lambda file: np.save(file, np.ones((2, K), [("a", "f4")])),
    ".npz": lambda file: np.savez(file, noise(2, K)),
    "not a .npy file": lambda file: np.savetxt(file, noise(2, K)),
    "empty": lambda _: None,
    "cut off": save_cut_off,
    "(2, 255)": lambda file: np.save(file, noise(2, K - 1)),
    "transposed": lambda file: np.save(file, noise(K, 2)),
    "shape is ()": lambda file: np.save(file, np.float32(1)),
    "range of float32": lambda file: np.save(file, np.full((2, K), 1e300)),
}


@pytest.mark.parametrize("cause", BAD_INPUTS)
def test_run_names_a_bad_input_and_keeps_the_old_output(model: Path, cause: str) -> None:
    BAD_INPUTS[cause](content := io.BytesIO())
    model.with_name("x.npy").write_bytes(content.getvalue())
    model.with_name("y.npy").write_text("old")
    assert cause in refusal(*run_args(model)).partition('x.npy": ')[2]
    assert model.with_name("y.npy").read_text() == "old"
    assert {path.name for path in model.parent.iterdir()} == {"model.gguf", "x.npy", "y.npy"}


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        ("blk.1.attn_q", 'did you mean "blk.1.attn_q.weight"'),
        ("forked", "no kernels for type 137"),
        ("blk.0.attn_norm.weight", "not a matrix"),
        ("blk.0.attn_k_b.weight", "a stack of matrices"),
    ],
)
def test_run_names_a_bad_tensor(mixed_model: Path, tensor: str, cause: str) -> None:
    assert cause in refusal(*run_args(mixed_model, tensor))


@pytest.mark.parametrize("kind", [Type.NVFP4, Type.Q8_0], ids=lambda kind: kind.name)
def test_run_applies_the_scale_beside_a_tensor(tmp_path: Path, kind: Type) -> None:
    tensor = gguf.quantize(noise(N, K), Type.Q8_0) if kind == Type.Q8_0 else nvfp4_blocks(), kind
    scales = {"a.scale": 0.0075, "a.input_scale": 3.0, "other.scale": 5.0}
    tensors = {name: (np.array([value], np.float32), Type.F32) for name, value in scales.items()}
    path = write_model(tmp_path / "m.gguf", {"a.weight": tensor, "b.weight": tensor} | tensors)
    np.save(path.with_name("x.npy"), x := noise(9, K))
    assert_product(path, x * 0.0075, tensor, "a.weight")
    assert_product(path, x, tensor, "b.weight")


def test_run_takes_no_vector_for_a_multiplier(tmp_path: Path) -> None:
    vector = noise(K), Type.F32
    tensors = {"a.weight": (nvfp4_blocks(), Type.NVFP4), "a.scale": vector, "b.weight": weights(Type.F32)}
    path = write_model(tmp_path / "m.gguf", tensors | {"b.scale": vector})
    assert_product(path, noise(2, K), weights(Type.F32), "b.weight")
    assert '"a.scale" is F32 256, and must be one F32 value' in refusal(*run_args(path, "a.weight"))


@pytest.mark.usefixtures("emulation")
def test_run_applies_nvfp4s_multiplier_on_a_gpu(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("QJ_EMULATED_GPUS", "12.0:4")
    tensor = nvfp4_blocks(), Type.NVFP4
    path = write_model(tmp_path / "m.gguf", {"a.weight": tensor, "a.scale": (np.array([0.0075], np.float32), Type.F32)})
    np.save(path.with_name("x.npy"), x := noise(9, K))
    quantjit(*run_args(path, "a.weight")[:-1], "cuda:0", plan="decode tokens=4 with=f16")
    expected = 0.0075 * np.matmul(x, gguf.dequantize(*tensor).T, dtype=np.float64)
    assert np.sum((np.load(path.with_name("y.npy")) - expected) ** 2) <= FLOAT_LIMIT * np.sum(expected**2)
